//! A stand-in for `libamdhip64.so.7`, for tests. `ci/row hip COMMAND` runs any program on it.
//!
//! It adds HIP's own rules to a CUDA driver, which holds the memory and runs the work. `STAND_IN_BEHIND` names
//! that driver: CUDA's stand-in, or a real `libcuda.so.1`. Its streams and events are that driver's, so a test
//! can launch CUDA's kernels on them. The rules come from HIP's source, and no AMD GPU has confirmed them. The
//! settings are [`stand_in_core`]'s.

#![allow(non_snake_case, reason = "the functions have the runtime's names")]

mod behind;
mod device;
mod memory;
mod plain;
mod stream;

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use pageloom_hip_sys::{hipError_t, hipErrorNoDevice, hipErrorUnknown};
use stand_in_core::{Answer, Code, Counted, Quirk, Settings, control, guard};

/// It is never locked during a wait, so that a wait holds no other thread up.
#[derive(Default)]
struct State {
    paging: memory::Paging,
    streams: stream::Streams,
    allocations: HashMap<u64, Counted>,
}

static QUIRK: LazyLock<Option<Quirk>> =
    LazyLock::new(|| Settings::from_env().ok().and(Quirk::from_env()));

thread_local! {
    static LAST_ERROR: Cell<Code> = const { Cell::new(0) };
}

fn quirk() -> Quirk {
    QUIRK.unwrap_or(Quirk::None)
}

fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn require(condition: bool, code: hipError_t) -> Answer {
    if condition { Ok(()) } else { Err(code.0) }
}

/// Runs the body of the function `call` on the thread's device, unless a fault strikes it. A failure stays as
/// the thread's last error.
fn enter(call: &str, body: impl FnOnce() -> Answer) -> Code {
    let code = guard(hipErrorUnknown.0, || {
        require(QUIRK.is_some(), hipErrorNoDevice)?;
        control::injected(call).map_or(Ok(()), Err)?;
        behind::on_device(device::current(), body)
    });
    if code != 0 && code != pageloom_hip_sys::hipErrorNotReady.0 {
        LAST_ERROR.set(code);
    }
    code
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> Code {
    LAST_ERROR.take()
}
