//! Work that was queued and has not run. It runs on whichever thread makes it due.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ptr;

use pageloom_hal::{Access, Address, Error, ErrorKind, FenceHandle, Result, Rows, StreamHandle};

use super::pages::Pages;

/// Created streams are numbered from here, above any pointer that an application uses as a handle.
const FIRST_CREATED: u64 = 1 << 62;
/// From here on, each device has a stream that follows all of its others, for its device fences.
const FIRST_FOLLOWER: u64 = 1 << 61;

/// The point after the first `count` pieces of work on a stream.
#[derive(Clone, Copy)]
pub(super) struct Point {
    stream: StreamHandle,
    count: u64,
}

/// The host's side of a copy is kept as a number, since the queues cross threads.
pub(super) enum Work {
    ToDevice {
        to: Rows,
        from: usize,
    },
    ToHost {
        to: usize,
        from: Rows,
    },
    OnDevice {
        to: Address,
        from: Address,
        len: usize,
    },
    Wait(Point),
    /// A fence, which is held back as other work is.
    Mark,
}

#[derive(Default)]
struct Queue {
    /// With the tick at which it is due, and its device.
    pending: VecDeque<(u64, u32, Work)>,
    done: u64,
    held: bool,
    destroyed: bool,
}

pub(super) struct Queues {
    lag: u64,
    clock: u64,
    /// A destroyed stream leaves when its work has run.
    queues: BTreeMap<StreamHandle, Queue>,
    pending_count: usize,
    fences: HashMap<FenceHandle, Option<Point>>,
    next_handle: u64,
    /// The first illegal access. As on a GPU, every later call reports it.
    fault: Option<Error>,
}

impl Queues {
    pub(super) fn new(lag: u64) -> Self {
        let (queues, fences) = (BTreeMap::new(), HashMap::new());
        Self {
            lag,
            clock: 0,
            queues,
            pending_count: 0,
            fences,
            next_handle: FIRST_CREATED,
            fault: None,
        }
    }

    pub(super) fn create_stream(&mut self) -> StreamHandle {
        self.next_handle += 1;
        self.queues.insert(StreamHandle(self.next_handle), Queue::default());
        StreamHandle(self.next_handle)
    }

    pub(super) fn destroy_stream(&mut self, stream: StreamHandle) -> Result<()> {
        let queue = self.queue(stream)?;
        queue.destroyed = true;
        if queue.pending.is_empty() {
            self.queues.remove(&stream);
        }
        Ok(())
    }

    /// The point behind all work that is queued on `stream`.
    pub(super) fn end_of(&mut self, stream: StreamHandle) -> Result<Point> {
        let queue = self.queue(stream)?;
        Ok(Point { stream, count: queue.done + queue.pending.len() as u64 })
    }

    /// A point behind all work that is queued on `device`. A held stream holds it back, as that
    /// stream would a fence of its own.
    pub(super) fn end_of_device(&mut self, device: u32, pages: &Pages) -> Result<Point> {
        let mut ends = Vec::new();
        for (&stream, queue) in &mut self.queues {
            if queue.held && !queue.destroyed {
                queue.pending.push_back((self.clock, device, Work::Mark));
                self.pending_count += 1;
            }
            if queue.pending.iter().any(|&(_, on, _)| on == device) {
                ends.push(Point { stream, count: queue.done + queue.pending.len() as u64 });
            }
        }
        let follower = StreamHandle(FIRST_FOLLOWER + u64::from(device));
        ends.retain(|end| end.stream != follower);
        for work in ends.into_iter().map(Work::Wait).chain([Work::Mark]) {
            // SAFETY: neither a wait nor a mark is a copy.
            unsafe { self.push(device, follower, work, pages) }?;
        }
        self.end_of(follower)
    }

    fn queue(&mut self, stream: StreamHandle) -> Result<&mut Queue> {
        let was_created = (FIRST_CREATED + 1..=self.next_handle).contains(&stream.0);
        if was_created && self.queues.get(&stream).is_none_or(|queue| queue.destroyed) {
            return Err(Error::invalid("the stream was destroyed"));
        }
        Ok(self.queues.entry(stream).or_default())
    }

    pub(super) fn create_fence(&mut self) -> FenceHandle {
        self.next_handle += 1;
        self.fences.insert(FenceHandle(self.next_handle), None);
        FenceHandle(self.next_handle)
    }

    pub(super) fn destroy_fence(&mut self, fence: FenceHandle) -> Result<()> {
        self.fence(fence)?;
        self.fences.remove(&fence);
        Ok(())
    }

    /// Where `fence` was last recorded.
    pub(super) fn fence(&mut self, fence: FenceHandle) -> Result<&mut Option<Point>> {
        self.fences.get_mut(&fence).ok_or_else(|| Error::invalid("the handle names no fence"))
    }

    /// # Safety
    ///
    /// The host's side of a copy stays valid until the copy has run.
    pub(super) unsafe fn push(
        &mut self,
        device: u32,
        stream: StreamHandle,
        work: Work,
        pages: &Pages,
    ) -> Result<()> {
        self.check_fault()?;
        let due = self.clock.saturating_add(self.lag);
        self.queue(stream)?.pending.push_back((due, device, work));
        self.pending_count += 1;
        while self.is_due(stream) {
            self.run_next(stream, pages);
        }
        Ok(())
    }

    pub(super) fn has_passed(&self, point: Point) -> bool {
        self.queues.get(&point.stream).is_none_or(|queue| queue.done >= point.count)
    }

    pub(super) fn check_fault(&self) -> Result<()> {
        self.fault.clone().map_or(Ok(()), Err)
    }

    pub(super) fn set_held(&mut self, stream: StreamHandle, held: bool) {
        match self.queues.get_mut(&stream) {
            Some(queue) => queue.held = held,
            None => drop(self.queue(stream).map(|queue| queue.held = held)),
        }
    }

    pub(super) fn tick(&mut self) {
        self.clock += 1;
    }

    pub(super) fn advance(&mut self, stream: StreamHandle, count: u64, pages: &Pages) {
        if let Some(queue) = self.queues.get(&stream) {
            let count = queue.done + count.min(queue.pending.len() as u64);
            self.run_to(Point { stream, count }, pages);
        }
    }

    /// Runs the work before `point`, due or not, and no more than that needs.
    pub(super) fn run_to(&mut self, point: Point, pages: &Pages) {
        while !self.has_passed(point) {
            self.run_next(point.stream, pages);
        }
    }

    pub(super) fn run_device(&mut self, device: u32, pages: &Pages) {
        let uses_device = |queue: &Queue| queue.pending.iter().any(|&(_, on, _)| on == device);
        while let Some((&stream, _)) = self.queues.iter().find(|(_, queue)| uses_device(queue)) {
            self.advance(stream, u64::MAX, pages);
        }
    }

    pub(super) fn run_due(&mut self, pages: &Pages) {
        while self.pending_count > 0
            && let Some(&stream) = self.queues.keys().find(|&&stream| self.is_due(stream))
        {
            self.run_next(stream, pages);
        }
    }

    fn is_due(&self, stream: StreamHandle) -> bool {
        let queue = self.queues.get(&stream).filter(|queue| !queue.held);
        queue.and_then(|queue| queue.pending.front()).is_some_and(|(due, _, work)| {
            *due <= self.clock && !matches!(work, Work::Wait(point) if !self.has_passed(*point))
        })
    }

    fn run_next(&mut self, stream: StreamHandle, pages: &Pages) {
        let next = self.queues.get_mut(&stream).and_then(|queue| queue.pending.pop_front());
        let Some((_, device, work)) = next else { return };
        if let Work::Wait(point) = work {
            // A wait points only backwards in time, so this nests at most once for each stream.
            self.run_to(point, pages);
        } else if self.fault.is_none() {
            self.fault = copy(device, &work, pages).err();
        }
        self.pending_count -= 1;
        if let Some(queue) = self.queues.get_mut(&stream) {
            queue.done += 1;
            if queue.destroyed && queue.pending.is_empty() {
                self.queues.remove(&stream);
            }
        }
    }
}

fn copy(device: u32, work: &Work, pages: &Pages) -> Result<()> {
    let checked = |address: Address, len, needed| {
        if pages.allows(device, address, len, needed) {
            return Ok(address.0 as usize);
        }
        let message = format!(
            "queued work on host device {device} lacked {needed:?} access to {len} bytes at {address}"
        );
        Err(Error::new(ErrorKind::DeviceLost, message))
    };
    let run = |to: usize, from: usize, len| {
        // SAFETY: a device's side was just checked, and stays mapped since `pages` is borrowed.
        // Whoever pushed the work answers for the host's side.
        unsafe {
            ptr::copy::<u8>(
                ptr::with_exposed_provenance(from),
                ptr::with_exposed_provenance_mut(to),
                len,
            )
        }
    };
    match *work {
        Work::ToDevice { to, from } => {
            for (row, at) in to.starts().enumerate() {
                run(
                    checked(at, to.row_bytes, Access::ReadWrite)?,
                    from + row * to.row_bytes,
                    to.row_bytes,
                );
            }
        }
        Work::ToHost { to, from } => {
            for (row, at) in from.starts().enumerate() {
                run(
                    to + row * from.row_bytes,
                    checked(at, from.row_bytes, Access::Read)?,
                    from.row_bytes,
                );
            }
        }
        Work::OnDevice { to, from, len } => {
            run(checked(to, len, Access::ReadWrite)?, checked(from, len, Access::Read)?, len);
        }
        Work::Wait(_) | Work::Mark => {}
    }
    Ok(())
}
