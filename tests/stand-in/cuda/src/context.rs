//! Contexts, and the state of a thread.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;

use stand_in_core::{Answer, Code, Counted, Out, put};

use crate::code::{self, INVALID_CONTEXT, INVALID_VALUE, require};
use crate::{Driver, enter};

pub struct Context {
    device: u32,
    /// A primary context is not counted: it stays for good.
    created: Option<Counted>,
}

thread_local! {
    static STACK: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
    /// `CU_STREAM_CAPTURE_MODE_GLOBAL` at first.
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(0) };
}

/// A thread that is ending, and whose stack has gone, has no context.
fn stack<T>(change: impl FnOnce(&mut Vec<u64>) -> Option<T>) -> Answer<T> {
    STACK.try_with(|stack| change(&mut stack.borrow_mut())).ok().flatten().ok_or(INVALID_CONTEXT)
}

fn push(context: u64) -> Answer {
    stack(|stack| {
        stack.push(context);
        Some(())
    })
}

fn top() -> Answer<u64> {
    stack(|stack| stack.last().copied())
}

impl Driver {
    pub fn current_context(&self) -> Answer<u64> {
        top().and_then(|context| self.device_of(context).map(|_| context))
    }

    pub fn current_device(&self) -> Answer<u32> {
        self.device_of(top()?)
    }

    fn primary_context(&self, device: u32) -> Option<u64> {
        let is_primary = |(_, it): &(u64, &Context)| it.device == device && it.created.is_none();
        self.contexts.iter().find(is_primary).map(|(handle, _)| handle)
    }

    /// A new context of `device`, which has default streams of its own.
    pub fn create_context(&mut self, device: c_int) -> Answer<u64> {
        let (device, created) = (self.device(device)?, Some(Counted::new("contexts")));
        Ok(self.contexts.insert(Context { device, created }))
    }

    pub fn destroy_context(&mut self, context: u64) -> Answer {
        let created = self.contexts.get(context).is_some_and(|found| found.created.is_some());
        require(created, INVALID_CONTEXT)?;
        self.contexts.remove(context);
        self.streams.forget_defaults(context);
        let _ = stack(|stack| stack.pop_if(|top| *top == context));
        Ok(())
    }

    pub fn device_of(&self, context: u64) -> Answer<u32> {
        Ok(self.contexts.get(context).ok_or(INVALID_CONTEXT)?.device)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(out: Out<u64>, device: c_int) -> Code {
    enter("cuDevicePrimaryCtxRetain", |driver| {
        let device = driver.device(device)?;
        let known = driver.primary_context(device);
        put(
            out,
            known.unwrap_or_else(|| driver.contexts.insert(Context { device, created: None })),
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(
    device: c_int,
    flags: Out<u32>,
    active: Out<c_int>,
) -> Code {
    enter("cuDevicePrimaryCtxGetState", |driver| {
        put(active, driver.primary_context(driver.device(device)?).is_some().into());
        put(flags, 0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> Code {
    enter("cuDevicePrimaryCtxRelease_v2", |driver| driver.device(device).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(out: Out<u64>, _flags: u32, device: c_int) -> Code {
    enter("cuCtxCreate_v2", |driver| {
        let context = driver.create_context(device)?;
        put(out, context);
        push(context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: u64) -> Code {
    enter("cuCtxDestroy_v2", |driver| driver.destroy_context(context))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(out: Out<u64>) -> Code {
    enter("cuCtxGetCurrent", |_| {
        put(out, top().unwrap_or(0));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: u64) -> Code {
    enter("cuCtxSetCurrent", |driver| {
        require(context == 0 || driver.device_of(context).is_ok(), INVALID_CONTEXT)?;
        let _ = stack(Vec::pop);
        if context == 0 { Ok(()) } else { push(context) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: u64) -> Code {
    enter("cuCtxPushCurrent_v2", |driver| driver.device_of(context).and_then(|_| push(context)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(out: Out<u64>) -> Code {
    enter("cuCtxPopCurrent_v2", |_| stack(Vec::pop).map(|context| put(out, context)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(out: Out<u32>) -> Code {
    enter("cuCtxGetDevice", |driver| driver.current_device().map(|device| put(out, device)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Code {
    enter("cuCtxSynchronize", |driver| {
        driver.machine.devices[driver.current_device()? as usize].synchronize().map_err(code::of)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> Code {
    enter("cuThreadExchangeStreamCaptureMode", |_| {
        let mode = mode.filter(|mode| **mode <= 2).ok_or(INVALID_VALUE)?;
        *mode = CAPTURE_MODE.replace(*mode);
        Ok(())
    })
}
