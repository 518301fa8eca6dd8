//! Requests and frees.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use pageloom::hal::StreamHandle;
use pageloom::{Address, Error, Result, Stream};

use super::contexts::{self, Context};
use super::driver::{Code, OUT_OF_MEMORY, SUCCESS, code_of, cu};
use super::pools::{self, Pool};
use super::{Pass, room};
use crate::api::allocate_by_default;
use crate::state::cache::StreamLifetime;
use crate::state::device::{DeviceState, Free, Wanted};
use crate::state::devices::{notice_context, state_of};
use crate::state::process::{lock, note_use, say_once};

/// Each block that was served here, with its pool and its size. A free of any other address is the driver's.
static BLOCKS: Mutex<BTreeMap<u64, (Arc<Pool>, usize)>> = Mutex::new(BTreeMap::new());

/// Allocates from `pool`, or else from the current pool of the stream's device.
///
/// # Safety
///
/// As for `cuMemAllocAsync`.
pub(super) unsafe fn allocate(
    pass: Pass,
    out: *mut u64,
    size: usize,
    pool: Option<usize>,
    stream: usize,
) -> Code {
    note_use();
    // In a capture, a request is a node of the graph. The driver also has the right answer to a bad argument.
    // SAFETY: the caller passes a stream.
    let Some(context) =
        (unsafe { Context::of(stream).filter(|_| !contexts::is_capturing(stream)) })
    else {
        return pass();
    };
    if out.is_null() || size == 0 {
        return pass();
    }
    let pool = match context.obstacle().map_or_else(|| pools::to_serve(pool, context.device), Err) {
        Ok(pool) => pool,
        Err(obstacle) => {
            say_once(obstacle, format_args!("the driver serves the requests that {obstacle}"));
            return room::retry_after_a_trim(pass);
        }
    };
    if !pool.charge(size) {
        return OUT_OF_MEMORY;
    }
    notice_context();
    // SAFETY: the caller passes a stream of this device. It may destroy that stream before the block is freed.
    let served = context.open().and_then(|state| unsafe {
        pool.grant_peers(state)?;
        allocate_by_default(
            Wanted::new(size),
            context.device,
            stream as *mut c_void,
            StreamLifetime::Transient,
        )
    });
    match served {
        Ok(address) => {
            pool.note_peak();
            lock(&BLOCKS).insert(address.0, (pool, size));
            // SAFETY: the caller passes a place for one address.
            unsafe { out.write(address.0) };
            SUCCESS
        }
        Err(error) => {
            pool.refund(size);
            report(&error)
        }
    }
}

/// The program gets only a code, so the first error of each code goes to standard error.
pub(super) fn report(error: &Error) -> Code {
    let code = code_of(error);
    say_once(&format!("code {code}"), error);
    code
}

/// Frees in the order of `stream`. With no stream, the caller has waited for the block's work.
///
/// # Safety
///
/// As for `cuMemFreeAsync`.
pub(super) unsafe fn free(pass: Pass, address: u64, stream: Option<usize>) -> Code {
    let Some((pool, size)) = lock(&BLOCKS).remove(&address) else { return pass() };
    // SAFETY: the caller passes a stream.
    let code = unsafe { free_ours(pass, Address(address), pool.device, stream) };
    if code == SUCCESS {
        pool.refund(size);
    } else {
        lock(&BLOCKS).insert(address, (pool, size));
    }
    code
}

/// # Safety
///
/// As for `cuMemFreeAsync`.
unsafe fn free_ours(pass: Pass, address: Address, device: i32, stream: Option<usize>) -> Code {
    // During exit and after a reset, the block is left alone.
    let Some(state) = contexts::in_service(device) else { return SUCCESS };
    let Some(stream) = stream else {
        // SAFETY: the caller queues no more work on the block.
        return outcome(unsafe { state.free(address, Free::InOrder) });
    };
    // SAFETY: the caller passes a stream, and queues no work on the block that comes after that stream's.
    unsafe {
        // A graph can free only its own memory. The driver has the code for that, as for a bad stream.
        let Some(context) = Context::of(stream).filter(|_| !contexts::is_capturing(stream)) else {
            return pass();
        };
        if context.obstacle().is_some() {
            // No fence of Pageloom's can be recorded there.
            let code = cu!(cuStreamSynchronize(stream));
            return if code == SUCCESS {
                outcome(state.free(address, Free::InOrder))
            } else {
                code
            };
        }
        outcome(context.open().and_then(|_| free_on(state, address, context.device, stream)))
    }
}

/// # Safety
///
/// `handle` is a stream of `device`. No work on the block comes after the work that it has now.
unsafe fn free_on(
    state: &DeviceState,
    address: Address,
    device: i32,
    handle: usize,
) -> Result<usize> {
    // SAFETY: the caller's promise. The wrapper is needed only until this free has recorded its fence.
    unsafe {
        let stream = &Stream::from_raw(state_of(device)?.device(), StreamHandle(handle as u64))?;
        if state.recorder.is_none()
            && let Some(len) = state.allocator.try_free_raw(address, Some((stream, 0)))
        {
            return Ok(len);
        }
        state.free(address, Free::On(stream))
    }
}

fn outcome(freed: Result<usize>) -> Code {
    freed.map_or_else(|error| report(&error), |_| SUCCESS)
}
