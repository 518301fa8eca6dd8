//! Events. An ordinary one is a flag, and a counter-based one is a point in a queue.

use std::sync::Arc;

use level_zero_sys::*;
use stand_in_core::{Answer, Code, Counted, Out, Stream, misuse, put};

use crate::code::{self, INVALID, require};
use crate::queue::{Point, reach};
use crate::{Driver, enter};

pub struct Pool {
    count: u32,
    counter_based: bool,
}

enum Signal {
    Unset,
    Set,
    Queued(Point),
}

pub struct Event {
    signal: Signal,
    counter_based: bool,
    /// The point behind each command that waits for the flag.
    waits: Vec<Point>,
    _counted: Counted,
}

impl Event {
    /// A queue that is yet to look at the flag would miss it after a reset, and wait for ever.
    fn check_unused(&mut self) {
        let is_pending = |fence: &Point| fence.has_passed().is_ok_and(|passed| !passed);
        let signal_pending = matches!(&self.signal, Signal::Queued(fence) if is_pending(fence));
        if !self.counter_based && (signal_pending || self.waits.iter().any(is_pending)) {
            misuse("a reset or a destroy of an event that queued work still signals or waits for");
        }
        self.waits.clear();
    }

    fn reach(&self, timeout: u64) -> Answer {
        match &self.signal {
            Signal::Set => Ok(()),
            Signal::Queued(fence) => reach(fence, timeout),
            Signal::Unset if timeout == u64::MAX => Err(never_signalled()),
            Signal::Unset => Err(ZE_RESULT_NOT_READY.0),
        }
    }
}

/// The real driver would wait for a signal that comes later. The stand-in's queues cannot.
fn never_signalled() -> Code {
    misuse("a wait for an event whose signal is not queued");
    ZE_RESULT_ERROR_INVALID_SYNCHRONIZATION_OBJECT.0
}

impl Driver {
    fn event(&mut self, handle: u64) -> Answer<&mut Event> {
        self.events.get_mut(handle).ok_or(INVALID)
    }

    pub fn queue_wait(&mut self, stream: &Stream, event: u64) -> Answer {
        match &self.event(event)?.signal {
            Signal::Unset => Err(never_signalled()),
            Signal::Queued(point) => stream.wait(point).map_err(code::of),
            Signal::Set => Ok(()),
        }
    }

    /// Notes that a command which ends at `end` waits for these events, and signals that one.
    pub fn finish_at(&mut self, end: &Point, waits: &[u64], signal: Option<u64>) -> Answer {
        for &event in waits {
            let event = self.event(event)?;
            event.waits.extend((!event.counter_based).then(|| Arc::clone(end)));
        }
        let Some(event) = signal.map(|event| self.event(event)).transpose()? else { return Ok(()) };
        if event.counter_based || matches!(event.signal, Signal::Unset) {
            event.signal = Signal::Queued(Arc::clone(end));
        } else {
            misuse("a signal of an event that was not reset, and so is signalled too soon");
        }
        Ok(())
    }
}

pub unsafe extern "C" fn zeEventPoolCreate(
    context: u64,
    description: Option<&ze_event_pool_desc_t>,
    _device_count: u32,
    _devices: usize,
    out: Out<u64>,
) -> Code {
    enter("zeEventPoolCreate", |driver| {
        let description = driver.context(context).and(description.ok_or(INVALID))?;
        // SAFETY: every extension starts with its type.
        let extension = unsafe { description.pNext.cast::<ze_structure_type_t>().as_ref() };
        let counter_based = extension == Some(&ZE_STRUCTURE_TYPE_COUNTER_BASED_EVENT_POOL_EXP_DESC);
        put(out, driver.pools.insert(Pool { count: description.count, counter_based }));
        Ok(())
    })
}

pub extern "C" fn zeEventPoolDestroy(pool: u64) -> Code {
    enter("zeEventPoolDestroy", |driver| driver.pools.remove(pool).map(drop).ok_or(INVALID))
}

pub extern "C" fn zeEventCreate(
    pool: u64,
    description: Option<&ze_event_desc_t>,
    out: Out<u64>,
) -> Code {
    enter("zeEventCreate", |driver| {
        let &Pool { count, counter_based } = driver.pools.get(pool).ok_or(INVALID)?;
        require(description.ok_or(INVALID)?.index < count, ZE_RESULT_ERROR_INVALID_ARGUMENT)?;
        let signal = if counter_based { Signal::Set } else { Signal::Unset };
        let (waits, _counted) = (Vec::new(), Counted::new("events"));
        put(out, driver.events.insert(Event { signal, counter_based, waits, _counted }));
        Ok(())
    })
}

pub extern "C" fn zeEventDestroy(event: u64) -> Code {
    enter("zeEventDestroy", |driver| {
        driver.events.remove(event).map(|mut event| event.check_unused()).ok_or(INVALID)
    })
}

pub extern "C" fn zeEventHostSignal(event: u64) -> Code {
    enter("zeEventHostSignal", |driver| driver.event(event).map(|it| it.signal = Signal::Set))
}

pub extern "C" fn zeEventHostReset(event: u64) -> Code {
    enter("zeEventHostReset", |driver| {
        let event = driver.event(event)?;
        require(!event.counter_based, ZE_RESULT_ERROR_UNSUPPORTED_FEATURE)?;
        event.check_unused();
        event.signal = Signal::Unset;
        Ok(())
    })
}

pub extern "C" fn zeEventQueryStatus(event: u64) -> Code {
    enter("zeEventQueryStatus", |driver| driver.event(event)?.reach(0))
}

pub extern "C" fn zeEventHostSynchronize(event: u64, timeout: u64) -> Code {
    enter("zeEventHostSynchronize", |driver| driver.event(event)?.reach(timeout))
}
