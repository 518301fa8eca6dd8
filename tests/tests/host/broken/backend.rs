//! The host backend, with one fault.

#![warn(clippy::missing_trait_methods)]
#![expect(clippy::undocumented_unsafe_blocks, reason = "the comment on the first impl covers all")]

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, ThreadId};

use pageloom::backends::HostBackend;
use pageloom::hal::{
    Access, Address, Backend, BackendId, CopyBackend, DeviceInfo, Error, ErrorKind, FenceHandle,
    Granularity, MemoryHandle, MemoryKind, MemoryOptions, PlainBackend, Result, Rows,
    StreamBackend, StreamHandle, StreamInfo, VirtualMemoryBackend,
};
use pageloom_tests::MIB;

use super::Fault::{self, *};

const PAGE: usize = 2 * MIB;
const DEVICE_BYTES: usize = 256 * MIB;
/// Its own limit, so that a leak does not take the addresses of the other tests.
const ADDRESS_BYTES: usize = 512 * MIB;

#[derive(Clone)]
pub struct Broken {
    host: HostBackend,
    fault: Option<Fault>,
    opener: ThreadId,
    state: Arc<Mutex<State>>,
}

/// What the faults need to remember.
#[derive(Default)]
struct State {
    calls: u64,
    reserved_bytes: usize,
    is_full: bool,
    mappings: HashMap<Address, (usize, MemoryHandle)>,
    /// The access that each address was last given, mapped or not.
    access: HashMap<Address, Access>,
    /// The first answer of a method that repeats it ever after.
    first: Option<u64>,
    streams: Vec<StreamHandle>,
    /// The streams whose latest work is a copy on the device.
    busy: Vec<StreamHandle>,
    /// The device and the stream of each fence's latest record.
    recorded: HashMap<FenceHandle, (u32, StreamHandle)>,
    put_off_waits: Vec<(StreamHandle, FenceHandle)>,
    put_off_copies: Vec<(StreamHandle, Address, Address, usize)>,
    /// For pinned and shared allocations, the memory that the device uses in their place.
    shadows: HashMap<Address, Address>,
}

fn failure<T>() -> Result<T> {
    Err(Error::new(ErrorKind::Other, "the broken backend refuses"))
}

impl Broken {
    pub fn new(fault: Option<Fault>) -> Self {
        // Nothing moves the clock, so work runs only when it is waited for.
        let host = HostBackend::builder().device_count(2).device_bytes(DEVICE_BYTES).lag(1);
        let (host, opener) = (host.build().unwrap(), thread::current().id());
        Self { host, fault, opener, state: Arc::default() }
    }

    fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn count_call(&self) -> u64 {
        let calls = &mut self.state().calls;
        *calls += 1;
        *calls
    }

    /// `answer` or, with `fault`, the first answer that was ever given.
    fn repeating(&self, fault: Fault, answer: u64) -> u64 {
        if self.has(fault) { *self.state().first.get_or_insert(answer) } else { answer }
    }

    /// `result`, with `fault` as an error of no particular kind.
    fn losing_the_kind<T>(&self, fault: Fault, result: Result<T>) -> Result<T> {
        if self.has(fault) { result.or_else(|_| failure()) } else { result }
    }

    /// Runs `copy` on `stream` or, with `fault`, at once and ahead of that stream's work.
    fn queue(
        &self,
        fault: Fault,
        (device, stream): (u32, StreamHandle),
        copy: impl FnOnce(StreamHandle) -> Result<()>,
    ) -> Result<()> {
        let waits: Vec<_> =
            self.state().put_off_waits.extract_if(.., |it| it.0 == stream).collect();
        for (_, fence) in waits {
            // The fence may be gone by now.
            let _ = unsafe { self.host.wait_on_stream(device, stream, fence) };
        }
        self.state().busy.retain(|&busy| busy != stream);
        if !self.has(fault) {
            return copy(stream);
        }
        let side = self.host.create_stream(device)?;
        copy(side).and_then(|()| unsafe { self.host.synchronize_stream(device, side) })
    }

    /// Changes the first byte at `address`, if the device may.
    fn scribble(&self, device: u32, address: Address) -> Result<()> {
        let side = self.host.create_stream(device)?;
        unsafe { self.host.copy_to_device(device, side, Rows::one(address, 1), &0xdd) }?;
        unsafe { self.host.synchronize_stream(device, side) }
    }

    /// The rows that a copy with the faults `short` and `packed` touches.
    fn rows(&self, mut rows: Rows, short: Fault, packed: Fault) -> Rows {
        rows.address = *self.state().shadows.get(&rows.address).unwrap_or(&rows.address);
        rows.row_bytes = if self.has(short) { rows.row_bytes & !3 } else { rows.row_bytes };
        rows.stride = if self.has(packed) { rows.row_bytes } else { rows.stride };
        rows
    }

    fn other_mappings(&self, address: Address) -> Vec<(Address, usize, MemoryHandle)> {
        let all = self.state().mappings.clone().into_iter().filter(|it| it.0 != address);
        all.map(|(at, (size, memory))| (at, size, memory)).collect()
    }
}

// SAFETY: these impls break the contract on purpose, and only the suite gets them. The host backend
// checks every handle and device address that it is passed. No fault leaves a copy of the host's
// bytes queued past a wait, and the one that overruns a buffer is run on a case that has a margin.
unsafe impl Backend for Broken {
    fn describe_driver(&self, device: u32) -> Result<pageloom::hal::DriverInfo> {
        self.host.describe_driver(device)
    }
    fn name(&self) -> &'static str {
        if self.has(NameIsEmpty) { "" } else { "broken" }
    }
    fn id(&self) -> BackendId {
        static COMMON: std::sync::OnceLock<BackendId> = std::sync::OnceLock::new();
        match self.fault {
            Some(IdChanges) => BackendId::unique(),
            Some(IdIsAnotherBackends) => *COMMON.get_or_init(BackendId::unique),
            _ => self.host.id(),
        }
    }
    fn device_count(&self) -> u32 {
        match self.fault {
            Some(DeviceCountIsTooHigh) => 3,
            Some(DeviceCountIsTooLow) => 1,
            _ => 2,
        }
    }
    fn open(&self, device: u32) -> Result<DeviceInfo> {
        let mut info = self.host.open(device)?;
        match self.fault {
            Some(OpenWorksOnce) if self.count_call() > 1 => return failure(),
            Some(OpenChangesTheUuid) => info.uuid = Some(self.count_call().into()),
            Some(OpenOverstatesTheSize) => info.total_bytes *= 2,
            Some(OpenUnderstatesTheSize) => info.total_bytes /= 2,
            Some(OpenOpensEveryDevice) => drop(self.host.open(1 - device)?),
            _ => {}
        }
        Ok(info)
    }
    fn free_bytes(&self, device: u32) -> Result<Option<usize>> {
        let free = self.host.free_bytes(device)?;
        Ok(free.map(|free| match self.fault {
            Some(FreeBytesNeverChange) => DEVICE_BYTES,
            Some(FreeBytesAreTheUsedOnes) => DEVICE_BYTES - free,
            _ => free,
        }))
    }
    fn free_host_bytes(&self, device: u32) -> Result<Option<usize>> {
        self.host.free_host_bytes(device)
    }
    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool> {
        Ok(self.host.can_access_peer(device, peer)? && !self.has(PeerAccessIsDenied))
    }
}

// SAFETY: as above.
unsafe impl VirtualMemoryBackend for Broken {
    unsafe fn check_pointer_query(&self, device: u32, address: Address) -> Result<()> {
        unsafe { self.host.check_pointer_query(device, address) }
    }
    fn granularity(&self, device: u32, size: usize) -> Result<Granularity> {
        let unit = self.host.granularity(device, size)?;
        Ok(match self.fault {
            Some(GranularityIsNoPowerOfTwo) => Granularity { recommended: 3 * PAGE, ..unit },
            Some(GranularityIsTooFine) => Granularity { minimum: PAGE / 2, ..unit },
            Some(RecommendedIsBelowTheMinimum) if size < PAGE => {
                Granularity { recommended: PAGE / 2, ..unit }
            }
            _ => unit,
        })
    }
    unsafe fn reserve(&self, device: u32, size: usize) -> Result<Address> {
        if self.state().reserved_bytes + size > ADDRESS_BYTES {
            let refusal = Error::new(ErrorKind::OutOfAddressSpace, "no addresses are left");
            return self.losing_the_kind(ReserveHasTheWrongErrorKind, Err(refusal));
        }
        self.state().reserved_bytes += size;
        let is_past_the_probe = size > 2 * PAGE;
        let short = if self.has(ReserveIsShort) && is_past_the_probe { PAGE } else { 0 };
        let address = unsafe { self.host.reserve(device, size - short) }?;
        Ok(match self.fault {
            _ if !is_past_the_probe => address,
            Some(ReserveIsMisaligned) => address + 4096,
            _ => Address(self.repeating(ReservationsOverlap, address.0)),
        })
    }
    unsafe fn free(&self, device: u32, address: Address, size: usize) -> Result<()> {
        match self.fault {
            Some(FreeDoesNothing) => return Ok(()),
            Some(FreeFails) => return failure(),
            _ => self.state().reserved_bytes -= size,
        }
        unsafe { self.host.free(device, address, size) }
    }
    unsafe fn create(
        &self,
        device: u32,
        size: usize,
        mut options: MemoryOptions,
    ) -> Result<MemoryHandle> {
        match self.fault {
            Some(CreatePanics) if size > PAGE => panic!("the broken backend panics"),
            Some(CreateNeedsTheFirstThread) if thread::current().id() != self.opener => {
                return failure();
            }
            Some(CreateIgnoresTheLocation) => options.location = Default::default(),
            Some(FailedCreateKeepsMemory) if self.state().is_full => return failure(),
            _ => self.state().is_full |= size > DEVICE_BYTES,
        }
        let size = if self.has(CreateIsShort) { PAGE } else { size };
        let memory = unsafe { self.host.create(device, size, options) };
        let memory = self.losing_the_kind(CreateHasTheWrongErrorKind, memory)?;
        Ok(MemoryHandle(self.repeating(CreatedPagesOverlap, memory.0)))
    }
    unsafe fn release(&self, device: u32, memory: MemoryHandle) -> Result<()> {
        match self.fault {
            Some(ReleaseDoesNothing | CreatedPagesOverlap) => return Ok(()),
            Some(ReleaseFails) => return failure(),
            Some(ReleaseEmptiesExports) => {
                if let Ok(file) = unsafe { self.host.export(device, memory) }.map(File::from) {
                    file.write_all_at(&vec![0; file.metadata().unwrap().len() as usize], 0)
                        .unwrap();
                }
            }
            _ => {}
        }
        unsafe { self.host.release(device, memory) }
    }
    unsafe fn map(
        &self,
        device: u32,
        address: Address,
        size: usize,
        mut memory: MemoryHandle,
    ) -> Result<()> {
        let is_an_alias = self.other_mappings(address).iter().any(|it| it.2 == memory);
        match self.fault {
            Some(MapDoesNothing) => return Ok(()),
            Some(AliasHasOtherMemory) if is_an_alias => {
                memory = unsafe { self.host.create(device, size, MemoryOptions::default()) }?;
            }
            _ => {}
        }
        let mapped = unsafe { self.host.map(device, address, size, memory) };
        self.losing_the_kind(MapHasTheWrongErrorKind, mapped)?;
        self.state().mappings.insert(address, (size, memory));
        let grant = |accessor, access| unsafe {
            self.host.set_access(device, address, size, accessor, access)
        };
        match self.fault {
            Some(MapGrantsAccess) => grant(device, Access::ReadWrite),
            Some(MapGrantsPeersAccess) => grant(1 - device, Access::ReadWrite),
            Some(MapRevivesOldAccess) => {
                grant(device, *self.state().access.get(&address).unwrap_or(&Access::None))
            }
            Some(MapLosesContents) => {
                grant(device, Access::ReadWrite)?;
                self.scribble(device, address).and(grant(device, Access::None))
            }
            _ => Ok(()),
        }
    }
    unsafe fn unmap(&self, device: u32, address: Address, size: usize) -> Result<()> {
        match self.fault {
            Some(UnmapDoesNothing | MapDoesNothing) => return Ok(()),
            Some(UnmapFails) => return failure(),
            Some(UnmapLosesContents) => self.scribble(device, address)?,
            Some(UnmapWaitsForTheDevice) => self.host.synchronize_device(device)?,
            Some(UnmapTakesTheNeighbours) => {
                for (other, size, _) in self.other_mappings(address) {
                    let _ = unsafe { self.host.unmap(device, other, size) };
                }
            }
            _ => {}
        }
        self.state().mappings.remove(&address);
        unsafe { self.host.unmap(device, address, size) }
    }
    unsafe fn set_access(
        &self,
        device: u32,
        address: Address,
        size: usize,
        accessor: u32,
        access: Access,
    ) -> Result<()> {
        let grant = |at, size, accessor, access| unsafe {
            self.host.set_access(device, at, size, accessor, access)
        };
        let before = self.state().access.insert(address, access);
        let memory = self.state().mappings.get(&address).map(|it| it.1);
        match self.fault {
            Some(SetAccessDoesNothing | MapDoesNothing) => return Ok(()),
            Some(SetAccessNeverLowers) if before > Some(access) => return Ok(()),
            Some(SetAccessIgnoresTheAccessor) => return grant(address, size, device, access),
            Some(PeerAccessIsOnlyClaimed) if accessor != device => return failure(),
            Some(PeerAccessReplacesTheOwners) => grant(address, size, device, Access::None)?,
            Some(ReadOnlyIsNotEnforced) if access == Access::Read => {
                return grant(address, size, accessor, Access::ReadWrite);
            }
            Some(SetAccessLosesContents) if access == Access::Read => {
                self.scribble(device, address)?
            }
            _ => {}
        }
        for (other, size, its_memory) in self.other_mappings(address) {
            if self.has(SetAccessReachesTheNeighbours)
                || (self.has(SetAccessReachesAliases) && Some(its_memory) == memory)
            {
                grant(other, size, accessor, access)?;
            }
        }
        grant(address, size, accessor, access)
    }
    unsafe fn get_access(&self, device: u32, address: Address, accessor: u32) -> Result<Access> {
        match self.fault {
            Some(GetAccessIsConstant) => Ok(Access::ReadWrite),
            Some(GetAccessIgnoresTheAccessor) => unsafe {
                self.host.get_access(device, address, device)
            },
            Some(ReadOnlyIsNotEnforced)
                if self.state().access.get(&address) == Some(&Access::Read) =>
            {
                Ok(Access::Read)
            }
            _ => unsafe { self.host.get_access(device, address, accessor) },
        }
    }
    unsafe fn export(&self, device: u32, memory: MemoryHandle) -> Result<OwnedFd> {
        let descriptor = unsafe { self.host.export(device, memory) }?;
        match self.fault {
            Some(ExportIsInherited) => {
                _ = unsafe { libc::fcntl(descriptor.as_raw_fd(), libc::F_SETFD, 0) }
            }
            Some(ExportIsACopy) => return self.export_a_copy(device, descriptor.as_fd()),
            _ => {}
        }
        Ok(descriptor)
    }
    unsafe fn import(
        &self,
        device: u32,
        descriptor: BorrowedFd<'_>,
        size: usize,
    ) -> Result<MemoryHandle> {
        match self.fault {
            Some(ImportIsMissing) => Err(Error::new(ErrorKind::Unsupported, "there is no import")),
            Some(ImportIsEmpty) => unsafe {
                self.host.create(device, size, MemoryOptions::default())
            },
            Some(ImportIsACopy) => unsafe {
                self.host.import(device, self.export_a_copy(device, descriptor)?.as_fd(), size)
            },
            _ => unsafe { self.host.import(device, descriptor, size) },
        }
    }
}

impl Broken {
    /// A descriptor of new memory with the bytes of `original`.
    fn export_a_copy(&self, device: u32, original: BorrowedFd<'_>) -> Result<OwnedFd> {
        let original = File::from(original.try_clone_to_owned().unwrap());
        let mut bytes = vec![0; original.metadata().unwrap().len() as usize];
        let options = MemoryOptions::default().exportable(true);
        let copy = File::from(unsafe {
            self.host.export(device, self.host.create(device, bytes.len(), options)?)
        }?);
        original.read_exact_at(&mut bytes, 0).and_then(|()| copy.write_all_at(&bytes, 0)).unwrap();
        Ok(copy.into())
    }
}

// SAFETY: as above.
unsafe impl PlainBackend for Broken {
    unsafe fn allocate_for_copies(&self, device: u32, size: usize) -> Result<Address> {
        unsafe { self.allocate(device, MemoryKind::Host, size) }
    }
    unsafe fn allocate(&self, device: u32, kind: MemoryKind, size: usize) -> Result<Address> {
        let size = match self.fault {
            Some(AllocateIsShort) => size / 2,
            Some(AllocateIsMisaligned) => size + 64,
            _ => size,
        };
        let allocate = || unsafe { self.host.allocate(device, kind, size) };
        let address = self.losing_the_kind(AllocateHasTheWrongErrorKind, allocate())?;
        match (self.fault, kind) {
            (Some(AllocateIsMisaligned), _) => return Ok(address + 64),
            (Some(PinnedMemoryIsNotTheHosts), MemoryKind::Host)
            | (Some(SharedMemoryIsNotTheHosts), MemoryKind::Shared) => {
                self.state().shadows.insert(address, allocate()?);
            }
            _ => {}
        }
        Ok(Address(self.repeating(AllocationsOverlap, address.0)))
    }
    unsafe fn deallocate(&self, device: u32, kind: MemoryKind, address: Address) -> Result<()> {
        match self.fault {
            Some(DeallocateDoesNothing | AllocateIsMisaligned) => Ok(()),
            Some(DeallocateLeaksPinnedMemory) if kind == MemoryKind::Host => Ok(()),
            Some(DeallocateFails) => failure(),
            _ => unsafe { self.host.deallocate(device, kind, address) },
        }
    }
}

// SAFETY: as above.
unsafe impl StreamBackend for Broken {
    fn create_stream(&self, device: u32) -> Result<StreamHandle> {
        let stream =
            StreamHandle(self.repeating(StreamsAreOne, self.host.create_stream(device)?.0));
        self.state().streams.push(stream);
        Ok(stream)
    }
    unsafe fn destroy_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        self.state().streams.retain(|&other| other != stream);
        self.state().put_off_copies.retain(|copy| copy.0 != stream);
        match self.fault {
            Some(DestroyStreamDoesNothing | StreamsAreOne) => Ok(()),
            Some(DestroyStreamFails) => failure(),
            _ => unsafe { self.host.destroy_stream(device, stream) },
        }
    }
    unsafe fn describe_stream(&self, device: u32, stream: StreamHandle) -> Result<StreamInfo> {
        match self.fault {
            Some(StreamIdsAreReused) => Ok(StreamInfo::new(self.state().streams.len() as u64)),
            Some(StreamIdChanges) => Ok(StreamInfo::new(self.count_call())),
            _ => unsafe { self.host.describe_stream(device, stream) },
        }
    }
    unsafe fn is_capturing(&self, device: u32, stream: StreamHandle) -> Result<bool> {
        match self.fault {
            Some(IsAlwaysCapturing) => Ok(true),
            Some(IsNeverCapturing) => Ok(false),
            _ => unsafe { self.host.is_capturing(device, stream) },
        }
    }
    unsafe fn synchronize_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        if self.has(SynchronizeStreamReturnsEarly) && self.state().busy.contains(&stream) {
            return Ok(());
        }
        unsafe { self.host.synchronize_stream(device, stream) }
    }
    fn synchronize_device(&self, device: u32) -> Result<()> {
        for (stream, to, from, len) in std::mem::take(&mut self.state().put_off_copies) {
            unsafe { self.host.copy_on_device(device, stream, to, from, len) }?;
        }
        let streams = self.state().streams.clone();
        let waited = match self.fault {
            Some(SynchronizeDeviceDoesNothing) => &[][..],
            Some(SynchronizeDeviceSkipsAStream) => &streams[..streams.len().saturating_sub(1)],
            Some(SynchronizeDeviceSkipsDestroyedStreams) => &streams,
            _ => return self.host.synchronize_device(device),
        };
        waited
            .iter()
            .try_for_each(|&stream| unsafe { self.host.synchronize_stream(device, stream) })
    }
    fn create_fence(&self, device: u32) -> Result<FenceHandle> {
        Ok(FenceHandle(self.repeating(FencesAreOne, self.host.create_fence(device)?.0)))
    }
    unsafe fn destroy_fence(&self, device: u32, fence: FenceHandle) -> Result<()> {
        match self.fault {
            Some(DestroyFenceDoesNothing | FencesAreOne) => return Ok(()),
            Some(DestroyFenceFails) => return failure(),
            Some(DestroyFenceFreesItsWaiters) => {
                self.state().put_off_waits.retain(|it| it.1 != fence)
            }
            _ => {}
        }
        unsafe { self.host.destroy_fence(device, fence) }
    }
    unsafe fn record_fence(
        &self,
        device: u32,
        fence: FenceHandle,
        stream: StreamHandle,
    ) -> Result<()> {
        let is_again = self.state().recorded.insert(fence, (device, stream)).is_some();
        match self.fault {
            Some(RecordDoesNothing) => Ok(()),
            Some(RecordWorksOnce) if is_again => Ok(()),
            _ => unsafe { self.host.record_fence(device, fence, stream) },
        }
    }
    unsafe fn record_device_fence(&self, device: u32, fence: FenceHandle) -> Result<()> {
        match self.fault {
            Some(DeviceFenceCoversNothing) => Ok(()),
            _ => unsafe { self.host.record_device_fence(device, fence) },
        }
    }
    unsafe fn query_fence(&self, device: u32, fence: FenceHandle) -> Result<bool> {
        let stream = self.state().recorded.get(&fence).map(|it| it.1);
        match (self.fault, stream) {
            (Some(QueryAlwaysPasses), _) => Ok(true),
            (Some(QueryNeverPasses), Some(_)) | (Some(NewFenceHasNotPassed), None) => Ok(false),
            (Some(FenceDiesWithItsStream), Some(it)) if !self.state().streams.contains(&it) => {
                Ok(false)
            }
            (Some(QueryBlocks), _) => {
                unsafe { self.host.wait_on_host(device, fence) }.map(|()| true)
            }
            _ => unsafe { self.host.query_fence(device, fence) },
        }
    }
    unsafe fn poll_awaited_fence(&self, device: u32, fence: FenceHandle) -> Result<bool> {
        self.host.tick();
        unsafe { self.query_fence(device, fence) }
    }
    unsafe fn wait_on_host(&self, device: u32, fence: FenceHandle) -> Result<()> {
        match self.fault {
            Some(WaitOnHostDoesNothing) => Ok(()),
            _ => unsafe { self.host.wait_on_host(device, fence) },
        }
    }
    unsafe fn wait_on_stream(
        &self,
        device: u32,
        stream: StreamHandle,
        fence: FenceHandle,
    ) -> Result<()> {
        let is_a_peers = self.state().recorded.get(&fence).is_some_and(|it| it.0 != device);
        match self.fault {
            Some(WaitOnStreamDoesNothing) => {}
            Some(WaitOnStreamIgnoresPeers) if is_a_peers => {}
            Some(WaitOnStreamBlocks) => unsafe { self.host.wait_on_host(device, fence) }?,
            Some(RecordMovesTheWaiters | DestroyFenceFreesItsWaiters) => {
                self.state().put_off_waits.push((stream, fence))
            }
            _ => unsafe { self.host.wait_on_stream(device, stream, fence) }?,
        }
        Ok(())
    }
}

// SAFETY: as above.
unsafe impl CopyBackend for Broken {
    unsafe fn copy_to_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Rows,
        from: *const u8,
    ) -> Result<()> {
        let to = self.rows(to, UploadIsShort, UploadIgnoresTheStride);
        self.queue(UploadJumpsTheQueue, (device, stream), |stream| unsafe {
            match self.fault {
                Some(UploadDoesNothing) => return Ok(()),
                Some(UploadOverruns) => {
                    let beyond = Rows::one(to.address + to.row_bytes, 1);
                    self.host.copy_to_device(device, stream, beyond, &0xdd)?;
                }
                _ => {}
            }
            self.host.copy_to_device(device, stream, to, from)
        })
    }
    unsafe fn copy_to_host(
        &self,
        device: u32,
        stream: StreamHandle,
        to: *mut u8,
        from: Rows,
    ) -> Result<()> {
        let mut from = self.rows(from, DownloadIsShort, DownloadIgnoresTheStride);
        from.row_bytes += usize::from(self.has(DownloadOverruns));
        self.queue(DownloadJumpsTheQueue, (device, stream), |stream| match self.fault {
            Some(DownloadDoesNothing) => Ok(()),
            _ => unsafe { self.host.copy_to_host(device, stream, to, from) },
        })
    }
    unsafe fn copy_on_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Address,
        from: Address,
        len: usize,
    ) -> Result<()> {
        let (to, from, len) = match self.fault {
            Some(CopyDoesNothing) => return Ok(()),
            Some(DestroyStreamDropsItsWork) => {
                self.state().put_off_copies.push((stream, to, from, len));
                return Ok(());
            }
            Some(CopyIsShort) => (to, from, len & !3),
            Some(CopyOverruns) => (to, from, len.next_multiple_of(4)),
            Some(CopyGoesBackwards) => (from, to, len),
            Some(CopyStopsAtAMappingsEnd) => (to, from, len.min(PAGE - to.0 as usize % PAGE)),
            _ => (to, from, len),
        };
        let copy = |stream| unsafe { self.host.copy_on_device(device, stream, to, from, len) };
        self.queue(CopyJumpsTheQueue, (device, stream), copy)?;
        self.state().busy.push(stream);
        Ok(())
    }
}
