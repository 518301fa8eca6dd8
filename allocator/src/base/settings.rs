//! An allocator's settings.

use pageloom_hal::{Backend, Device, Error, ErrorKind, MemoryKind, Result};

use super::AllocatorBackend;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub cap_bytes: usize,
    pub headroom_bytes: usize,
    pub soft_headroom_bytes: usize,
    /// Idle pages are released to hold no more than this part of the cap.
    pub soft_cap: Option<f64>,
    pub has_neighbours: bool,
    pub spill_bytes: usize,
    pub spill_ahead_bytes: usize,
    /// Whether spills, and slow driver calls, are reported on standard error.
    pub reports_spills: bool,
    pub reports_slow_calls: bool,
    pub slack: f64,
    pub max_slack: f64,
    pub page_bytes: Option<usize>,
    /// The device's own statement of the page size that does not slow it.
    pub efficient_page_bytes: Option<usize>,
    pub aliasing: bool,
    /// `None` means 8 for each held page.
    pub max_spare_mappings: Option<usize>,
    /// `None` means that the pool may wait unless an allocator of its device forbids waits.
    pub waits: Option<bool>,
    pub device_order: bool,
    pub guard: bool,
    pub exportable: bool,
    /// The smallest page, of which every page is a multiple.
    pub granule: usize,
    /// Set if the memory is chunks from an upstream, and not the driver's pages.
    pub chunks: Option<Chunking>,
    pub kind: MemoryKind,
}

/// How a pool over an upstream sizes and cuts its chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Chunking {
    /// Chunks get larger as the pool grows, and their idle bytes can move between streams.
    Growing,
    /// Each chunk is sized by the request that needs it, as PyTorch's segments are, and stays in its heap.
    ByRequest,
    /// As `ByRequest`, and a block has its chunk to itself.
    Unsplit,
}

/// The default cap. An integrated GPU shares the system's memory, and running out of that can reset the
/// machine, so the cap leaves the system a part.
pub(crate) fn default_cap<B: Backend>(device: &Device<B>) -> usize {
    let total = device.total_bytes();
    let for_the_system = (total / 8).max(2 << 30).min(total / 2);
    if device.is_integrated() { total - for_the_system } else { total }
}

/// Enough for cuBLAS, cuDNN and NCCL to start. An integrated GPU gets none, since its default cap leaves room
/// already. Its free memory also excludes the page cache, and so would always seem short.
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
            soft_cap: None,
            has_neighbours: false,
            spill_bytes: 0,
            spill_ahead_bytes: 0,
            reports_spills: true,
            reports_slow_calls: true,
            slack: 0.01,
            max_slack: 2.0,
            page_bytes: None,
            efficient_page_bytes: device.efficient_page_bytes(),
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

    /// Checks that blocks can be backed by host pages. The error names `purpose`.
    pub(crate) fn check_host_pages<B: Backend>(
        &self,
        device: &Device<B>,
        purpose: &str,
    ) -> Result<()> {
        let has = device.capabilities();
        let obstacle = if !(has.virtual_memory && has.host_pages) {
            "lacks the capability `host_pages`"
        } else if device.is_integrated() {
            "shares the host's memory, and would gain nothing"
        } else if self.guard {
            "has the setting guard=true, whose blocks are all on the device"
        } else {
            return Ok(());
        };
        Err(Error::new(
            ErrorKind::Unsupported,
            format!("cannot use {purpose}: {device} {obstacle}"),
        ))
    }
}
