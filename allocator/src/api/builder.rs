//! Chooses and checks an allocator's settings.

use std::env::{self, VarError};
use std::sync::atomic::{AtomicBool, Ordering};

use pageloom_backends::AnyBackend;
use pageloom_hal::{Bytes, Device, Error, ErrorKind, MemoryKind, Result};

use super::Allocator;
use super::conf::{Setting, parse_settings};
use crate::base::{AllocatorBackend, Settings, default_cap, default_soft_headroom, say};
use crate::engine::LARGEST_REQUEST;

const VARIABLE: &str = "PAGELOOM_CONF";

/// The settings of an [`Allocator`].
#[derive(Debug)]
#[must_use]
pub struct AllocatorBuilder<B: AllocatorBackend = AnyBackend> {
    device: Device<B>,
    settings: Settings,
    headroom_bytes: Option<usize>,
}

impl<B: AllocatorBackend> AllocatorBuilder<B> {
    pub(crate) fn new(device: &Device<B>) -> Self {
        let usual = Settings::default_for(device, MemoryKind::Device);
        let settings = Settings {
            cap_bytes: default_cap(device),
            soft_headroom_bytes: default_soft_headroom(device),
            waits: Some(true),
            has_neighbours: true,
            ..usual
        };
        Self { device: device.clone(), settings, headroom_bytes: None }
    }

    /// The most physical memory that the allocator may hold. The default, and the upper limit, is the
    /// device's size. On an [integrated](Device::is_integrated) GPU the default leaves the system 1/8 of the
    /// memory or 2 GiB, whichever is more, but at most half.
    pub fn cap_bytes(mut self, bytes: usize) -> Self {
        self.settings.cap_bytes = bytes.min(self.device.total_bytes());
        self
    }

    /// How much of the device's memory the allocator leaves free, whoever else uses the device. This helps
    /// with drivers that fail while they still report free memory. If a driver reports no figure, all memory
    /// that the allocator does not hold counts as free.
    ///
    /// The default is 0. With [spill](Self::spill_bytes) it is the soft headroom, since a job that spills
    /// would otherwise leave cuBLAS and cuDNN no room to start.
    pub fn headroom_bytes(mut self, bytes: usize) -> Self {
        self.headroom_bytes = Some(bytes);
        self
    }

    /// How much of the device's memory idle pages must leave free, for libraries that allocate from the
    /// driver. The default is 1/16 of the device, up to 2 GiB, and 0 on an integrated GPU.
    ///
    /// Live blocks may use all of this room. After they are freed, later requests and frees release idle
    /// pages to restore the room, without waiting. If a job keeps needing those pages again, the allocator
    /// keeps them.
    pub fn soft_headroom_bytes(mut self, bytes: usize) -> Self {
        self.settings.soft_headroom_bytes = bytes;
        self
    }

    /// Idle pages are released to hold no more than this part of the cap, as they are for the
    /// [soft headroom](Self::soft_headroom_bytes). That leaves room for neighbours that have no Pageloom. By default
    /// there is no such limit.
    pub fn soft_cap(mut self, fraction: f64) -> Self {
        self.settings.soft_cap = Some(fraction);
        self
    }

    /// Whether the allocator gives memory to the same user's other processes on its device, and asks them for memory
    /// before a request fails. The default is `true`. See [`neighbours`](crate::neighbours).
    pub fn neighbours(mut self, has_neighbours: bool) -> Self {
        self.settings.has_neighbours = has_neighbours;
        self
    }

    /// How many bytes of host pages may stand in for device pages. A request that would run out of memory
    /// then gets host pages for the part that does not fit. Work on those bytes gives the same results, but
    /// is many times slower. The default is 0.
    ///
    /// Only the blocks of the allocator itself and of its tags spill. The first spill is reported on
    /// standard error, and so are spilled blocks that live long: see [`Allocator::bring_home`].
    pub fn spill_bytes(mut self, bytes: usize) -> Self {
        self.settings.spill_bytes = bytes.min(LARGEST_REQUEST);
        self
    }

    /// How many of the [spill bytes](Self::spill_bytes) a background thread creates at the start, since host
    /// pages are slow to create. The default is 0. All spill pages are kept until the allocator is dropped.
    pub fn spill_ahead_bytes(mut self, bytes: usize) -> Self {
        self.settings.spill_ahead_bytes = bytes;
        self
    }

    /// Turns off the reports of spills, for a replay of a trace. Not a stable interface.
    #[doc(hidden)]
    pub fn spill_quietly(mut self) -> Self {
        self.settings.reports_spills = false;
        self
    }

    /// Turns off the report of slow driver calls. A replay does no work between its requests, so those calls
    /// always take most of its time. Not a stable interface.
    #[doc(hidden)]
    pub fn expect_slow_calls(mut self) -> Self {
        self.settings.reports_slow_calls = false;
        self
    }

    /// The allocator creates pages, and remaps none, while it holds less than `1 + slack` times the peak of
    /// its pages in use. The default is 0.01.
    pub fn slack(mut self, slack: f64) -> Self {
        self.settings.slack = slack;
        self
    }

    /// How far the slack may grow for a job whose pages keep being remapped. The default is 2, so the job
    /// holds at most three times its peak.
    pub fn max_slack(mut self, max_slack: f64) -> Self {
        self.settings.max_slack = max_slack;
        self
    }

    /// Sets one page size for all requests over 1 MiB: a multiple of 2 MiB and of the device's granularity.
    /// By default pages have 2 MiB, 16 MiB for requests from 64 MiB, and 64 MiB for requests from 512 MiB.
    /// Without aliasing, the last two are 4 MiB and 16 MiB. Where [each page slows the
    /// device](Device::efficient_page_bytes), as on Intel's GPUs, all three are 16 MiB.
    pub fn page_bytes(mut self, bytes: usize) -> Self {
        self.settings.page_bytes = Some(bytes);
        self
    }

    /// Whether a page may be mapped at a second address, in an alias. This is on where the device supports
    /// it.
    pub fn aliasing(mut self, aliasing: bool) -> Self {
        self.settings.aliasing = aliasing && self.device.capabilities().aliasing;
        self
    }

    /// How many mappings the cached aliases may keep. Aliases that a block or queued work still uses do not
    /// count. The default is 8 for each held page.
    pub fn max_spare_mappings(mut self, count: usize) -> Self {
        self.settings.max_spare_mappings = Some(count);
        self
    }

    /// Whether a request that would run out of memory may wait for freed pages instead, on the device or on
    /// the host. The default is `true`. Forbid waits if your kernels wait for each other, since an extra wait
    /// could deadlock them. While an allocator forbids waits, so do the device's pools that lack this
    /// setting.
    pub fn waits(mut self, allowed: bool) -> Self {
        self.settings.waits = Some(allowed);
        self
    }

    /// Whether freed memory stays mapped, and serves only its own stream, until all work that was
    /// queued on the *device* at the free has finished. PyTorch's and CuPy's programs rely on that.
    ///
    /// By default freed memory waits only for the block's own stream and its recorded streams, so a job on
    /// several streams holds less. Once one allocator has device order, so do all pools of its device.
    pub fn device_order(mut self, device_order: bool) -> Self {
        self.settings.device_order = device_order;
        self
    }

    /// A debug mode, in which an overrun or a use after free faults at once. Each block gets pages of its
    /// own, and ends, to within its alignment, at an unmapped page. A free waits for the block's work, and
    /// unmaps the block. The mode is slow, and the smallest block takes a whole page. Fixed pools are not
    /// guarded.
    pub fn guard(mut self, guard: bool) -> Self {
        self.settings.guard = guard;
        self
    }

    /// Whether pages can be exported, so that any block can be
    /// [shared in place](crate::share::export_in_place). This is on by default where it
    /// [costs nothing](Device::has_cheap_export), as on CUDA. On the host backend each exportable page takes
    /// a file descriptor.
    pub fn exportable(mut self, exportable: bool) -> Self {
        self.settings.exportable = exportable;
        self
    }

    /// Applies settings such as `cap=20GiB,slack=2%`. Each key stands for one of this type's methods:
    ///
    /// | key | value |
    /// |---|---|
    /// | `cap` | a size, or a percentage of the device |
    /// | `soft_cap`, `slack`, `max_slack` | a percentage, or a fraction |
    /// | `headroom`, `soft_headroom`, `page_size`, `spill`, `spill_ahead` | a size |
    /// | `aliasing`, `waits`, `device_order`, `guard`, `exportable`, `neighbours` | `true` or `false` |
    /// | `max_spare_mappings` | a count |
    ///
    /// A size is bytes, or has a unit: `GiB` is binary and `GB` decimal.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) names the setting that is wrong.
    pub fn configure(self, settings: &str) -> Result<Self> {
        let total = self.device.total_bytes() as f64;
        let apply = |builder: Self, setting| match setting {
            Setting::Cap(bytes) => builder.cap_bytes(bytes),
            Setting::CapFraction(fraction) => builder.cap_bytes((fraction * total) as usize),
            Setting::SoftCap(fraction) => builder.soft_cap(fraction),
            Setting::Neighbours(is_on) => builder.neighbours(is_on),
            Setting::Headroom(bytes) => builder.headroom_bytes(bytes),
            Setting::SoftHeadroom(bytes) => builder.soft_headroom_bytes(bytes),
            Setting::Spill(bytes) => builder.spill_bytes(bytes),
            Setting::SpillAhead(bytes) => builder.spill_ahead_bytes(bytes),
            Setting::Slack(slack) => builder.slack(slack),
            Setting::MaxSlack(slack) => builder.max_slack(slack),
            Setting::PageSize(bytes) => builder.page_bytes(bytes),
            Setting::Aliasing(allowed) => builder.aliasing(allowed),
            Setting::DeviceOrder(is_on) => builder.device_order(is_on),
            Setting::Guard(guard) => builder.guard(guard),
            Setting::Exportable(exportable) => builder.exportable(exportable),
            Setting::Waits(allowed) => builder.waits(allowed),
            Setting::MaxSpareMappings(count) => builder.max_spare_mappings(count),
        };
        Ok(parse_settings(settings)?.into_iter().fold(self, apply))
    }

    /// [Applies](Self::configure) the settings in the variable `PAGELOOM_CONF`, if it is set.
    pub fn configure_from_env(self) -> Result<Self> {
        match env::var(VARIABLE) {
            Ok(settings) => self.configure(&settings).map_err(|error| error.context(VARIABLE)),
            Err(VarError::NotPresent) => Ok(self),
            Err(error) => Err(Error::invalid(format!("{VARIABLE}: {error}"))),
        }
    }

    /// Makes the allocator. It holds no device memory until the first request.
    ///
    /// On a device [without virtual memory](Device::open_plain) it is a pool over the driver's
    /// plain allocations, and the first such allocator says so on standard error.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a setting is out of range, and
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if it needs a capability that the device lacks. The
    /// error names the setting.
    pub fn build(mut self) -> Result<Allocator<B>> {
        let spills = self.settings.spill_bytes > 0;
        let usual_headroom = if spills { self.settings.soft_headroom_bytes } else { 0 };
        self.settings.headroom_bytes = self.headroom_bytes.unwrap_or(usual_headroom);
        let Settings { slack, max_slack, page_bytes, granule, .. } = self.settings;
        if let Some(part) = self.settings.soft_cap.filter(|part| !(0.0..=1.0).contains(part)) {
            let message = format!("soft_cap must be from 0% to 100%, or from 0 to 1, not {part}");
            return Err(Error::invalid(message));
        }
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
                "the page size must be a positive multiple of {}, not {bytes}",
                Bytes(granule)
            );
            return Err(Error::invalid(message));
        }
        let (Settings { headroom_bytes, soft_headroom_bytes, .. }, total) =
            (self.settings.clone(), self.device.total_bytes());
        for (name, bytes) in [("soft_headroom", soft_headroom_bytes), ("headroom", headroom_bytes)]
        {
            if bytes >= total {
                let (bytes, total) = (Bytes(bytes), Bytes(total));
                let message = format!("a {name} of {bytes} leaves nothing of the device's {total}");
                return Err(Error::invalid(message));
            }
        }
        if self.settings.exportable && !self.device.capabilities().export {
            let message =
                format!("{} lacks the capability `export`, for exportable pages", self.device);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if self.settings.waits == Some(false) && self.device.capabilities().map_waits {
            let message = format!(
                "waits=false cannot be kept on {}, whose driver waits for queued work at each map",
                self.device
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.check_spill()?;
        if self.device.capabilities().virtual_memory {
            let ahead = self.settings.spill_ahead_bytes;
            let allocator = Allocator::assemble(&self.device, self.settings, None);
            allocator.engine().join_the_neighbours();
            if ahead > 0 {
                allocator.engine().ledger.host.stock_up(ahead)?;
            }
            return Ok(allocator);
        }
        if self.settings.guard {
            let message =
                format!("{} lacks the capability `virtual_memory`, for guards", self.device);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if ![0, default_soft_headroom(&self.device)].contains(&soft_headroom_bytes)
            || self.settings.soft_cap.is_some()
        {
            let message = format!(
                "{} lacks the capability `virtual_memory`, for a soft headroom or a soft cap",
                self.device
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        static SAID: AtomicBool = AtomicBool::new(false);
        if !SAID.swap(true, Ordering::Relaxed) {
            let reason = self
                .device
                .why_no_virtual_memory()
                .map_or(String::new(), |why| format!(" ({why})"));
            say(format_args!(
                "{} has no virtual memory, so it gets a pool over plain allocations, whose idle \
                 memory cannot move{reason}",
                self.device
            ));
        }
        Allocator::over_plain_memory(&self.device, self.settings)
    }

    fn check_spill(&self) -> Result<()> {
        let Settings { spill_bytes: spill, spill_ahead_bytes: ahead, granule, .. } = self.settings;
        if ahead > spill {
            let (ahead, spill) = (Bytes(ahead), Bytes(spill));
            return Err(Error::invalid(format!("spill_ahead={ahead} is more than spill={spill}")));
        }
        for (name, bytes) in [("spill", spill), ("spill_ahead", ahead)] {
            if (1..granule).contains(&bytes) {
                let (bytes, granule) = (Bytes(bytes), Bytes(granule));
                return Err(Error::invalid(format!(
                    "{name}={bytes} is less than a page, {granule}"
                )));
            }
        }
        if spill > 0 { self.settings.check_host_pages(&self.device, "spill") } else { Ok(()) }
    }
}
