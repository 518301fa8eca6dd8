//! Steers the stand-in driver that a device runs on, if it runs on one.

use std::ffi::{CStr, CString, OsStr, c_char};

use libloading::Library;
use libtest_mimic::{Completion, Failed};
use pageloom::Device;
use pageloom::hal::Backend;

use crate::{Test, Tests, only_if};

pub struct StandIn(Library);

impl StandIn {
    pub fn under(device: &Device) -> Option<Self> {
        let name = match device.backend().name() {
            "host" => return None,
            "cuda" => "libcuda.so.1".into(),
            "hip" => "libamdhip64.so.7".into(),
            _ if crate::adapters::is_other(device) => "libur_loader.so.0".into(),
            _ => std::env::var_os("ZE_ENABLE_ALT_DRIVERS")?,
        };
        Self::open(&name)
    }

    /// The driver of that name, if it is a stand-in.
    pub fn open(name: &OsStr) -> Option<Self> {
        // SAFETY: the backend has opened this library already. The address is never used.
        unsafe {
            let library = Library::new(name).ok()?;
            library.get::<*const ()>(b"stand_in_count").is_ok().then_some(Self(library))
        }
    }

    pub fn count(&self, kind: &CStr) -> u64 {
        type Count = unsafe extern "C" fn(*const c_char) -> u64;
        // SAFETY: this is the function's signature, and it reads one string.
        unsafe { self.0.get::<Count>(b"stand_in_count").unwrap()(kind.as_ptr()) }
    }

    /// Its reservations, pieces of physical memory and mappings.
    pub fn pages(&self) -> [u64; 3] {
        [c"reservations", c"memories", c"mappings"].map(|kind| self.count(kind))
    }

    /// Runs `work`, in which the function `call` returns `code` after `skip` calls. It gives
    /// nothing if there were not that many.
    pub fn failing<T>(
        &self,
        call: &str,
        skip: u32,
        code: u32,
        work: impl FnOnce() -> T,
    ) -> Option<T> {
        type Fail = unsafe extern "C" fn(*const c_char, u32, u32);
        let call = CString::new(call).unwrap();
        // SAFETY: this is the function's signature, and it reads one string.
        let arm = |code| unsafe {
            self.0.get::<Fail>(b"stand_in_fail").unwrap()(call.as_ptr(), skip, code)
        };
        arm(code);
        let outcome = Some(work()).filter(|_| self.count(c"faults") == 0);
        arm(0);
        outcome
    }

    /// Runs `work`, in which queued work runs only when it is waited for.
    pub fn paused<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: this is the function's signature.
        let pause = unsafe { self.0.get::<extern "C" fn(bool)>(b"stand_in_pause") }.unwrap();
        pause(true);
        let outcome = work();
        pause(false);
        outcome
    }
}

/// Runs `test`, and fails it if a stand-in counts more of anything afterwards.
pub fn leaves_nothing(device: &Device, test: Test) -> Result<Completion, Failed> {
    let Some(stand_in) = StandIn::under(device) else { return test(device) };
    // The Level Zero backend keeps its events for reuse. So does SYCL's adapter for it, with its
    // command lists and plain allocations too.
    let unpooled: &[&CStr] = match device.backend().name() {
        "cuda" => &[c"allocations", c"contexts", c"streams", c"events"],
        "hip" => &[c"allocations", c"streams", c"events"],
        "level-zero" => &[c"allocations", c"streams"],
        _ if crate::adapters::is_other(device) => &[c"allocations", c"streams", c"events"],
        _ => &[],
    };
    let kinds = [&[c"reservations", c"memories", c"mappings", c"misuses"], unpooled].concat();
    let counts = || kinds.iter().map(|kind| (kind, stand_in.count(kind))).collect::<Vec<_>>();
    let before = counts();
    let completion = test(device)?;
    for index in 0..device.backend().device_count() {
        pageloom::hal::StreamBackend::synchronize_device(device.backend(), index)?;
    }
    let after = counts();
    if before.iter().zip(&after).any(|(before, after)| after.1 > before.1) {
        return Err(format!("the stand-in counted {before:?} before, and {after:?} after").into());
    }
    Ok(completion)
}

/// Whether this is HIP's stand-in, over a real NVIDIA GPU.
pub fn has_a_gpu_behind(device: &Device) -> bool {
    let behind = std::env::var_os("STAND_IN_BEHIND");
    device.backend().name() == "hip" && behind.is_some_and(|name| StandIn::open(&name).is_none())
}

/// These tests, skipped on a real driver.
pub fn only(tests: Tests) -> Tests {
    only_if(tests, |it| StandIn::under(it).is_some(), "only a stand-in driver can be made to fail")
}

/// These tests, skipped on a stand-in.
pub fn never(tests: Tests) -> Tests {
    let reason = "the stand-in driver runs no kernels and no graphs";
    only_if(tests, |it| StandIn::under(it).is_none(), reason)
}
