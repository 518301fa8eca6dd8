//! Ways in which some drivers in the field differ from the usual one.

use crate::counts;

macro_rules! quirks {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// What `STAND_IN_QUIRK` names. A stand-in ignores the quirks of other vendors, since a process can
        /// have several stand-ins.
        #[derive(Clone, Copy, PartialEq)]
        pub enum Quirk {
            $($(#[$doc])* $variant,)*
        }

        const NAMES: &[(&str, Quirk)] = &[$(($name, Quirk::$variant)),*];
    };
}

quirks! {
    /// The usual driver.
    None = "",
    /// Memory never ends.
    Overcommit = "overcommit",
    /// Its GPUs share the host's memory, as a Jetson's does.
    Integrated = "integrated",

    /// CUDA: it claims virtual memory, and no call for it is supported.
    NoVirtualMemory = "no-virtual-memory",
    /// CUDA: every set-access fails.
    NoAccess = "no-access",
    /// CUDA: exportable memory can be created and mapped, and then set-access fails.
    FalseExport = "false-export",
    /// CUDA: the same for memory with the flag for GPUDirect RDMA, as under WSL before release 615.
    FalseRdma = "false-rdma",
    /// CUDA: set-access fails while less than 2 GiB is free.
    EarlyExhaustion = "early-exhaustion",
    /// CUDA: it gives up a cache of its own when memory ends, so it has more than it reports.
    HiddenCache = "hidden-cache",
    /// CUDA: it has fabric handles, as a rack with NVLink between its nodes does.
    Fabric = "fabric",
    /// CUDA: it claims fabric handles and permits none, as an H100 with no IMEX channel does.
    ForbiddenFabric = "forbidden-fabric",
    /// CUDA: it has no GPUDirect RDMA, and refuses the flag for that.
    NoRdma = "no-rdma",
    /// CUDA: each GPU is next to a NUMA node of its own, as on a GB200.
    Numa = "numa",
    /// CUDA: the GPU's NUMA node is full, and the others are not.
    FullNode = "full-node",
    /// CUDA: no NUMA node may be named, as in a container by default.
    ForbiddenNode = "forbidden-node",

    /// Level Zero: a power of two from 8 GiB up is its own page size, as on a Max 1550.
    WideAddresses = "wide-addresses",
    /// Level Zero: a mapping has an unknown type, and the usable memory is not told, as before release 25.31.
    UnknownPointers = "unknown-pointers",

    /// Unified Runtime: a page can be mapped only once.
    NoAliasing = "no-aliasing",
    /// Unified Runtime: set-access is not supported.
    NoSetAccess = "no-set-access",
    /// Unified Runtime: set-access acts on every mapping of the reservation.
    WideAccess = "wide-access",
    /// Unified Runtime: the CUDA adapter has no GPU.
    NoGpu = "no-gpu",

    /// HIP: version 6.3.
    Hip6 = "hip-6",
    /// HIP: version 7.1, with its two bugs mended. A map and an unmap wait for the blocking streams alone, a
    /// failed map reports success, a reservation is not aligned, and there are no host pages.
    NullStreamPaging = "null-stream-paging",
    /// HIP: version 7.2, whose set-access refuses a size that is no sum of the reservation's first mappings.
    SummedAccess = "summed-access",
    /// HIP: version 7.2, where memory comes back only when its addresses are freed.
    LateRelease = "late-release",
    /// HIP: a gfx1201, which loses the first write after a map.
    LostWrites = "lost-writes",
    /// HIP: version 7.14, where a grant to a peer corrupts a mapping.
    PeerGrants = "peer-grants",
    /// HIP: an RDNA GPU, on which an alias is a misuse.
    Rdna = "rdna",
}

impl Quirk {
    /// It gives nothing for an unknown name, and says so.
    pub fn from_env() -> Option<Self> {
        let wanted = std::env::var("STAND_IN_QUIRK").unwrap_or_default();
        let found = NAMES.iter().find(|(name, _)| *name == wanted);
        if found.is_none() {
            counts::complain(format_args!("STAND_IN_QUIRK={wanted} names no quirk"));
        }
        found.map(|&(_, quirk)| quirk)
    }
}
