//! The plain types and the locks that the other modules share.

pub(crate) mod exit;
mod extent;
mod request;
mod resource;
mod say;
mod settings;
mod spill;
mod stats;
mod sync;
mod trend;

use pageloom_hal::{PlainBackend, StreamBackend, VirtualMemoryBackend};

pub use extent::Extent;
pub(crate) use pageloom_hal::PerProcess;
pub(crate) use request::{Request, UNIT, block_size};
pub(crate) use resource::{
    ArenaKey, PoolId, PoolKind, add_other, check_other_stream, no_such_block,
};
pub use resource::{MemoryResource, ResourceId};
pub(crate) use say::say;
pub(crate) use settings::{Chunking, Settings, default_cap, default_soft_headroom};
pub(crate) use spill::this_thread_may_spill;
pub use spill::without_spill;
pub use stats::{PoolUsage, Stats};
pub(crate) use sync::{Mutex, MutexGuard, lock, lock_anyway, spawn, wait_until};
pub use trend::{LowPoint, Trend};

/// What an [`Allocator`](crate::Allocator) needs of a backend. Every type with these three traits has it.
pub trait AllocatorBackend: VirtualMemoryBackend + StreamBackend + PlainBackend {}

impl<B: VirtualMemoryBackend + StreamBackend + PlainBackend> AllocatorBackend for B {}
