//! Devices made of the host's own memory.

mod memory;
mod os;
mod pages;
mod queues;
mod stream;
mod tally;

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use pageloom_hal::{
    Backend, BackendId, Capabilities, DeviceInfo, Error, ProcessGuard, Result, StreamHandle,
};

use pages::Pages;
use queues::Queues;

/// The backend that needs no GPU: real pages, really mapped and protected, in the host's memory.
///
/// - An [`Address`](pageloom_hal::Address) is a pointer of this process.
/// - A page that was never touched costs no RAM, so a device can be larger than the machine.
/// - It refuses every call that breaks the traits' contract. Queued work that touches memory
///   without access loses the device, as on a GPU.
/// - Any handle names a stream. Work runs when it is queued, unless the stream is
///   [held](Self::hold) or the backend [lags](HostBuilder::lag). A wait on the host runs the work
///   that it waits for, held or not.
///
/// ```
/// use pageloom_backends::HostBackend;
/// use pageloom_hal::Device;
///
/// let host = HostBackend::builder().device_bytes(1 << 30).aliasing(false).build()?;
/// let stream = Device::open(host.clone(), 0)?.create_stream()?;
///
/// host.hold(stream.handle());
/// let fence = stream.record()?;
/// assert!(!fence.has_passed()?);
/// host.resume(stream.handle());
/// assert!(fence.has_passed()?);
/// # Ok::<(), pageloom_hal::Error>(())
/// ```
#[derive(Clone)]
pub struct HostBackend(Arc<Shared>);

struct Shared {
    id: BackendId,
    settings: HostBuilder,
    process: ProcessGuard,
    state: Mutex<State>,
}

struct State {
    pages: Pages,
    queues: Queues,
}

/// The settings of a [`HostBackend`].
#[derive(Clone, Debug)]
#[must_use]
pub struct HostBuilder {
    device_bytes: usize,
    host_bytes: Option<usize>,
    device_count: u32,
    granularity: usize,
    aliasing: bool,
    virtual_memory: bool,
    lag: u64,
    shared_through: Option<PathBuf>,
}

impl HostBuilder {
    /// The size of each device. The default is 64 GiB.
    pub fn device_bytes(mut self, bytes: usize) -> Self {
        self.device_bytes = bytes;
        self
    }

    /// How many bytes of [host pages](pageloom_hal::Location::Host) there is room for. With 0 the
    /// devices lack that capability. By default there is no limit.
    pub fn host_bytes(mut self, bytes: usize) -> Self {
        self.host_bytes = Some(bytes);
        self
    }

    /// How many devices there are, up to 64. All are peers. The default is one.
    pub fn device_count(mut self, count: u32) -> Self {
        self.device_count = count;
        self
    }

    /// The granularity: a power of two from 64 KiB to 1 GiB. The default is 2 MiB.
    pub fn granularity(mut self, bytes: usize) -> Self {
        self.granularity = bytes;
        self
    }

    /// Whether a page can have several addresses, as on NVIDIA's GPUs and not on Intel's. The
    /// default is that it can.
    pub fn aliasing(mut self, aliasing: bool) -> Self {
        self.aliasing = aliasing;
        self
    }

    /// Whether there is virtual memory. Without it, as on some virtual GPUs, the devices claim to
    /// have it and then refuse every call.
    pub fn virtual_memory(mut self, virtual_memory: bool) -> Self {
        self.virtual_memory = virtual_memory;
        self
    }

    /// Runs work only when [`HostBackend::tick`] was called `ticks` times since it was queued.
    pub fn lag(mut self, ticks: u64) -> Self {
        self.lag = ticks;
        self
    }

    /// Makes the devices the same ones for all processes that name this file, so that what one holds is not free for
    /// another. The file is created if it is missing. By default each backend has devices of its own.
    pub fn shared_through(mut self, file: impl Into<PathBuf>) -> Self {
        self.shared_through = Some(file.into());
        self
    }

    /// Makes the backend.
    pub fn build(self) -> Result<HostBackend> {
        let Self { device_bytes, device_count, granularity, .. } = self;
        if !granularity.is_power_of_two() || !(64 << 10..=1 << 30).contains(&granularity) {
            let message = format!(
                "a granularity of {granularity} is not a power of two from 64 KiB to 1 GiB"
            );
            return Err(Error::invalid(message));
        }
        if !(granularity..=1 << 44).contains(&device_bytes) {
            let message =
                format!("a host device has from one page to 16 TiB, not {device_bytes} bytes");
            return Err(Error::invalid(message));
        }
        if !(1..=64).contains(&device_count) {
            return Err(Error::invalid(format!(
                "the host backend has 1 to 64 devices, not {device_count}"
            )));
        }
        let state = Mutex::new(State { pages: Pages::new(&self)?, queues: Queues::new(self.lag) });
        let (id, process) = (BackendId::unique(), ProcessGuard::current());
        Ok(HostBackend(Arc::new(Shared { id, settings: self, process, state })))
    }
}

impl HostBackend {
    /// Starts from the default settings.
    pub fn builder() -> HostBuilder {
        HostBuilder {
            device_bytes: 64 << 30,
            host_bytes: None,
            device_count: 1,
            granularity: 2 << 20,
            aliasing: true,
            virtual_memory: true,
            lag: 0,
            shared_through: None,
        }
    }

    /// The process's one backend with the default settings.
    pub(crate) fn shared() -> Result<Self> {
        static SHARED: OnceLock<Result<HostBackend>> = OnceLock::new();
        SHARED.get_or_init(|| Self::builder().build()).clone()
    }

    /// Holds back the work on `stream`, its fences included, from now on.
    pub fn hold(&self, stream: StreamHandle) {
        self.steer(|queues, _| queues.set_held(stream, true));
    }

    /// Lets a held stream run again.
    pub fn resume(&self, stream: StreamHandle) {
        self.steer(|queues, _| queues.set_held(stream, false));
    }

    /// Runs the next `count` pieces of work on `stream`, held or not, and what they wait for.
    pub fn advance(&self, stream: StreamHandle, count: u64) {
        self.steer(|queues, pages| queues.advance(stream, count, pages));
    }

    /// Moves the clock that [`HostBuilder::lag`] counts by.
    pub fn tick(&self) {
        self.steer(|queues, _| queues.tick());
    }

    fn steer(&self, change: impl FnOnce(&mut Queues, &Pages)) {
        if let Ok(mut state) = self.state(0) {
            let State { pages, queues } = &mut *state;
            change(queues, pages);
            queues.run_due(pages);
        }
    }

    fn state(&self, device: u32) -> Result<MutexGuard<'_, State>> {
        self.check_device(device)?;
        Ok(self.0.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn check_device(&self, device: u32) -> Result<()> {
        self.0.process.check()?;
        if device >= self.device_count() {
            return Err(Error::invalid(format!("there is no host device {device}")));
        }
        Ok(())
    }
}

// SAFETY: the methods only read settings and counts.
unsafe impl Backend for HostBackend {
    fn name(&self) -> &'static str {
        "host"
    }

    fn id(&self) -> BackendId {
        self.0.id
    }

    fn device_count(&self) -> u32 {
        self.0.settings.device_count
    }

    fn open(&self, device: u32) -> Result<DeviceInfo> {
        self.check_device(device)?;
        let mut capabilities = Capabilities::default();
        capabilities.virtual_memory = true;
        capabilities.aliasing = self.0.settings.aliasing;
        capabilities.enforced_read_only = true;
        capabilities.host_pages = self.0.settings.host_bytes != Some(0);
        capabilities.export = true;
        let mut info = DeviceInfo::new("Host memory", self.0.settings.device_bytes, capabilities);
        info.default_stream_handles = &[StreamHandle(0)];
        let file = self.state(device)?.pages.tally.as_ref().map(tally::Tally::identity);
        info.is_private = file.is_none();
        // Every process numbers these devices alike.
        Ok(info.uuid((u128::from(file.unwrap_or(0)) << 64 | u128::from(device)).to_be_bytes()))
    }

    fn free_bytes(&self, device: u32) -> Result<Option<usize>> {
        Ok(Some(self.state(device)?.pages.free_bytes(device)))
    }

    fn free_host_bytes(&self, device: u32) -> Result<Option<usize>> {
        Ok(self.state(device)?.pages.free_host_bytes())
    }

    fn can_access_peer(&self, device: u32, peer: u32) -> Result<bool> {
        self.check_device(device.max(peer)).map(|()| true)
    }
}

impl fmt::Debug for HostBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostBackend").field(&self.0.settings).finish()
    }
}
