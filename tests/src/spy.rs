//! A backend, written outside Pageloom's crates, that watches the host backend and can fail it.

#![warn(clippy::missing_trait_methods)]

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem::discriminant;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pageloom::backends::HostBackend;
use pageloom::hal::{
    Access, Address, Backend, BackendId, CopyBackend, DeviceInfo, Error, ErrorKind, FenceHandle,
    Granularity, Location, MemoryHandle, MemoryKind, MemoryOptions, PlainBackend, Result, Rows,
    StreamBackend, StreamHandle, StreamInfo, VirtualMemoryBackend,
};

/// A call that is about to be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Call {
    Reserve { size: usize },
    Free,
    Create { size: usize },
    Release,
    Map,
    Unmap { address: Address, size: usize },
    SetAccess,
    Export,
    Import,
    Allocate { size: usize },
    Deallocate,
    Record { fence: FenceHandle, stream: StreamHandle },
    RecordDevice { fence: FenceHandle },
    Query,
    WaitOnStream { fence: FenceHandle, stream: StreamHandle },
    WaitOnHost,
    SynchronizeDevice,
    CopyOnDevice,
}

/// What was made and not yet given back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Outstanding {
    pub reserved_bytes: usize,
    pub memories: usize,
    /// Those of them that are host pages, with their sizes.
    pub on_host: HashMap<MemoryHandle, usize>,
    pub plain: usize,
    pub mappings: BTreeMap<Address, (usize, MemoryHandle)>,
    pub streams: usize,
    pub fences: usize,
}

type Hook = Arc<dyn Fn(Call) -> Result<()> + Send + Sync>;

#[derive(Default)]
struct State {
    hook: Option<Hook>,
    calls: Vec<Call>,
    outstanding: Outstanding,
    capturing: HashSet<StreamHandle>,
}

/// Clones share what it has seen.
#[derive(Clone)]
pub struct Spy {
    host: HostBackend,
    /// Whether its devices claim the capability `unmap_waits`.
    pub(crate) unmap_waits: bool,
    state: Arc<Mutex<State>>,
}

impl Spy {
    /// The handle of the per-thread default stream, as in CUDA.
    pub const PER_THREAD: StreamHandle = StreamHandle(2);
    /// The vendor's code of an injected failure.
    pub const INJECTED: i64 = 999;

    pub(crate) fn new(host: &HostBackend) -> Self {
        Self { host: host.clone(), unmap_waits: false, state: Arc::default() }
    }

    /// Runs `hook` before each call, with no lock held. Its error is the call's.
    pub fn set_hook(&self, hook: impl Fn(Call) -> Result<()> + Send + Sync + 'static) {
        self.state().hook = Some(Arc::new(hook));
    }

    /// Removes the hook.
    pub fn clear_hook(&self) {
        self.state().hook = None;
    }

    /// Fails the calls for which `chosen` is true. It gets their number, counted from now.
    pub fn fail(
        &self,
        kind: ErrorKind,
        chosen: impl Fn(usize, Call) -> bool + Send + Sync + 'static,
    ) {
        let count = std::sync::atomic::AtomicUsize::new(0);
        self.set_hook(move |call| {
            match chosen(count.fetch_add(1, std::sync::atomic::Ordering::Relaxed), call) {
                true => Err(Self::injected(kind)),
                false => Ok(()),
            }
        });
    }

    /// Fails the call with the number `first`. The allocator asks again after running out of memory, so
    /// with that `kind` each later call of the same sort fails too.
    pub fn fail_from(&self, kind: ErrorKind, first: usize) {
        let sort = std::sync::OnceLock::new();
        self.fail(kind, move |number, call| {
            let is_alike =
                number >= first && *sort.get_or_init(|| discriminant(&call)) == discriminant(&call);
            number == first || (is_alike && kind == ErrorKind::OutOfMemory)
        });
    }

    /// The error of an injected failure.
    pub fn injected(kind: ErrorKind) -> Error {
        Error::driver(kind, "spy", Self::INJECTED, "injected")
    }

    /// Makes a stream report that it is capturing, or not.
    pub fn set_capturing(&self, stream: StreamHandle, capturing: bool) {
        let all = &mut self.state().capturing;
        if capturing {
            all.insert(stream)
        } else {
            all.remove(&stream)
        };
    }

    /// The calls since this was last asked.
    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.state().calls)
    }

    /// What was made and not yet given back.
    pub fn outstanding(&self) -> Outstanding {
        self.state().outstanding.clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn see(&self, call: Call) -> Result<()> {
        self.state().calls.push(call);
        let hook = self.state().hook.clone();
        hook.map_or(Ok(()), |hook| hook(call))
    }

    fn count<T>(&self, result: Result<T>, change: impl FnOnce(&mut Outstanding)) -> Result<T> {
        result.inspect(|_| change(&mut self.state().outstanding))
    }
}

// SAFETY: every call is the host backend's, or fails before it.
unsafe impl Backend for Spy {
    fn describe_driver(&self, device: u32) -> Result<pageloom::hal::DriverInfo> {
        self.host.describe_driver(device)
    }
    fn name(&self) -> &'static str {
        "spy"
    }
    fn id(&self) -> BackendId {
        self.host.id()
    }
    fn device_count(&self) -> u32 {
        self.host.device_count()
    }
    fn open(&self, device: u32) -> Result<DeviceInfo> {
        let mut info = self.host.open(device)?;
        info.capabilities.unmap_waits = self.unmap_waits;
        Ok(info)
    }
    fn free_bytes(&self, device: u32) -> Result<Option<usize>> {
        self.host.free_bytes(device)
    }
    fn free_host_bytes(&self, device: u32) -> Result<Option<usize>> {
        self.host.free_host_bytes(device)
    }
    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool> {
        self.host.can_access_peer(device, peer)
    }
}

// SAFETY: as above.
unsafe impl VirtualMemoryBackend for Spy {
    unsafe fn check_pointer_query(&self, device: u32, address: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.host.check_pointer_query(device, address) }
    }
    fn granularity(&self, device: u32, size: usize) -> Result<Granularity> {
        self.host.granularity(device, size)
    }
    unsafe fn reserve(&self, device: u32, size: usize) -> Result<Address> {
        self.see(Call::Reserve { size })?;
        // SAFETY: the caller's promise.
        self.count(unsafe { self.host.reserve(device, size) }, |all| all.reserved_bytes += size)
    }
    unsafe fn free(&self, device: u32, address: Address, size: usize) -> Result<()> {
        self.see(Call::Free)?;
        // SAFETY: the caller's promise.
        let result = unsafe { self.host.free(device, address, size) };
        self.count(result, |all| all.reserved_bytes -= size)
    }
    unsafe fn create(
        &self,
        device: u32,
        size: usize,
        options: MemoryOptions,
    ) -> Result<MemoryHandle> {
        self.see(Call::Create { size })?;
        // SAFETY: the caller's promise.
        let memory = unsafe { self.host.create(device, size, options) }?;
        self.count(Ok(memory), |all| {
            all.memories += 1;
            all.on_host.extend((options.location == Location::Host).then_some((memory, size)));
        })
    }
    unsafe fn release(&self, device: u32, memory: MemoryHandle) -> Result<()> {
        self.see(Call::Release)?;
        // SAFETY: the caller's promise.
        self.count(unsafe { self.host.release(device, memory) }, |all| {
            all.memories -= 1;
            all.on_host.remove(&memory);
        })
    }
    unsafe fn map(
        &self,
        device: u32,
        address: Address,
        size: usize,
        memory: MemoryHandle,
    ) -> Result<()> {
        self.see(Call::Map)?;
        // SAFETY: the caller's promise.
        let result = unsafe { self.host.map(device, address, size, memory) };
        self.count(result, |all| _ = all.mappings.insert(address, (size, memory)))
    }
    unsafe fn unmap(&self, device: u32, address: Address, size: usize) -> Result<()> {
        self.see(Call::Unmap { address, size })?;
        // SAFETY: the caller's promise.
        let result = unsafe { self.host.unmap(device, address, size) };
        self.count(result, |all| _ = all.mappings.remove(&address))
    }
    unsafe fn set_access(
        &self,
        device: u32,
        address: Address,
        size: usize,
        accessor: u32,
        access: Access,
    ) -> Result<()> {
        self.see(Call::SetAccess)?;
        // SAFETY: the caller's promise.
        unsafe { self.host.set_access(device, address, size, accessor, access) }
    }
    unsafe fn get_access(&self, device: u32, address: Address, accessor: u32) -> Result<Access> {
        // SAFETY: the caller's promise.
        unsafe { self.host.get_access(device, address, accessor) }
    }
    unsafe fn export(&self, device: u32, memory: MemoryHandle) -> Result<OwnedFd> {
        self.see(Call::Export)?;
        // SAFETY: the caller's promise.
        unsafe { self.host.export(device, memory) }
    }
    unsafe fn import(
        &self,
        device: u32,
        descriptor: BorrowedFd<'_>,
        size: usize,
    ) -> Result<MemoryHandle> {
        self.see(Call::Import)?;
        // SAFETY: the caller's promise.
        self.count(unsafe { self.host.import(device, descriptor, size) }, |all| all.memories += 1)
    }
}

// SAFETY: as above.
unsafe impl PlainBackend for Spy {
    unsafe fn allocate_for_copies(&self, device: u32, size: usize) -> Result<Address> {
        // SAFETY: the caller's promise.
        unsafe { self.allocate(device, MemoryKind::Host, size) }
    }
    unsafe fn allocate(&self, device: u32, kind: MemoryKind, size: usize) -> Result<Address> {
        self.see(Call::Allocate { size })?;
        // SAFETY: the caller's promise.
        self.count(unsafe { self.host.allocate(device, kind, size) }, |all| all.plain += 1)
    }
    unsafe fn deallocate(&self, device: u32, kind: MemoryKind, address: Address) -> Result<()> {
        self.see(Call::Deallocate)?;
        // SAFETY: the caller's promise.
        self.count(unsafe { self.host.deallocate(device, kind, address) }, |all| all.plain -= 1)
    }
}

// SAFETY: as above.
unsafe impl StreamBackend for Spy {
    fn create_stream(&self, device: u32) -> Result<StreamHandle> {
        self.count(self.host.create_stream(device), |all| all.streams += 1)
    }
    unsafe fn destroy_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        self.count(unsafe { self.host.destroy_stream(device, stream) }, |all| all.streams -= 1)
    }
    unsafe fn describe_stream(&self, device: u32, stream: StreamHandle) -> Result<StreamInfo> {
        // SAFETY: the caller's promise.
        let mut info = unsafe { self.host.describe_stream(device, stream) }?;
        info.per_thread = stream == Self::PER_THREAD;
        Ok(info)
    }
    unsafe fn is_capturing(&self, device: u32, stream: StreamHandle) -> Result<bool> {
        // SAFETY: the caller's promise.
        let alive = unsafe { self.host.is_capturing(device, stream) };
        // On a GPU this would be undefined behaviour, so it must not pass as a mere error.
        if alive.is_err() {
            eprintln!("a stream was used after it was destroyed");
            std::process::abort();
        }
        Ok(self.state().capturing.contains(&stream))
    }
    unsafe fn synchronize_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.host.synchronize_stream(device, stream) }
    }
    fn synchronize_device(&self, device: u32) -> Result<()> {
        self.see(Call::SynchronizeDevice)?;
        self.host.synchronize_device(device)
    }
    fn create_fence(&self, device: u32) -> Result<FenceHandle> {
        self.count(self.host.create_fence(device), |all| all.fences += 1)
    }
    unsafe fn destroy_fence(&self, device: u32, fence: FenceHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        self.count(unsafe { self.host.destroy_fence(device, fence) }, |all| all.fences -= 1)
    }
    unsafe fn record_fence(
        &self,
        device: u32,
        fence: FenceHandle,
        stream: StreamHandle,
    ) -> Result<()> {
        self.see(Call::Record { fence, stream })?;
        // SAFETY: the caller's promise.
        unsafe { self.host.record_fence(device, fence, stream) }
    }
    unsafe fn record_device_fence(&self, device: u32, fence: FenceHandle) -> Result<()> {
        self.see(Call::RecordDevice { fence })?;
        assert!(self.state().capturing.is_empty(), "a device fence has broken a capture");
        // SAFETY: the caller's promise.
        unsafe { self.host.record_device_fence(device, fence) }
    }
    unsafe fn query_fence(&self, device: u32, fence: FenceHandle) -> Result<bool> {
        self.see(Call::Query)?;
        // SAFETY: the caller's promise.
        unsafe { self.host.query_fence(device, fence) }
    }
    unsafe fn poll_awaited_fence(&self, device: u32, fence: FenceHandle) -> Result<bool> {
        self.see(Call::Query)?;
        // SAFETY: the caller's promise.
        unsafe { self.host.poll_awaited_fence(device, fence) }
    }
    unsafe fn wait_on_host(&self, device: u32, fence: FenceHandle) -> Result<()> {
        self.see(Call::WaitOnHost)?;
        // SAFETY: the caller's promise.
        unsafe { self.host.wait_on_host(device, fence) }
    }
    unsafe fn wait_on_stream(
        &self,
        device: u32,
        stream: StreamHandle,
        fence: FenceHandle,
    ) -> Result<()> {
        self.see(Call::WaitOnStream { fence, stream })?;
        // SAFETY: the caller's promise.
        unsafe { self.host.wait_on_stream(device, stream, fence) }
    }
}

// SAFETY: as above.
unsafe impl CopyBackend for Spy {
    unsafe fn copy_to_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Rows,
        from: *const u8,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.host.copy_to_device(device, stream, to, from) }
    }
    unsafe fn copy_to_host(
        &self,
        device: u32,
        stream: StreamHandle,
        to: *mut u8,
        from: Rows,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.host.copy_to_host(device, stream, to, from) }
    }
    unsafe fn copy_on_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Address,
        from: Address,
        len: usize,
    ) -> Result<()> {
        self.see(Call::CopyOnDevice)?;
        // SAFETY: the caller's promise.
        unsafe { self.host.copy_on_device(device, stream, to, from, len) }
    }
}
