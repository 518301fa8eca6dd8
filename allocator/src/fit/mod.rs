//! Placement: arithmetic on addresses, with no backend in it.

mod heap;
mod size_class;

pub(crate) use heap::{Block, FreeBlock, Heap, LiveBlock};

/// The unit of every block's address and size.
pub(crate) const UNIT: usize = 512;
