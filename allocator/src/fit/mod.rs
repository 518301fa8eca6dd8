//! Placement: arithmetic on addresses, with no backend in it.

mod arena;
mod heap;
mod size_class;

pub(crate) use arena::{Arena, Page};
pub(crate) use heap::{Block, Tenant};

/// The unit of every block's address and size.
pub(crate) const UNIT: usize = 512;
