//! A segment's settings.

use std::fmt;
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{Bytes, Device, Error, ErrorKind, Reservation, Result, VirtualMemoryBackend};

use super::{ExpandableSegment, PageSource};

/// The settings of an [`ExpandableSegment`].
#[must_use]
pub struct SegmentBuilder<B: VirtualMemoryBackend = AnyBackend> {
    device: Device<B>,
    /// The source of the pages, and the device that they are on.
    source: (Device<B>, Arc<dyn PageSource<B>>),
    page_bytes: usize,
    capacity_bytes: usize,
}

/// 9/8 of the device's memory. The spare addresses leave room to move pages within the segment.
pub(crate) fn default_capacity<B: VirtualMemoryBackend>(device: &Device<B>) -> usize {
    device.total_bytes().saturating_add(device.total_bytes() / 8)
}

impl<B: VirtualMemoryBackend> SegmentBuilder<B> {
    pub(super) fn new(device: &Device<B>) -> Self {
        Self {
            device: device.clone(),
            source: (device.clone(), Arc::new(device.clone())),
            page_bytes: device.granularity().recommended,
            capacity_bytes: default_capacity(device),
        }
    }

    /// The size of its pages, a multiple of the granularity. The default is the recommended
    /// granularity. A driver call costs the same for any size, so larger pages map faster.
    pub fn page_bytes(mut self, bytes: usize) -> Self {
        self.page_bytes = bytes;
        self
    }

    /// The size of the reserved range, rounded up to whole pages. The default is 9/8 of the device's memory.
    pub fn capacity_bytes(mut self, bytes: usize) -> Self {
        self.capacity_bytes = bytes;
        self
    }

    pub(crate) fn source(mut self, device: &Device<B>, source: Arc<dyn PageSource<B>>) -> Self {
        self.source = (device.clone(), source);
        self
    }

    /// Reserves the addresses, and maps nothing.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] names a setting that is out of range, and
    /// [`ErrorKind::OutOfAddressSpace`] says that the driver refuses the capacity.
    pub fn build(self) -> Result<ExpandableSegment<B>> {
        let Self { device, source: (source_device, source), page_bytes, capacity_bytes } = self;
        if source_device != device {
            return Err(Error::invalid(format!(
                "a segment of {device} cannot take the pages of another device, {source_device}"
            )));
        }
        let unit = device.granularity_for(page_bytes)?.minimum;
        if page_bytes == 0 || !page_bytes.is_multiple_of(unit) {
            let message = format!(
                "page_bytes must be a positive multiple of {}, not {page_bytes}",
                Bytes(unit)
            );
            return Err(Error::invalid(message));
        }
        let too_many = || {
            Error::new(
                ErrorKind::OutOfAddressSpace,
                format!("cannot reserve {}", Bytes(capacity_bytes)),
            )
        };
        let capacity = capacity_bytes.checked_next_multiple_of(page_bytes).ok_or_else(too_many)?;
        // Small pages may have a finer granularity than the reservation that they fill.
        let reserved = capacity.checked_next_multiple_of(device.granularity_for(capacity)?.minimum);
        let reservation = Reservation::new(&device, reserved.ok_or_else(too_many)?)?;
        Ok(ExpandableSegment::over(reservation, capacity, page_bytes, source))
    }
}

impl<B: VirtualMemoryBackend> fmt::Debug for SegmentBuilder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (capacity, page) = (Bytes(self.capacity_bytes), Bytes(self.page_bytes));
        write!(f, "SegmentBuilder({capacity} in pages of {page} on {})", self.device)
    }
}
