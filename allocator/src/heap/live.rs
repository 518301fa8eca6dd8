//! Finds the live block around an address, in a table that a hit can afford to keep.
//!
//! A block's *key* is its address with the most trailing zeros, and that count is its *level*. The
//! block lies within the aligned range that has the key in its middle, so for each level an address
//! has just one key to try. The table's chains run through the nodes, so it allocates nothing.

use super::blocks::{Block, Blocks, NONE, State};

/// A block that a caller has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LiveBlock {
    pub block: Block,
    pub start: usize,
    /// The bytes asked for.
    pub len: usize,
    /// The caller has only its address, and no value that frees it.
    pub raw: bool,
}

/// The key and the level of the addresses from `start`, which is not zero, up to `end`.
#[inline]
fn key(start: usize, end: usize) -> (usize, u32) {
    let level = ((start - 1) ^ (end - 1) | 1).ilog2();
    ((end - 1) >> level << level, level)
}

impl Blocks {
    /// Enters a used block, of which `len` bytes were asked for.
    #[inline(always)]
    pub(crate) fn enter(&mut self, Block(id): Block, len: usize, raw: bool) {
        let node = self.node_mut(id);
        node.state = if raw { State::Raw } else { State::Live };
        node.value = len as u64;
        self.link(id);
    }

    /// Takes a block out of the table. It stays used. Returns the bytes that were asked for.
    #[inline(always)]
    pub(crate) fn leave(&mut self, Block(id): Block) -> usize {
        let node = *self.node(id);
        self.node_mut(id).state = State::Used;
        self.node_mut(node.next).previous = node.previous;
        if node.previous == NONE {
            let bucket = self.bucket(key(node.start, node.end).0);
            self.buckets[bucket] = node.next;
        } else {
            self.node_mut(node.previous).next = node.next;
        }
        node.value as usize
    }

    pub(crate) fn live_block_around(&self, address: usize) -> Option<LiveBlock> {
        self.probe_levels(address, u64::MAX).map(|id| self.live_block_of(id))
    }

    /// The live block that starts at `address`. If `size` is that block's, one try finds it.
    #[inline(always)]
    pub(crate) fn live_block_at(&self, address: usize, size: usize) -> Option<LiveBlock> {
        let end = address.checked_add(size).filter(|_| address > 0 && size > 0);
        let guessed = end.and_then(|end| self.probe(key(address, end).0, address));
        // The key is `address` itself, or has a higher bit set that is clear in `address`.
        let id = guessed.or_else(|| self.probe_levels(address, (address as u64).wrapping_neg()))?;
        Some(self.live_block_of(id)).filter(|live| live.start == address)
    }

    pub(crate) fn live_blocks(&self) -> impl Iterator<Item = LiveBlock> {
        self.entered().map(|id| self.live_block_of(id))
    }

    /// Makes the table as large as the vector of nodes.
    pub(super) fn rehash(&mut self) {
        self.buckets = vec![NONE; 2 * self.nodes.len()];
        for id in self.entered().collect::<Vec<_>>() {
            self.link(id);
        }
    }

    fn entered(&self) -> impl Iterator<Item = u32> {
        (0..self.nodes.len() as u32)
            .filter(|&id| matches!(self.node(id).state, State::Live | State::Raw))
    }

    #[inline(always)]
    fn live_block_of(&self, id: u32) -> LiveBlock {
        let node = self.node(id);
        LiveBlock {
            block: Block(id),
            start: node.start,
            len: node.value as usize,
            raw: node.state == State::Raw,
        }
    }

    #[inline(always)]
    fn link(&mut self, id: u32) {
        let (key, level) = key(self.node(id).start, self.node(id).end);
        self.levels |= 1 << level;
        let bucket = self.bucket(key);
        let next = std::mem::replace(&mut self.buckets[bucket], id);
        self.node_mut(next).previous = id;
        let node = self.node_mut(id);
        (node.previous, node.next) = (NONE, next);
    }

    #[inline]
    fn probe_levels(&self, address: usize, wanted: u64) -> Option<u32> {
        let mut levels = self.levels & wanted;
        while levels != 0 {
            let level = levels.trailing_zeros();
            if let Some(id) = self.probe((address >> level | 1) << level, address) {
                return Some(id);
            }
            levels &= levels - 1;
        }
        None
    }

    #[inline(always)]
    fn probe(&self, key: usize, address: usize) -> Option<u32> {
        let mut id = self.buckets[self.bucket(key)];
        while id != NONE {
            if self.range_of(Block(id)).contains(&address) {
                return Some(id);
            }
            id = self.node(id).next;
        }
        None
    }

    #[inline]
    fn bucket(&self, key: usize) -> usize {
        // Multiplying by 2^64 over the golden ratio spreads evenly spaced keys.
        let spread = (key >> 9).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((spread as u128 * self.buckets.len() as u128) >> 64) as usize
    }
}
