//! The devices behind a stand-in, and the clock that their work is late by.

use pageloom_backends::HostBackend;
use pageloom_hal::{Device, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{Pages, Settings, control, counts};

/// A queue of work on a [`Machine`].
pub type Stream = pageloom_hal::Stream<HostBackend>;
/// A point in a [`Stream`].
pub type Fence = pageloom_hal::Fence<HostBackend>;

/// A host backend, and what was made on it.
pub struct Machine {
    /// What the environment asked for.
    pub settings: Settings,
    /// Its addresses and memory.
    pub pages: Pages,
    /// One for each device.
    pub devices: Vec<Device<HostBackend>>,
    host: HostBackend,
}

impl Machine {
    /// Starts the devices, or says on standard error why it cannot. With `overcommit`, memory can
    /// be created beyond their size.
    pub fn start(granularity: usize, overcommit: bool) -> Option<Self> {
        let start = || -> Result<Self> {
            let settings = Settings::from_env()?;
            raise_the_limit_of_open_files();
            let builder = match std::env::var_os("STAND_IN_SHARED") {
                Some(file) => HostBackend::builder().shared_through(file),
                None => HostBackend::builder(),
            };
            let host = settings
                .host_bytes
                .into_iter()
                .fold(builder, |builder, bytes| builder.host_bytes(bytes))
                .device_count(settings.device_count)
                .device_bytes(if overcommit { 1 << 44 } else { settings.device_bytes })
                .granularity(granularity)
                .lag(settings.lag)
                .build()?;
            let open = |index| Device::open_plain(host.clone(), index);
            let devices = (0..settings.device_count).map(open).collect::<Result<_>>()?;
            Ok(Self { settings, pages: Pages::new(&host, settings.address_bytes), devices, host })
        };
        start().inspect_err(|error| counts::complain(error)).ok()
    }

    /// Lets the time of one call pass.
    pub fn tick(&self) {
        if !control::is_paused() {
            self.host.tick();
        }
    }
}

/// Each exportable page of the host backend takes a descriptor, where a real driver's takes none.
fn raise_the_limit_of_open_files() {
    let limit = getrlimit(Resource::Nofile);
    // If this fails, so does the creation of some page, which names the cause.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
