//! Free lists and the table of live blocks: arithmetic on addresses, with no backend in it.

mod blocks;
mod live;
mod size_class;
#[cfg(test)]
mod tests;

pub(crate) use blocks::{Block, Blocks, FreeBlock, Group};
