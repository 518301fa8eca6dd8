//! Intel's driver, through the Level Zero loader.

mod devices;
mod events;
mod loader;
mod runtime;

use std::ffi::c_void;
use std::sync::OnceLock;

use pageloom_hal::{Error, Result, StreamHandle};

use crate::intel::{AdoptedStream, Intel, Link};
use devices::LevelZeroRuntime;

/// The Level Zero backend. Clones are cheap, and share it.
///
/// Its devices are the GPUs of every driver, and after them their sub-devices. A stream is an
/// in-order immediate command list, and its handle is the `ze_command_list_handle_t`.
pub type LevelZeroBackend = Intel<LevelZeroRuntime>;

impl LevelZeroBackend {
    /// Loads the driver. Every call in a process gives the same backend, which creates one context
    /// for each driver when a device of it is first opened.
    ///
    /// # Errors
    ///
    /// [`DriverMissing`](pageloom_hal::ErrorKind::DriverMissing) if there is no loader, it is too
    /// old, or it finds no GPU.
    pub fn load() -> Result<Self> {
        static LOADED: OnceLock<Result<LevelZeroBackend>> = OnceLock::new();
        Self::once(&LOADED, LevelZeroRuntime::load)
    }

    /// A new backend that works in the application's `ze_context_handle_t`, and never destroys it.
    /// Its devices are `devices`, each a `ze_device_handle_t`, in that order.
    ///
    /// # Errors
    ///
    /// As for [`load`](Self::load), and [`InvalidArgument`](pageloom_hal::ErrorKind::InvalidArgument)
    /// if `context` is null, or `devices` are not one or more distinct GPUs of one driver.
    ///
    /// # Safety
    ///
    /// `context` is null, or a context of those devices that outlives the backend and all that is
    /// made from it.
    pub unsafe fn adopt(context: *mut c_void, devices: &[*mut c_void]) -> Result<Self> {
        if context.is_null() {
            return Err(Error::invalid("cannot adopt a null Level Zero context"));
        }
        // SAFETY: the caller's promise.
        unsafe { LevelZeroRuntime::adopt(context.cast(), devices) }.map(Self::new)
    }

    /// Makes the application's `ze_command_list_handle_t` a stream of `device`.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](pageloom_hal::ErrorKind::InvalidArgument) if there is no such device,
    /// or `list` is null or is adopted already.
    ///
    /// # Safety
    ///
    /// - `list` is null, or an in-order immediate command list of that device and of this
    ///   backend's context, and outlives the result.
    /// - Level Zero lets one thread use a list at a time. So the application appends to it only
    ///   while no other thread is in a call on the device, or on an allocator that knows the stream.
    pub unsafe fn adopt_list(&self, device: u32, list: *mut c_void) -> Result<AdoptedStream> {
        if list.is_null() {
            return Err(Error::invalid("cannot adopt a null command list"));
        }
        // SAFETY: the caller's promise.
        unsafe { self.borrow_queue(device, StreamHandle(list as u64), Link::default(), |_, _| ()) }
    }
}
