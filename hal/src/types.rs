//! The plain values that cross the traits.

use std::fmt;
use std::ops::Add;
use std::sync::atomic::{AtomicU64, Ordering};

/// An address in a device's virtual address space.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Add<usize> for Address {
    type Output = Self;

    #[inline]
    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::LowerHex for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::LowerHex::fmt(&self.0, f)
    }
}

impl From<Address> for u64 {
    fn from(address: Address) -> Self {
        address.0
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A backend's name for a piece of physical memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MemoryHandle(pub u64);

/// The driver's own handle of a stream, such as a `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamHandle(pub u64);

/// A backend's name for a fence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FenceHandle(pub u64);

/// Tells backends apart. Two with one id share their devices, addresses and handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackendId(u64);

impl BackendId {
    /// An id that no other backend in this process has.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// What a device may do with a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Access {
    /// Nothing.
    None,
    /// Read it.
    Read,
    /// Read and write it.
    ReadWrite,
}

/// The units of sizes and addresses. Both are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Granularity {
    /// Sizes and addresses must be multiples of this.
    pub minimum: usize,
    /// The multiple of `minimum` that the driver is fastest with.
    pub recommended: usize,
}

/// Where physical memory lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// In the device's own memory.
    #[default]
    Device,
    /// In the host's memory, for the device to use. Needs [`Capabilities::host_pages`].
    Host,
}

/// How physical memory is created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryOptions {
    /// Where it lies.
    pub location: Location,
    /// It can be exported to another process. Needs [`Capabilities::export`].
    pub exportable: bool,
    /// Another library, such as NCCL, can take its handle from the driver and pass that to other
    /// processes and nodes. A backend whose driver has no such call ignores it.
    pub registrable: bool,
}

impl MemoryOptions {
    /// These options, with another location.
    #[must_use]
    pub fn location(mut self, location: Location) -> Self {
        self.location = location;
        self
    }

    /// These options, for memory that can be exported or not.
    #[must_use]
    pub fn exportable(mut self, exportable: bool) -> Self {
        self.exportable = exportable;
        self
    }

    /// These options, for memory that another library can register or not.
    #[must_use]
    pub fn registrable(mut self, registrable: bool) -> Self {
        self.registrable = registrable;
        self
    }
}

/// Who can use an allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The device's own memory.
    #[default]
    Device,
    /// The host's memory, pinned so that the device can use it too.
    Host,
    /// Memory that the driver moves to whichever of the two uses it. CUDA calls it managed.
    Shared,
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Device => "device memory",
            Self::Host => "pinned host memory",
            Self::Shared => "shared memory",
        })
    }
}

/// What drivers differ in. The default is a device that can do none of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Addresses can be reserved, and pages mapped at them.
    pub virtual_memory: bool,
    /// One piece of physical memory can be mapped at several addresses at once.
    pub aliasing: bool,
    /// A write to a mapping with [`Access::Read`] faults.
    pub enforced_read_only: bool,
    /// Physical memory can be created at [`Location::Host`].
    pub host_pages: bool,
    /// Physical memory can be exported to another process, as a file descriptor.
    pub export: bool,
    /// An unmap blocks the host until the device's queued work has finished. That need not cover every
    /// stream, so it is no substitute for a fence.
    pub unmap_waits: bool,
    /// A map can block the host until some of the device's queued work has finished.
    pub map_waits: bool,
}

/// A backend's description of a device's driver.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DriverInfo {
    /// The driver's name and version, such as `CUDA 13.0`, if it has one.
    pub version: Option<String>,
    /// What is known to be wrong with the driver, and what follows from that. Each is one sentence
    /// with no full stop.
    pub faults: Vec<String>,
}

impl DriverInfo {
    /// Describes a driver.
    pub fn new(version: Option<String>, faults: Vec<String>) -> Self {
        Self { version, faults }
    }
}

/// A backend's description of a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// The size of its memory.
    pub total_bytes: usize,
    /// What the driver claims. [`Device::open`](crate::Device::open) tries the claims out.
    pub capabilities: Capabilities,
    /// Names it in every process, whatever its number there, if the driver can.
    pub uuid: Option<u128>,
    /// No other process can take any of its memory, or give any back.
    pub is_private: bool,
    /// Its memory is the host's own, so what it holds is taken from the system.
    pub integrated: bool,
    /// [Exportable](MemoryOptions::exportable) memory costs no more than other memory, and takes no
    /// file descriptor, until it is exported.
    pub cheap_export: bool,
    /// Set if every mapped page slows the device's launches or copies: the page size at which that cost
    /// is small even on a full device. It is a power of two.
    pub efficient_page_bytes: Option<usize>,
    /// The driver is known to grant more memory than the device has free.
    pub overcommits: bool,
    /// The handles that all name the driver's own default stream, if it has one.
    pub default_stream_handles: &'static [StreamHandle],
}

impl DeviceInfo {
    /// Describes a device.
    pub fn new(name: impl Into<String>, total_bytes: usize, capabilities: Capabilities) -> Self {
        Self {
            name: name.into(),
            total_bytes,
            capabilities,
            uuid: None,
            is_private: false,
            integrated: false,
            cheap_export: false,
            efficient_page_bytes: None,
            overcommits: false,
            default_stream_handles: &[],
        }
    }

    /// This description, with the bytes of the device's UUID.
    #[must_use]
    pub fn uuid(mut self, bytes: [u8; 16]) -> Self {
        self.uuid = Some(u128::from_be_bytes(bytes));
        self
    }

    /// This description, of a device that shares the host's memory or has its own.
    #[must_use]
    pub fn integrated(mut self, integrated: bool) -> Self {
        self.integrated = integrated;
        self
    }

    /// This description, of a device whose exportable memory costs nothing extra or does.
    #[must_use]
    pub fn cheap_export(mut self, cheap_export: bool) -> Self {
        self.cheap_export = cheap_export;
        self
    }
}

/// A backend's description of a stream.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StreamInfo {
    /// Names this stream among all that the device ever has. Handles are reused, ids are not.
    pub id: u64,
    /// The handle means another stream on every thread, as CUDA's per-thread default does.
    pub per_thread: bool,
    /// The driver could not name the stream just now, so `id` is one that no other call gives.
    pub anonymous: bool,
}

impl StreamInfo {
    /// Describes a stream that any thread can use.
    pub fn new(id: u64) -> Self {
        Self { id, per_thread: false, anonymous: false }
    }
}

/// Shows a number of bytes in binary units, as in `1.50 GiB`.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.max(1).ilog2() as usize / 10;
        let (unit, name) = (1 << (10 * power), UNITS[power]);
        if self.0.is_multiple_of(unit) {
            f.pad(&format!("{} {name}", self.0 / unit))
        } else {
            f.pad(&format!("{:.2} {name}", self.0 as f64 / unit as f64))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Bytes;

    #[test]
    fn only_exact_sizes_are_shown_without_decimals() {
        let shown =
            [0, 1023, 3 << 20, (2 << 20) + 1, 3 << 29, usize::MAX].map(|n| Bytes(n).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "3 MiB", "2.00 MiB", "1.50 GiB", "16.00 EiB"]);
    }
}
