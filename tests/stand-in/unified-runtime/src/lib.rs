//! A stand-in for `libur_loader.so.0` with adapters that no package has, for tests.
//! `ci/row sycl-cuda COMMAND` runs any program on it.
//!
//! It lists three adapters. OpenCL's has a GPU with no virtual memory, HIP's finds no driver, and
//! CUDA's works, with the habits of the real one. Its settings are [`stand_in_core`]'s.

#![allow(non_snake_case, reason = "the functions have the runtime's names")]

mod device;
mod memory;
mod queue;

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, OnceLock};

use pageloom_hal::{Error, ErrorKind};
use stand_in_core::{Answer, Code, Counted, Fence, Machine, Memory, Quirk, Table, control, guard};
use unified_runtime_sys::*;

const GRANULARITY: usize = 2 << 20;
const INVALID: Code = UR_RESULT_ERROR_INVALID_VALUE.0;
const UNSUPPORTED: Code = UR_RESULT_ERROR_UNSUPPORTED_FEATURE.0;
const UNKNOWN: Code = UR_RESULT_ERROR_UNKNOWN.0;

struct Runtime {
    machine: Machine,
    quirk: Quirk,
    /// The devices of each.
    contexts: Table<Vec<u32>>,
    memories: Table<Arc<Memory>>,
    queues: Table<queue::Queue>,
    events: Table<(Fence, Counted)>,
}

static RUNTIME: OnceLock<Option<Mutex<Runtime>>> = OnceLock::new();

thread_local! {
    /// The device whose CUDA context the adapter has left current on this thread.
    static CURRENT: Cell<Option<u32>> = const { Cell::new(None) };
}

/// Runs the body of the function `call`, unless a fault strikes it.
fn enter(call: &str, body: impl FnOnce(&mut Runtime) -> Answer) -> Code {
    guard(UNKNOWN, || {
        control::injected(call).map_or(Ok(()), Err)?;
        let runtime = RUNTIME.get().and_then(Option::as_ref);
        let runtime =
            &mut *runtime.ok_or(UR_RESULT_ERROR_UNINITIALIZED.0)?.lock().or(Err(UNKNOWN))?;
        runtime.machine.tick();
        body(runtime)
    })
}

fn require(condition: bool, code: Code) -> Answer {
    if condition { Ok(()) } else { Err(code) }
}

/// The code for an error of the host backend.
fn code_of(error: Error) -> Code {
    match error.kind() {
        // The real adapter has this one code for any lack of memory.
        ErrorKind::OutOfMemory | ErrorKind::OutOfAddressSpace => {
            UR_RESULT_ERROR_OUT_OF_HOST_MEMORY.0
        }
        ErrorKind::InvalidArgument => INVALID,
        _ => UNKNOWN,
    }
}

/// Answers a `GetInfo` function with the bytes of a value.
///
/// # Safety
///
/// `out` has `room` bytes.
unsafe fn reply(value: &[u8], room: usize, out: *mut c_void) -> Answer {
    require(!out.is_null() && value.len() <= room, UR_RESULT_ERROR_INVALID_SIZE.0)?;
    // SAFETY: the caller's promise, and the value fits.
    unsafe { out.copy_from(value.as_ptr().cast(), value.len()) };
    Ok(())
}

/// Only its presence matters: it marks the interface of oneAPI 2025.3.
#[unsafe(no_mangle)]
extern "C" fn urGetAdapterProcAddrTable(_version: u32, _table: *mut c_void) -> Code {
    UNSUPPORTED
}

#[unsafe(no_mangle)]
extern "C" fn urLoaderInit(_flags: u32, _configuration: u64) -> Code {
    let start = || {
        Some(Mutex::new(Runtime {
            quirk: Quirk::from_env()?,
            machine: Machine::start(GRANULARITY, false)?,
            contexts: Table::new(0x1000_0000),
            memories: Table::new(0x2000_0000),
            queues: Table::new(0x3000_0000),
            events: Table::new(0x4000_0000),
        }))
    };
    guard(UNKNOWN, || RUNTIME.get_or_init(start).as_ref().map(drop).ok_or(UNKNOWN))
}
