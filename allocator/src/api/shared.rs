//! The one allocator of each device that all of a process's libraries can share.

use std::any::{Any, type_name};
use std::collections::HashMap;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pageloom_hal::{BackendId, Device, Error, Result};

use super::Allocator;
use crate::base::{AllocatorBackend, Mutex, PerProcess, lock};
use crate::copies::{self, DeviceKey, Member};
use crate::owners;

/// The backend's id and the device's index. A wrapper of a backend has the same id, so it has the same key.
type Key = (BackendId, u32);

struct Registered {
    allocator: Box<dyn Any + Send>,
    backend_type: &'static str,
}

static ALLOCATORS: PerProcess<Mutex<HashMap<Key, Registered>>> = PerProcess::new();

impl<B: AllocatorBackend> Allocator<B> {
    /// The process's shared allocator for `device`, made on first use. It is never dropped.
    ///
    /// Its settings come from the variable `PAGELOOM_CONF`: see [`AllocatorBuilder::configure`].
    ///
    /// A process can have several copies of this crate, such as the one in `libpageloom.so`. Their shared
    /// allocators have one cap, and release idle pages for each other. Each has its own statistics.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the device has a shared allocator
    /// of another backend type, such as `CudaBackend` beside `AnyBackend`.
    ///
    /// [`AllocatorBuilder::configure`]: crate::AllocatorBuilder::configure
    pub fn shared(device: &Device<B>) -> Result<Self> {
        Self::shared_or(device, || Self::builder(device).configure_from_env()?.build())
    }

    /// The process's shared allocator for `device`. If there is none yet, `make` makes it.
    pub fn shared_or(device: &Device<B>, make: impl FnOnce() -> Result<Self>) -> Result<Self> {
        device.process().check()?;
        let key = (device.backend().id(), device.index());
        if let Some(found) = lock(ALLOCATORS.get())?.get(&key) {
            return found.allocator_of(device);
        }
        let made = make()?;
        if made.device() != device {
            let message =
                format!("an allocator of {} cannot be shared for {device}", made.device());
            return Err(Error::invalid(message));
        }
        let register = || {
            made.join_the_other_copies();
            Registered { allocator: Box::new(made.clone()), backend_type: type_name::<B>() }
        };
        let mut all = lock(ALLOCATORS.get())?;
        all.entry(key).or_insert_with(register).allocator_of(device)
    }

    fn join_the_other_copies(&self) {
        unsafe extern "C" fn release<B: AllocatorBackend>(
            allocator: *const c_void,
            bytes: usize,
        ) -> usize {
            // SAFETY: it is the allocator that is leaked below.
            let allocator = unsafe { &*allocator.cast::<Allocator<B>>() };
            let trim = || allocator.trim_to(allocator.held_bytes().saturating_sub(bytes));
            catch_unwind(AssertUnwindSafe(trim)).map_or(0, |released| released.unwrap_or(0))
        }
        unsafe extern "C" fn find_block<B: AllocatorBackend>(
            allocator: *const c_void,
            address: u64,
            out: &mut [u64; 2],
        ) -> bool {
            // SAFETY: as above.
            let device = unsafe { &*allocator.cast::<Allocator<B>>() }.device();
            let found = catch_unwind(|| owners::locate(address as usize))
                .ok()
                .flatten()
                .map(|found| found.owner);
            let on_the_device = found
                .filter(|it| (it.backend, it.device) == (device.backend().id(), device.index()));
            on_the_device.map(|owner| *out = [owner.base.0, owner.len as u64]).is_some()
        }
        let (allocator, device) =
            (&*Box::leak(Box::new(self.clone())), DeviceKey::of(self.device()));
        let ledger = &allocator.engine().ledger;
        ledger.shared_as.get_or_init(|| device);
        // SAFETY: the allocator, and so its ledger, is leaked. Any thread can use it.
        unsafe {
            copies::join(Member {
                device,
                index: self.device().index(),
                process: std::process::id(),
                held_bytes: &ledger.held_bytes,
                cap_bytes: &ledger.cap_bytes,
                allocator: std::ptr::from_ref(allocator).cast(),
                release: release::<B>,
                find_block: find_block::<B>,
                next: std::ptr::null(),
            });
        }
    }
}

impl Registered {
    /// Fails for another backend type. A second allocator for that type would let the process hold twice the
    /// cap.
    fn allocator_of<B: AllocatorBackend>(&self, device: &Device<B>) -> Result<Allocator<B>> {
        self.allocator.downcast_ref().cloned().ok_or_else(|| {
            let (theirs, ours) = (self.backend_type, type_name::<B>());
            Error::invalid(format!(
                "the shared allocator of {device} has the backend type {theirs}, not {ours}: open \
                 the device as that type, or build an allocator with a cap of its own"
            ))
        })
    }
}
