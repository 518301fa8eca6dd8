//! Opens Unified Runtime.

use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};
use pageloom_hal::{Error, ErrorKind, Result};
use unified_runtime_sys::*;

use super::adapter::Adapter;
use crate::call::call;
use crate::library::not_found;

/// The system knows an open library by this name too, wherever it came from. So if the application
/// has loaded a runtime, this is the same one.
const LIBRARY: &str = "libur_loader.so.0";

/// The interface broke between 2025.2 and 2025.3, and both call themselves 0.12.0. Only the newer
/// has this function.
const MARK_OF_2025_3: &[u8] = b"urGetAdapterProcAddrTable";

/// The loader and its adapters. None is ever released.
pub(super) struct Loaded {
    pub(super) api: UnifiedRuntime,
    pub(super) adapters: Vec<Adapter>,
}

pub(super) fn load() -> Result<&'static Loaded> {
    static LOADED: OnceLock<Result<Loaded>> = OnceLock::new();
    LOADED.get_or_init(|| start(open()?)).as_ref().map_err(Error::clone)
}

fn open() -> Result<UnifiedRuntime> {
    let missing = |error| not_found("SYCL runtime", &error);
    // SAFETY: the loader's initialisers are sound to run, as in any program linked to it. No
    // function is called unless the mark shows that it has the signatures of the bindings.
    unsafe {
        let library = Library::open(Some(LIBRARY), RTLD_LAZY | RTLD_LOCAL | libc::RTLD_NODELETE)
            .map_err(missing)?;
        if library.get::<*const ()>(MARK_OF_2025_3).is_err() {
            let message = format!(
                "the SYCL runtime is too old: {LIBRARY} is from before oneAPI 2025.3, which \
                 changed its interface"
            );
            return Err(Error::new(ErrorKind::DriverMissing, message));
        }
        UnifiedRuntime::from_library(library).map_err(missing)
    }
}

fn start(api: UnifiedRuntime) -> Result<Loaded> {
    // SAFETY: the call takes no flags and no configuration.
    unsafe { call!(api, urLoaderInit(0, null_mut())) }?;
    let adapters = Adapter::list(&api)?;
    if adapters.is_empty() {
        let message = "the SYCL runtime has no adapter that finds a driver";
        return Err(Error::new(ErrorKind::DriverMissing, message));
    }
    Ok(Loaded { api, adapters })
}
