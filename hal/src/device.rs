//! An open device.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use crate::probe::Findings;
use crate::{
    Backend, BackendId, Bytes, Capabilities, DeviceInfo, DriverInfo, Error, ErrorKind, Granularity,
    ProcessGuard, Result, StreamHandle, VirtualMemoryBackend, probe,
};

/// One device of a backend. Clones are cheap, and share it.
pub struct Device<B>(Arc<Inner<B>>);

struct Inner<B> {
    backend: Arc<B>,
    backend_id: BackendId,
    index: u32,
    info: DeviceInfo,
    /// It is `None` during the trial.
    findings: Option<Findings>,
    grants_too_much: OnceLock<bool>,
    granularity: Granularity,
    process: ProcessGuard,
    driver_calls: AtomicU64,
    /// The stream of the blocking copies. It holds the device, so reservations hold it in turn.
    copy_stream: Mutex<Option<Weak<Erased>>>,
}

/// A stream, where `B` is not known to have streams.
pub(crate) type Erased = dyn Any + Send + Sync;

/// [`Device::granularity`] is the granularity for this size. Level Zero's is largest from here up.
const TYPICAL_PAGE_BYTES: usize = 2 << 20;

/// Some drivers fail with a code of no clear meaning while they still report 2 GiB as free. With less
/// than this free, such a failure counts as the end of memory.
const NEARLY_FULL_BYTES: usize = 4 << 30;

impl<B: VirtualMemoryBackend> Device<B> {
    /// Opens the device `index`, and tries each capability that its driver claims on a real page.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] if there is no such device, and [`ErrorKind::Unsupported`]
    /// if it has no virtual memory.
    pub fn open(backend: B, index: u32) -> Result<Self> {
        Self::open_with(backend, index, Self::open_and_probe)
    }

    fn open_and_probe(backend: Arc<B>, index: u32) -> Result<Self> {
        let info = backend.open(index)?;
        if !info.capabilities.virtual_memory {
            let faults = backend.describe_driver(index)?.faults;
            let message = if faults.is_empty() {
                format!("{} has no virtual memory management", info.name)
            } else {
                format!("its virtual memory cannot be trusted: {}", faults.join("; "))
            };
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let granularity = backend.granularity(index, TYPICAL_PAGE_BYTES)?;
        let device =
            |findings| Self::described(&backend, index, info.clone(), findings, granularity);
        Ok(device(Some(probe::run(&device(None))?)))
    }

    /// Whether the driver may grant more memory than the device has free. Such memory is slow, or fails
    /// later, so its count of the free bytes is the only limit that a caller can rely on.
    ///
    /// Unless the backend knows, the first call asks the driver for more than the whole device.
    pub fn overcommits(&self) -> bool {
        self.0.info.overcommits
            || !self.capabilities().virtual_memory
            || *self.0.grants_too_much.get_or_init(|| probe::grants_too_much(self))
    }

    /// The granularity of pages and reservations of 2 MiB and more.
    pub fn granularity(&self) -> Granularity {
        self.0.granularity
    }

    /// The granularity of a page or reservation of `size` bytes, which can be finer for small ones.
    pub fn granularity_for(&self, size: usize) -> Result<Granularity> {
        if !self.capabilities().virtual_memory {
            let message = format!("{self} was opened without virtual memory");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.call(|backend, index| backend.granularity(index, size))
    }

    /// Checks that `size` is whole, in the traits' sense, and returns its minimum granularity.
    pub(crate) fn check_whole(&self, verb: &str, size: usize) -> Result<usize> {
        let unit = self.granularity_for(size)?.minimum;
        if size == 0 || !size.is_multiple_of(unit) {
            return Err(Error::invalid(format!(
                "cannot {verb} {size} bytes: not a positive multiple of the {} granularity",
                Bytes(unit)
            )));
        }
        Ok(unit)
    }
}

impl<B: Backend> Device<B> {
    /// Opens the device `index` for streams, copies and plain allocations alone. This works where
    /// [`open`](Self::open) finds no virtual memory. Every capability reads false.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] if there is no such device.
    pub fn open_plain(backend: B, index: u32) -> Result<Self> {
        Self::open_plain_with(backend, index, Findings::default())
    }

    /// As [`open_plain`](Self::open_plain), where virtual memory is of no use for `reason`.
    /// [`why_no_virtual_memory`](Self::why_no_virtual_memory) tells that reason.
    pub fn open_plain_because(backend: B, index: u32, reason: impl fmt::Display) -> Result<Self> {
        let why_no_virtual_memory = Some(reason.to_string());
        Self::open_plain_with(
            backend,
            index,
            Findings { why_no_virtual_memory, ..Findings::default() },
        )
    }

    fn open_plain_with(backend: B, index: u32, findings: Findings) -> Result<Self> {
        Self::open_with(backend, index, |backend, index| {
            let unit = Granularity { minimum: TYPICAL_PAGE_BYTES, recommended: TYPICAL_PAGE_BYTES };
            Ok(Self::described(&backend, index, backend.open(index)?, Some(findings), unit))
        })
    }

    fn open_with(
        backend: B,
        index: u32,
        open: impl FnOnce(Arc<B>, u32) -> Result<Self>,
    ) -> Result<Self> {
        let (name, count) = (backend.name(), backend.device_count());
        if index >= count {
            let message = format!("there is no {name} device {index}: the backend has {count}");
            return Err(Error::invalid(message));
        }
        open(Arc::new(backend), index)
            .map_err(|error| error.context(format_args!("cannot open {name} device {index}")))
    }

    fn described(
        backend: &Arc<B>,
        index: u32,
        mut info: DeviceInfo,
        findings: Option<Findings>,
        granularity: Granularity,
    ) -> Self {
        if let Some(findings) = &findings {
            info.capabilities = findings.capabilities;
        }
        Self(Arc::new(Inner {
            backend: Arc::clone(backend),
            backend_id: backend.id(),
            index,
            info,
            findings,
            grants_too_much: OnceLock::new(),
            granularity,
            process: ProcessGuard::current(),
            driver_calls: AtomicU64::new(0),
            copy_stream: Mutex::default(),
        }))
    }

    /// The backend that it belongs to.
    pub fn backend(&self) -> &B {
        &self.0.backend
    }

    /// Its number in that backend.
    pub fn index(&self) -> u32 {
        self.0.index
    }

    /// The product's name.
    pub fn name(&self) -> &str {
        &self.0.info.name
    }

    /// Names it in every process, whatever its number there, if the driver can.
    pub fn uuid(&self) -> Option<u128> {
        self.0.info.uuid
    }

    /// Whether no other process can take any of its memory, or give any back.
    pub fn is_private(&self) -> bool {
        self.0.info.is_private
    }

    /// The size of its memory.
    pub fn total_bytes(&self) -> usize {
        self.0.info.total_bytes
    }

    /// Whether its memory is the host's own, as on a Jetson, a DGX Spark or a laptop's built-in GPU.
    pub fn is_integrated(&self) -> bool {
        self.0.info.integrated
    }

    /// Whether it can export memory, and memory that may never be exported loses nothing by that.
    pub fn has_cheap_export(&self) -> bool {
        self.capabilities().export && self.0.info.cheap_export
    }

    /// Set if every mapped page slows its launches or copies: the page size at which that cost is small
    /// even on a full device.
    pub fn efficient_page_bytes(&self) -> Option<usize> {
        self.0.info.efficient_page_bytes
    }

    /// The handles that all name the driver's own default stream. Intel's drivers have no such stream.
    pub fn default_stream_handles(&self) -> &'static [StreamHandle] {
        self.0.info.default_stream_handles
    }

    /// The version of its driver, and what is known to be wrong with that driver.
    pub fn driver(&self) -> Result<DriverInfo> {
        let mut driver = self.call(|backend, index| backend.describe_driver(index))?;
        driver.faults.extend(self.why_libraries_refuse_mappings().map(String::from));
        Ok(driver)
    }

    /// Set if the driver's pointer query does not know mapped memory. Kernels can use such memory, but
    /// libraries such as oneDNN refuse it.
    pub fn why_libraries_refuse_mappings(&self) -> Option<&str> {
        self.0.findings.as_ref()?.pointer_fault.as_deref()
    }

    /// The reason that was given to [`open_plain_because`](Self::open_plain_because).
    pub fn why_no_virtual_memory(&self) -> Option<&str> {
        self.0.findings.as_ref()?.why_no_virtual_memory.as_deref()
    }

    /// How much of its memory no process holds, if the driver can tell.
    pub fn free_bytes(&self) -> Result<Option<usize>> {
        self.call(|backend, index| backend.free_bytes(index))
    }

    /// How many more bytes of [host pages](crate::Location::Host) it can have before the host is short
    /// of memory, if the backend can tell.
    pub fn free_host_bytes(&self) -> Result<Option<usize>> {
        self.call(|backend, index| backend.free_host_bytes(index))
    }

    /// What it was found to be able to do.
    pub fn capabilities(&self) -> Capabilities {
        self.0.info.capabilities
    }

    /// Whether `peer` can be given access to this device's memory. A device can access its own.
    pub fn is_accessible_from(&self, peer: &Self) -> Result<bool> {
        if self == peer {
            return Ok(true);
        }
        Ok(self.shares_backend_with(peer)
            && self.call(|backend, index| backend.can_access_peer(index, peer.index()))?)
    }

    pub(crate) fn check_accessible_from(&self, peer: &Self) -> Result<()> {
        if self.is_accessible_from(peer)? {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Unsupported, format!("{peer} has no peer access to {self}")))
    }

    /// Whether `other` belongs to the same backend, so that the two share addresses and fences.
    #[inline]
    pub fn shares_backend_with(&self, other: &Self) -> bool {
        self.0.backend_id == other.0.backend_id
    }

    /// How many calls that change memory or addresses the owners have made through this value and
    /// its clones. Those for streams, fences and copies do not count.
    pub fn driver_calls(&self) -> u64 {
        self.0.driver_calls.load(Ordering::Relaxed)
    }

    /// The process that opened it, and that alone may use it.
    #[inline]
    pub fn process(&self) -> ProcessGuard {
        self.0.process
    }

    pub(crate) fn copy_stream(&self) -> Result<MutexGuard<'_, Option<Weak<Erased>>>> {
        // In a forked child the lock may be held by a thread that is not there.
        self.0.process.check()?;
        Ok(self.0.copy_stream.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The one way from an owner to the backend. A backend's panic becomes an error here, so it
    /// can neither leave a `Drop` nor cut a caller's book-keeping short.
    pub(crate) fn call<T>(&self, call: impl FnOnce(&B, u32) -> Result<T>) -> Result<T> {
        self.0.process.check()?;
        catch_unwind(AssertUnwindSafe(|| call(&self.0.backend, self.0.index)))
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Other, "the backend panicked")))
    }

    /// As `call`, for those that `driver_calls` counts.
    pub(crate) fn counted_call<T>(&self, call: impl FnOnce(&B, u32) -> Result<T>) -> Result<T> {
        self.0.driver_calls.fetch_add(1, Ordering::Relaxed);
        self.call(call)
    }

    /// As `counted_call`, for a call that takes memory. It has worked in the trial, so on a device that
    /// is nearly full, a driver's code of no clear meaning is the end of memory.
    pub(crate) fn paging_call<T>(&self, call: impl FnOnce(&B, u32) -> Result<T>) -> Result<T> {
        self.counted_call(call).map_err(|error| {
            let is_unclear = error.kind() == ErrorKind::Other && self.0.findings.is_some();
            if is_unclear
                && let (Some(call), Some(code)) = (error.call(), error.code())
                && let Ok(Some(free @ ..NEARLY_FULL_BYTES)) = self.free_bytes()
            {
                let meaning =
                    format!("taken for out of memory, since only {} is free", Bytes(free));
                return Error::driver(ErrorKind::OutOfMemory, call, code, meaning);
            }
            error
        })
    }
}

impl<B> Clone for Device<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

/// Devices are equal when they are the same device of the same backend, however often opened.
impl<B> PartialEq for Device<B> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || (self.0.backend_id, self.0.index) == (other.0.backend_id, other.0.index)
    }
}

impl<B> Eq for Device<B> {}

impl<B> Hash for Device<B> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.backend_id, self.0.index).hash(state);
    }
}

impl<B: Backend> fmt::Display for Device<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} device {}", self.0.backend.name(), self.0.index)
    }
}

impl<B: Backend> fmt::Debug for Device<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self}, {})", self.name())
    }
}
