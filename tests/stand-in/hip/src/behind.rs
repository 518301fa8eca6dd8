//! The CUDA driver behind the stand-in. The two have the same numbers for the codes that they share.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use libloading::Library;
use pageloom_hip_sys::{hipErrorNoDevice, hipErrorNotSupported};
use stand_in_core::{Answer, control};

// SAFETY: a driver's initialisers are sound to run.
static LIBRARY: LazyLock<Option<Library>> =
    LazyLock::new(|| unsafe { Library::new(std::env::var_os("STAND_IN_BEHIND")?) }.ok());

/// # Safety
///
/// `F` is the signature of the function `name`.
pub unsafe fn function<F: Copy>(name: &str) -> Answer<F> {
    let library = LIBRARY.as_ref().ok_or(hipErrorNoDevice.0)?;
    // SAFETY: the caller's promise. The library is never closed.
    unsafe { library.get(name.as_bytes()) }.map(|it| *it).or(Err(hipErrorNotSupported.0))
}

/// Calls the driver. The arguments' types make the signature, so each must be the driver's own.
macro_rules! cu {
    (@infer $argument:expr) => { _ };
    ($name:ident($($argument:expr),*)) => {{
        // SAFETY: each caller passes the types of `cuda.h`, and pointers that are valid for the call.
        #[allow(unused_unsafe)]
        let code = unsafe {
            $crate::behind::function::<unsafe extern "C" fn($($crate::behind::cu!(@infer $argument)),*) -> u32>(stringify!($name))
                .map(|function| function($($argument),*))
        };
        code.and_then(|code| if code == 0 { Ok(()) } else { Err(code) })
    }};
}
pub(crate) use cu;

fn context_of(device: i32) -> Answer<u64> {
    static CONTEXTS: Mutex<BTreeMap<i32, u64>> = Mutex::new(BTreeMap::new());
    let (mut contexts, mut context) =
        (CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner), 0u64);
    if let Some(&known) = contexts.get(&device) {
        return Ok(known);
    }
    cu!(cuInit(0u32))?;
    cu!(cuDevicePrimaryCtxRetain(&raw mut context, device))?;
    contexts.insert(device, context);
    Ok(context)
}

/// Runs `body` in the primary context of `device`.
pub fn on_device(device: i32, body: impl FnOnce() -> Answer) -> Answer {
    // SAFETY: this is the signature of the function, which only a stand-in has.
    if let Ok(pause) = unsafe { function::<extern "C" fn(bool)>("stand_in_pause") } {
        pause(control::is_paused());
    }
    let mut context = context_of(device)?;
    cu!(cuCtxPushCurrent_v2(context))?;
    let answer = body();
    answer.and(cu!(cuCtxPopCurrent_v2(&raw mut context)))
}
