//! An allocator's settings.

use pageloom_hal::{Backend, Device, Error, ErrorKind, MemoryKind, Result};

use super::AllocatorBackend;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub cap_bytes: usize,
    pub headroom_bytes: usize,
    pub soft_headroom_bytes: usize,
    pub spill_bytes: usize,
    pub spill_ahead_bytes: usize,
    /// Whether spills, and slow driver calls, are reported on standard error.
    pub reports_spills: bool,
    pub reports_slow_calls: bool,
    pub slack: f64,
    pub max_slack: f64,
    pub page_bytes: Option<usize>,
    pub aliasing: bool,
    /// By default it depends on how many pages are held.
    pub max_spare_mappings: Option<usize>,
    /// None for a pool that has no such setting, and follows its device's allocators.
    pub waits: Option<bool>,
    pub device_order: bool,
    pub guard: bool,
    pub exportable: bool,
    /// The smallest page, of which every page is a multiple.
    pub granule: usize,
    /// It is there if the memory comes from an upstream, and not from the driver's pages.
    pub chunks: Option<Chunking>,
    pub kind: MemoryKind,
}

/// How a pool over an upstream sizes and cuts its chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Chunking {
    /// They grow with the pool, and their idle bytes pass between streams.
    Growing,
    /// Each is sized by the request that needs it, as PyTorch's segments are, and stays in its heap.
    ByRequest,
    /// As `ByRequest`, and a block has its chunk to itself.
    Unsplit,
}

/// An allocator's cap where the user sets none. An integrated GPU's memory is also the system's, and
/// running out of it can reset the machine.
pub(crate) fn default_cap<B: Backend>(device: &Device<B>) -> usize {
    let total = device.total_bytes();
    let for_the_system = (total / 8).max(2 << 30).min(total / 2);
    if device.is_integrated() { total - for_the_system } else { total }
}

/// Enough for cuBLAS, cuDNN and NCCL to start. An integrated GPU's free memory leaves out the page cache,
/// so it would always seem short, and its default cap leaves room anyway.
pub(crate) fn default_soft_headroom<B: Backend>(device: &Device<B>) -> usize {
    if device.is_integrated() { 0 } else { (device.total_bytes() / 16).min(2 << 30) }
}

impl Settings {
    pub(crate) fn default_for<B: AllocatorBackend>(device: &Device<B>, kind: MemoryKind) -> Self {
        Self {
            // Only the driver knows how much of the host's memory it can pin.
            cap_bytes: if kind == MemoryKind::Host { 1 << 46 } else { device.total_bytes() },
            headroom_bytes: 0,
            soft_headroom_bytes: 0,
            spill_bytes: 0,
            spill_ahead_bytes: 0,
            reports_spills: true,
            reports_slow_calls: true,
            slack: 0.01,
            max_slack: 2.0,
            page_bytes: None,
            aliasing: device.capabilities().aliasing,
            max_spare_mappings: None,
            waits: None,
            device_order: false,
            guard: false,
            exportable: device.has_cheap_export(),
            granule: device.granularity().recommended.max(2 << 20),
            chunks: None,
            kind,
        }
    }

    /// Checks that blocks can stand on host pages, for the sake of `purpose`.
    pub(crate) fn check_host_pages<B: Backend>(
        &self,
        device: &Device<B>,
        purpose: &str,
    ) -> Result<()> {
        let has = device.capabilities();
        let obstacle = match () {
            () if !(has.virtual_memory && has.host_pages) => "lacks the capability `host_pages`",
            () if device.is_integrated() => "shares the host's memory, and would gain nothing",
            () if self.guard => "has the setting guard=true, whose blocks are all on the device",
            () => return Ok(()),
        };
        Err(Error::new(
            ErrorKind::Unsupported,
            format!("cannot use {purpose}: {device} {obstacle}"),
        ))
    }
}
