//! An allocator's settings.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use pageloom_backends::AnyBackend;
use pageloom_hal::{Bytes, Device, Error, MemoryKind, Result};

use crate::resource::{PlainResource, Resource};
use crate::{Allocator, AllocatorBackend};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub cap_bytes: usize,
    pub headroom_bytes: usize,
    pub slack: f64,
    pub max_slack: f64,
    pub page_bytes: Option<usize>,
    pub aliasing: bool,
    pub max_spare_mappings: usize,
    pub waits: bool,
    pub guard: bool,
    /// The smallest page, of which every page is a multiple.
    pub granule: usize,
    /// Its memory comes from an upstream, and not from the driver's pages.
    pub chunked: bool,
    pub kind: MemoryKind,
}

impl Settings {
    pub(crate) fn default_for<B: AllocatorBackend>(device: &Device<B>, kind: MemoryKind) -> Self {
        Self {
            // Only the driver knows how much of the host's memory it can pin.
            cap_bytes: if kind == MemoryKind::Host { 1 << 46 } else { device.total_bytes() },
            headroom_bytes: 0,
            slack: 0.01,
            max_slack: 0.1,
            page_bytes: None,
            aliasing: device.capabilities().aliasing,
            max_spare_mappings: 16_384,
            waits: true,
            guard: false,
            granule: device.granularity().recommended.max(2 << 20),
            chunked: false,
            kind,
        }
    }
}

/// The settings of an [`Allocator`].
#[derive(Debug)]
#[must_use]
pub struct AllocatorBuilder<B: AllocatorBackend = AnyBackend> {
    pub(crate) device: Device<B>,
    settings: Settings,
}

impl<B: AllocatorBackend> AllocatorBuilder<B> {
    pub(crate) fn new(device: &Device<B>) -> Self {
        Self { device: device.clone(), settings: Settings::default_for(device, MemoryKind::Device) }
    }

    /// The most physical memory that it may hold. The default, and the upper limit, is the
    /// device's size.
    pub fn cap_bytes(mut self, bytes: usize) -> Self {
        self.settings.cap_bytes = bytes.min(self.device.total_bytes());
        self
    }

    /// How much of the device's memory it leaves free, whoever else uses the device. Some drivers
    /// fail before what they report as free has ended. Where a driver reports nothing, all that the
    /// allocator does not hold counts as free. The default is 0.
    pub fn headroom_bytes(mut self, bytes: usize) -> Self {
        self.settings.headroom_bytes = bytes;
        self
    }

    /// It creates pages rather than move any while it holds less than `1 + slack` times the peak
    /// of live bytes. The default is 0.01.
    pub fn slack(mut self, slack: f64) -> Self {
        self.settings.slack = slack;
        self
    }

    /// How far the slack may grow while moves do not die down. The default is 0.1.
    pub fn max_slack(mut self, max_slack: f64) -> Self {
        self.settings.max_slack = max_slack;
        self
    }

    /// Fixes the size of the pages behind requests over 1 MiB: a multiple of 2 MiB and of the
    /// device's granularity. By default they grow with the job, from 2 to 128 MiB.
    pub fn page_bytes(mut self, bytes: usize) -> Self {
        self.settings.page_bytes = Some(bytes);
        self
    }

    /// Whether a moved page may keep its old address too. By default it does where the device can.
    pub fn aliasing(mut self, aliasing: bool) -> Self {
        self.settings.aliasing = aliasing && self.device.capabilities().aliasing;
        self
    }

    /// How many mappings it keeps besides each page's own, not counting those that blocks or
    /// queued work still use. The default is 16,384.
    pub fn max_spare_mappings(mut self, count: usize) -> Self {
        self.settings.max_spare_mappings = count;
        self
    }

    /// Whether a request that would run out of memory may wait for freed pages instead, on the
    /// device or on the host. The default is that it may. Forbid it if your kernels wait for each
    /// other, since the extra wait could deadlock them.
    pub fn waits(mut self, allowed: bool) -> Self {
        self.settings.waits = allowed;
        self
    }

    /// A debug mode, in which an overrun or a use after free faults at once. Each block gets pages of
    /// its own and ends, to within its alignment, at an unmapped one. A free waits for the block's
    /// work, and unmaps it. So it is slow, and the smallest block takes a page. Fixed pools are not
    /// guarded.
    pub fn guard(mut self, guard: bool) -> Self {
        self.settings.guard = guard;
        self
    }

    /// Makes the allocator. It holds nothing until the first request.
    ///
    /// On a device [without virtual memory](Device::open_plain) it is a pool over the driver's
    /// plain allocations, and the first such allocator says so on standard error.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) names a setting that is out of range.
    pub fn build(self) -> Result<Allocator<B>> {
        let Settings { slack, max_slack, page_bytes, granule, .. } = self.settings;
        for (name, value) in [("slack", slack), ("max_slack", max_slack)] {
            if !(value.is_finite() && value >= 0.0) {
                return Err(Error::invalid(format!(
                    "{name} must be a number from zero up, not {value}"
                )));
            }
        }
        if let Some(bytes) =
            page_bytes.filter(|&bytes| bytes == 0 || !bytes.is_multiple_of(granule))
        {
            let message = format!(
                "page_bytes must be a positive multiple of {}, not {bytes}",
                Bytes(granule)
            );
            return Err(Error::invalid(message));
        }
        let (headroom, total) = (self.settings.headroom_bytes, self.device.total_bytes());
        if headroom >= total {
            let (headroom, total) = (Bytes(headroom), Bytes(total));
            let message =
                format!("a headroom of {headroom} leaves nothing of the device's {total}");
            return Err(Error::invalid(message));
        }
        if self.device.capabilities().virtual_memory {
            return Ok(Allocator::assemble(self.device, self.settings, None));
        }
        if self.settings.guard {
            let message =
                format!("{} lacks the capability `virtual_memory`, for guards", self.device);
            return Err(Error::new(crate::ErrorKind::Unsupported, message));
        }
        static SAID: AtomicBool = AtomicBool::new(false);
        if !SAID.swap(true, Ordering::Relaxed) {
            // Not a log event: most programs have no subscriber, and this one costs them memory.
            let _ = writeln!(
                std::io::stderr(),
                "pageloom: {} has no virtual memory, so it gets a pool over plain allocations, \
                 whose idle memory cannot move",
                self.device
            );
        }
        let plain = Resource::new(PlainResource::new(&self.device, MemoryKind::Device));
        Allocator::over(plain, self.settings)
    }
}
