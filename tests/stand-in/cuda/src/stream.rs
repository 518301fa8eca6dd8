//! Streams: those that were created, and each context's default ones.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use stand_in_core::{Answer, Code, Counted, Out, Table, put};

use crate::code::{
    self, ILLEGAL_STATE, INVALID_HANDLE, INVALID_VALUE, STREAM_CAPTURE_UNSUPPORTED, require,
};
use crate::{Driver, enter};

/// `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`. Null means the first.
const LEGACY: u64 = 1;
const PER_THREAD: u64 = 2;
/// `CU_STREAM_NON_BLOCKING`.
const NON_BLOCKING: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Legacy,
    /// Ordered against the legacy stream of its context.
    Blocking,
    Free,
}

#[derive(Clone)]
pub struct Stream {
    pub queue: stand_in_core::Stream,
    pub context: u64,
    order: Order,
}

pub struct Streams {
    created: Table<(Stream, Counted)>,
    /// By context and, for a per-thread stream, by thread.
    defaults: HashMap<(u64, Option<std::thread::ThreadId>), Stream>,
    /// The ids of the streams that capture. There are no graphs, so such a stream accepts only allocations and frees.
    capturing: HashSet<u64>,
}

/// The stream that `handle` names in a `_ptsz` function.
pub fn per_thread(handle: u64) -> u64 {
    if handle == 0 { PER_THREAD } else { handle }
}

impl Streams {
    pub fn new(created: Table<(Stream, Counted)>) -> Self {
        Self { created, defaults: HashMap::new(), capturing: HashSet::new() }
    }

    pub fn forget_defaults(&mut self, context: u64) {
        self.defaults.retain(|key, _| key.0 != context);
    }
}

impl Driver {
    pub fn stream(&mut self, handle: u64) -> Answer<Stream> {
        let (thread, order) = match handle {
            0 | LEGACY => (None, Order::Legacy),
            PER_THREAD => (Some(std::thread::current().id()), Order::Blocking),
            _ => return Ok(self.streams.created.get(handle).ok_or(INVALID_HANDLE)?.0.clone()),
        };
        let (context, device) = (self.current_context()?, self.current_device()?);
        Ok(match self.streams.defaults.entry((context, thread)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(place) => {
                let queue = self.machine.devices[device as usize].create_stream();
                place.insert(Stream { queue: queue.map_err(code::of)?, context, order }).clone()
            }
        })
    }

    /// The stream, behind the work that its next piece must follow by the legacy stream's rule.
    pub fn stream_for_work(&mut self, handle: u64) -> Answer<Stream> {
        let stream = self.stream(handle)?;
        require(!self.streams.capturing.contains(&stream.queue.id()), STREAM_CAPTURE_UNSUPPORTED)?;
        let follows = match stream.order {
            Order::Legacy => Order::Blocking,
            Order::Blocking => Order::Legacy,
            Order::Free => return Ok(stream),
        };
        let created = self.streams.created.iter().map(|(_, (stream, _))| stream);
        for other in created.chain(self.streams.defaults.values()) {
            if (other.context, other.order) == (stream.context, follows) {
                other.queue.record().and_then(|end| stream.queue.wait(&end)).map_err(code::of)?;
            }
        }
        Ok(stream)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(out: Out<u64>, flags: u32) -> Code {
    enter("cuStreamCreate", |driver| {
        let (context, device) = (driver.current_context()?, driver.current_device()?);
        require(flags <= NON_BLOCKING, INVALID_VALUE)?;
        let order = if flags == NON_BLOCKING { Order::Free } else { Order::Blocking };
        let queue = driver.machine.devices[device as usize].create_stream().map_err(code::of)?;
        let stream = (Stream { queue, context, order }, Counted::new("streams"));
        put(out, driver.streams.created.insert(stream));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: u64) -> Code {
    enter("cuStreamDestroy_v2", |driver| {
        driver.streams.created.remove(stream).map(drop).ok_or(INVALID_HANDLE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetId(stream: u64, out: Out<u64>) -> Code {
    enter("cuStreamGetId", |driver| driver.stream(stream).map(|it| put(out, it.queue.id())))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(stream: u64, out: Out<u64>) -> Code {
    enter("cuStreamGetCtx", |driver| driver.stream(stream).map(|it| put(out, it.context)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: u64, out: Out<u32>) -> Code {
    enter("cuStreamIsCapturing", |driver| {
        let id = driver.stream(stream)?.queue.id();
        put(out, driver.streams.capturing.contains(&id).into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: u64, _mode: u32) -> Code {
    enter("cuStreamBeginCapture_v2", |driver| {
        let stream = driver.stream(stream)?;
        require(stream.order != Order::Legacy, STREAM_CAPTURE_UNSUPPORTED)?;
        require(driver.streams.capturing.insert(stream.queue.id()), ILLEGAL_STATE)
    })
}

/// The graph is always null.
#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: u64, graph: Out<u64>) -> Code {
    enter("cuStreamEndCapture", |driver| {
        let id = driver.stream(stream)?.queue.id();
        require(driver.streams.capturing.remove(&id), ILLEGAL_STATE).map(|()| put(graph, 0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: u64) -> Code {
    enter("cuStreamSynchronize", |driver| {
        driver.stream_for_work(stream)?.queue.synchronize().map_err(code::of)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: u64, event: u64, _flags: u32) -> Code {
    enter("cuStreamWaitEvent", |driver| {
        driver.stream_for_work(stream)?.queue.wait(&driver.event(event)?.fence).map_err(code::of)
    })
}
