//! Command queues and their fences, and the running of commands. Every queue is in order.

use std::sync::Arc;

use level_zero_sys::*;
use pageloom_hal::{Address, Rows};
use stand_in_core::{Answer, Code, Counted, Fence, Out, Stream, misuse, put};

use crate::code::{self, INVALID, require};
use crate::list::{Command, List};
use crate::{Driver, enter};

/// The point behind a command, which its queue, its events and its fence share.
pub type Point = Arc<Fence>;

/// A command queue, or what an immediate list has of one.
pub struct Queue {
    stream: Stream,
    synchronous: bool,
    /// The point behind the last commands.
    end: Point,
    _counted: Counted,
}

/// Waits for a point, unless `timeout` is zero.
pub fn reach(point: &Fence, timeout: u64) -> Answer {
    match timeout {
        0 => require(point.has_passed().map_err(code::of)?, ZE_RESULT_NOT_READY),
        _ => point.wait().map_err(code::of),
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.end.has_passed().is_ok_and(|passed| !passed) {
            misuse("a destroy of a queue or an immediate list that still has work");
        }
    }
}

impl Driver {
    pub fn create_queue(
        &mut self,
        [context, device]: [u64; 2],
        description: Option<&ze_command_queue_desc_t>,
    ) -> Answer<u64> {
        let device =
            &self.machine.devices[self.context(context).and(self.device(device))? as usize];
        let description =
            description.filter(|it| (it.ordinal, it.index) == (0, 0)).ok_or(INVALID)?;
        Ok(self.queues.insert(Queue {
            stream: device.create_stream().map_err(code::of)?,
            synchronous: description.mode == ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS,
            end: Arc::new(Fence::new(device).map_err(code::of)?),
            _counted: Counted::new("streams"),
        }))
    }

    pub fn synchronize(&self, queue: u64, timeout: u64) -> Answer {
        reach(&self.queues.get(queue).ok_or(INVALID)?.end, timeout)
    }

    /// Queues the commands, and gives the point behind them.
    ///
    /// # Safety
    ///
    /// Each side of a copy that is not the driver's memory stays valid until the copy has run.
    pub unsafe fn submit(&mut self, queue: u64, commands: &[Command]) -> Answer<Point> {
        let Queue { stream, end, synchronous, .. } = self.queues.get(queue).ok_or(INVALID)?;
        let (stream, mut end, synchronous) = (stream.clone(), Arc::clone(end), *synchronous);
        for Command { waits, copy, signal } in commands {
            waits.iter().try_for_each(|&event| self.queue_wait(&stream, event))?;
            // SAFETY: the caller's promise.
            copy.map_or(Ok(()), |(to, from, len)| unsafe { self.copy(&stream, to, from, len) })?;
            end = Arc::new(stream.record().map_err(code::of)?);
            self.finish_at(&end, waits, *signal)?;
        }
        self.queues.get_mut(queue).ok_or(INVALID)?.end = Arc::clone(&end);
        if synchronous { reach(&end, u64::MAX).map(|()| end) } else { Ok(end) }
    }

    /// Addresses that are reserved and not mapped lose the device when the copy runs.
    ///
    /// # Safety
    ///
    /// As for `submit`.
    unsafe fn copy(&self, stream: &Stream, to: u64, from: u64, len: usize) -> Answer {
        let pages = &self.machine.pages;
        let is_ours =
            |at| pages.reservation_around(at).is_some() || pages.allocation_around(at).is_some();
        let (rows, host) = (|at| Rows::one(Address(at), len), |at: u64| at as *mut u8);
        // SAFETY: the caller answers for the host's side, and the host backend checks the device's.
        let queued = unsafe {
            match (is_ours(to), is_ours(from)) {
                (true, true) => stream.copy_on_device(Address(to), Address(from), len),
                (true, false) => stream.copy_to_device(rows(to), host(from)),
                (false, true) => stream.copy_to_host(host(to), rows(from)),
                (false, false) => {
                    stream.synchronize().map(|()| host(to).copy_from(host(from), len))
                }
            }
        };
        queued.map_err(code::of)
    }
}

pub extern "C" fn zeCommandQueueCreate(
    context: u64,
    device: u64,
    description: Option<&ze_command_queue_desc_t>,
    out: Out<u64>,
) -> Code {
    enter("zeCommandQueueCreate", |driver| {
        driver.create_queue([context, device], description).map(|queue| put(out, queue))
    })
}

pub extern "C" fn zeCommandQueueDestroy(queue: u64) -> Code {
    enter("zeCommandQueueDestroy", |driver| driver.queues.remove(queue).map(drop).ok_or(INVALID))
}

pub unsafe extern "C" fn zeCommandQueueExecuteCommandLists(
    queue: u64,
    count: u32,
    lists: *const u64,
    fence: u64,
) -> Code {
    enter("zeCommandQueueExecuteCommandLists", |driver| {
        let mut all = Vec::new();
        // SAFETY: the caller has that many handles there.
        for list in unsafe { crate::list::handles(count, lists) } {
            let Some(List::Recorded { commands, closed: true }) = driver.lists.get(list) else {
                return Err(INVALID);
            };
            all.extend_from_slice(commands);
        }
        // SAFETY: the caller keeps the bytes of its copies until they have run.
        let end = unsafe { driver.submit(queue, &all) }?;
        if fence != 0 {
            *driver.fences.get_mut(fence).ok_or(INVALID)? = Some(end);
        }
        Ok(())
    })
}

pub extern "C" fn zeCommandQueueSynchronize(queue: u64, timeout: u64) -> Code {
    enter("zeCommandQueueSynchronize", |driver| driver.synchronize(queue, timeout))
}

pub extern "C" fn zeFenceCreate(_queue: u64, _description: usize, out: Out<u64>) -> Code {
    enter("zeFenceCreate", |driver| {
        put(out, driver.fences.insert(None));
        Ok(())
    })
}

pub extern "C" fn zeFenceDestroy(fence: u64) -> Code {
    enter("zeFenceDestroy", |driver| driver.fences.remove(fence).map(drop).ok_or(INVALID))
}

pub extern "C" fn zeFenceReset(fence: u64) -> Code {
    enter("zeFenceReset", |driver| driver.fences.get_mut(fence).map(|it| *it = None).ok_or(INVALID))
}

fn reach_fence(call: &str, fence: u64, timeout: u64) -> Code {
    enter(call, |driver| {
        let point = driver.fences.get(fence).ok_or(INVALID)?;
        reach(point.as_ref().ok_or(ZE_RESULT_NOT_READY.0)?, timeout)
    })
}

pub extern "C" fn zeFenceQueryStatus(fence: u64) -> Code {
    reach_fence("zeFenceQueryStatus", fence, 0)
}

pub extern "C" fn zeFenceHostSynchronize(fence: u64, timeout: u64) -> Code {
    reach_fence("zeFenceHostSynchronize", fence, timeout)
}
