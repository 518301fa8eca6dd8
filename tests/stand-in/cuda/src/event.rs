//! Events, each a point in a stream.

use stand_in_core::{Answer, Code, Counted, Fence, Out, put};

use crate::code::{self, INVALID_HANDLE, NOT_READY, require};
use crate::{Driver, enter};

pub struct Event {
    pub fence: Fence,
    context: u64,
    _counted: Counted,
}

impl Driver {
    pub fn event(&mut self, handle: u64) -> Answer<&mut Event> {
        self.events.get_mut(handle).ok_or(INVALID_HANDLE)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(out: Out<u64>, _flags: u32) -> Code {
    enter("cuEventCreate", |driver| {
        let (context, device) = (driver.current_context()?, driver.current_device()?);
        let fence = Fence::new(&driver.machine.devices[device as usize]).map_err(code::of)?;
        put(out, driver.events.insert(Event { fence, context, _counted: Counted::new("events") }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: u64) -> Code {
    enter("cuEventDestroy_v2", |driver| driver.events.remove(event).map(drop).ok_or(INVALID_HANDLE))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: u64, stream: u64) -> Code {
    enter("cuEventRecord", |driver| {
        let (stream, event) = (driver.stream_for_work(stream)?, driver.event(event)?);
        require(event.context == stream.context, INVALID_HANDLE)?;
        event.fence.record(&stream.queue).map_err(code::of)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxRecordEvent(context: u64, event: u64) -> Code {
    enter("cuCtxRecordEvent", |driver| {
        driver.device_of(context)?;
        let event = driver.event(event)?;
        require(event.context == context, INVALID_HANDLE)?;
        // SAFETY: this driver has no graphs.
        unsafe { event.fence.record_device() }.map_err(code::of)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: u64) -> Code {
    enter("cuEventQuery", |driver| {
        require(driver.event(event)?.fence.has_passed().map_err(code::of)?, NOT_READY)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: u64) -> Code {
    enter("cuEventSynchronize", |driver| driver.event(event)?.fence.wait().map_err(code::of))
}
