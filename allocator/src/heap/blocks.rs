//! Good-fit free lists that split and merge in constant time, in the manner of TLSF.

use std::collections::BTreeMap;
use std::iter::successors;
use std::ops::Range;

use super::size_class::{self, ClassSet};

/// Names one set of free lists. Free neighbours merge only within a group.
pub(crate) type Group = usize;

/// A block that is not free. It is freed or removed exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block(pub(super) u32);

/// A free block, as it was when it was listed.
#[derive(Clone, Debug)]
pub(crate) struct FreeBlock {
    pub range: Range<usize>,
    /// The latest epoch that any of its bytes was freed with.
    pub epoch: u64,
    pub starts_chunk: bool,
    node: u32,
}

/// Node 0 stands for "none". Writing to its links is harmless, which saves branches.
pub(super) const NONE: u32 = 0;

/// How many blocks of a request's own class a hit looks at. They may be too small, unlike those
/// of higher classes, but an exact fit is among them.
pub(super) const SCAN: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Free,
    /// Not free, and not in the table of live blocks.
    Used,
    Live,
    /// Live, and freed by its address.
    Raw,
    /// Addresses that no group has.
    Gap,
}

#[derive(Clone, Copy)]
pub(super) struct Node {
    pub start: usize,
    pub end: usize,
    /// A free node's epoch, or the bytes that were asked for in a live one.
    pub value: u64,
    /// The neighbours by address.
    below: u32,
    above: u32,
    /// The neighbours in a free list, or in the table of live blocks. `next` also chains the
    /// vacant nodes.
    pub previous: u32,
    pub next: u32,
    group: u32,
    /// The free list that it is in.
    class: u16,
    pub state: State,
    /// It never merges with the node below, which lies in another block of the upstream's.
    starts_chunk: bool,
}

struct FreeLists {
    first: [u32; size_class::COUNT],
    /// The classes whose list has a node.
    classes: ClassSet,
}

/// All addresses, as a chain of nodes. No two gaps are neighbours, nor two free nodes that could merge.
///
/// ```text
/// by address   gap - used - free - used - free - gap - free - gap
///                            |             |            |
/// group 0, class c ----------+-------------|------------+
/// group 1, class d ------------------------+
/// ```
pub(crate) struct Blocks {
    pub(super) nodes: Vec<Node>,
    vacant: u32,
    /// By group. A group has none until its first free block.
    lists: Vec<Option<Box<FreeLists>>>,
    /// Each gap, by its start.
    gaps: BTreeMap<usize, u32>,
    /// The first live block of each chain of the hash table.
    pub(super) buckets: Vec<u32>,
    /// Bit `n` is set once a live block had level `n`.
    pub(super) levels: u64,
}

impl Blocks {
    pub(crate) fn new() -> Self {
        let gap = Node {
            start: 0,
            end: usize::MAX,
            value: 0,
            below: NONE,
            above: NONE,
            previous: NONE,
            next: NONE,
            group: 0,
            class: 0,
            state: State::Gap,
            starts_chunk: false,
        };
        Self {
            nodes: vec![Node { state: State::Used, ..gap }, gap],
            vacant: NONE,
            lists: Vec::new(),
            gaps: BTreeMap::from([(0, 1)]),
            buckets: vec![NONE],
            levels: 0,
        }
    }

    /// Takes `size` bytes from the start of a free block that fits well, in constant time.
    #[inline(always)]
    pub(crate) fn allocate(&mut self, group: Group, size: usize) -> Option<Block> {
        let free = self.find(group, size, SCAN)?;
        let Node { start, end, .. } = *self.node(free);
        if end - start == size {
            self.unlist(free);
            self.node_mut(free).state = State::Used;
            return Some(Block(free));
        }
        let used = self.split_front(free, start + size, State::Used);
        self.relist(free);
        Some(Block(used))
    }

    /// A free block that fits `size` bytes at a multiple of `alignment`, and the first such address.
    /// It overlooks no block of `padded` bytes, which is enough for any position.
    pub(crate) fn best_fit(
        &self,
        group: Group,
        (size, padded): (usize, usize),
        alignment: usize,
    ) -> Option<(FreeBlock, usize)> {
        let aligned = |id| self.node(id).start.next_multiple_of(alignment);
        let tight =
            self.find(group, size, SCAN).filter(|&id| aligned(id) + size <= self.node(id).end);
        let id = tight.or_else(|| self.find(group, padded, usize::MAX))?;
        Some((self.free_block(id), aligned(id)))
    }

    /// The free blocks of `group` that have at least `size` bytes.
    pub(crate) fn free_blocks(&self, group: Group, size: usize) -> impl Iterator<Item = FreeBlock> {
        self.lists_of(group).into_iter().flat_map(move |lists| {
            let first = lists.classes.first_from(size_class::of(size));
            let classes = successors(first, |class| lists.classes.first_from(class + 1));
            let blocks = classes.flat_map(|class| self.members(lists.first[class]));
            blocks.map(|id| self.free_block(id)).filter(move |block| block.range.len() >= size)
        })
    }

    /// The free block of `group` that ends at `address`, if no group has that address.
    pub(crate) fn free_block_before(&self, address: usize, group: Group) -> Option<FreeBlock> {
        let below = self.node(*self.gaps.get(&address)?).below;
        let node = self.node(below);
        (node.state == State::Free && node.group as Group == group).then(|| self.free_block(below))
    }

    /// Takes the part `range` of `free`. Since that block was listed, only other parts of it were taken.
    pub(crate) fn take(&mut self, free: &FreeBlock, range: Range<usize>) -> Block {
        // The listed node keeps the block's last part.
        let mut id = free.node;
        while self.node(id).start > range.start {
            id = self.node(id).below;
        }
        assert!(self.node(id).state == State::Free && range.end <= self.node(id).end);
        self.unlist(id);
        let (front, taken, back) = self.carve(id, range);
        for rest in [front, back].into_iter().flatten() {
            self.list(rest);
        }
        Block(taken)
    }

    /// Frees `block`, and returns the size of the free block that it is now part of.
    #[inline(always)]
    pub(crate) fn free(&mut self, Block(id): Block, mut epoch: u64) -> usize {
        let node = *self.node(id);
        debug_assert_eq!(node.state, State::Used);
        let is_free = |other: &Node| other.state == State::Free && other.group == node.group;
        let (below, above) = (*self.node(node.below), *self.node(node.above));
        let mut merged = id;
        if is_free(&above) && !above.starts_chunk {
            // The free neighbour absorbs the block, so that it can often stay in its list.
            let grown = self.node_mut(node.above);
            (grown.start, grown.starts_chunk) = (node.start, node.starts_chunk);
            self.unlink(id);
            (merged, epoch) = (node.above, epoch.max(above.value));
        }
        if is_free(&below) && !node.starts_chunk {
            if merged != id {
                self.unlist(merged);
            }
            self.absorb_above(node.below);
            (merged, epoch) = (node.below, epoch.max(below.value));
        }
        self.node_mut(merged).value = epoch;
        if merged == id {
            self.node_mut(id).state = State::Free;
            self.list(id);
        } else {
            self.relist(merged);
        }
        self.node(merged).end - self.node(merged).start
    }

    /// Gives `group` the addresses `range`, which no group has, as a block that is not free.
    pub(crate) fn add(&mut self, range: Range<usize>, group: Group, starts_chunk: bool) -> Block {
        let (&start, &gap) =
            self.gaps.range(..=range.start).next_back().expect("address 0 is in a gap");
        assert!(range.end <= self.node(gap).end, "a group has {range:x?} already");
        self.gaps.remove(&start);
        let (front, id, back) = self.carve(gap, range);
        for gap in [front, back].into_iter().flatten() {
            self.gaps.insert(self.node(gap).start, gap);
        }
        self.node_mut(id).starts_chunk = starts_chunk;
        self.set_group(Block(id), group);
        Block(id)
    }

    /// Takes the addresses of `block` from its group.
    pub(crate) fn remove(&mut self, Block(mut gap): Block) {
        let node = self.node_mut(gap);
        (node.state, node.starts_chunk) = (State::Gap, false);
        let Node { below, above, .. } = *node;
        if self.node(above).state == State::Gap {
            self.gaps.remove(&self.nodes[above as usize].start);
            self.absorb_above(gap);
        }
        if self.node(below).state == State::Gap {
            self.absorb_above(below);
            gap = below;
        }
        self.gaps.insert(self.node(gap).start, gap);
    }

    pub(crate) fn set_group(&mut self, Block(id): Block, group: Group) {
        self.node_mut(id).group = group as u32;
    }

    #[inline]
    pub(crate) fn group_of(&self, Block(id): Block) -> Group {
        self.node(id).group as Group
    }

    #[inline]
    pub(crate) fn range_of(&self, Block(id): Block) -> Range<usize> {
        self.node(id).start..self.node(id).end
    }

    fn free_block(&self, id: u32) -> FreeBlock {
        let Node { start, end, value, starts_chunk, .. } = *self.node(id);
        FreeBlock { range: start..end, epoch: value, starts_chunk, node: id }
    }

    #[inline(always)]
    fn find(&self, group: Group, size: usize, scan: usize) -> Option<u32> {
        let (lists, class) = (self.lists_of(group)?, size_class::of(size));
        let (mut best, mut best_size) = (None, usize::MAX);
        for id in self.members(lists.first[class]).take(scan) {
            let found = self.node(id).end - self.node(id).start;
            if found == size {
                return Some(id);
            }
            if found > size && found < best_size {
                (best, best_size) = (Some(id), found);
            }
        }
        best.or_else(|| lists.classes.first_from(class + 1).map(|class| lists.first[class]))
    }

    #[inline]
    fn members(&self, first: u32) -> impl Iterator<Item = u32> {
        let some = |id| (id != NONE).then_some(id);
        successors(some(first), move |&id| some(self.node(id).next))
    }

    /// Gives `range` a used node of its own. Returns that node between what is left of `id`.
    fn carve(&mut self, id: u32, range: Range<usize>) -> (Option<u32>, u32, Option<u32>) {
        let (node, mut front) = (*self.node(id), None);
        if node.start < range.start {
            front = Some(self.split_front(id, range.start, node.state));
        }
        if range.end < node.end {
            return (front, self.split_front(id, range.end, State::Used), Some(id));
        }
        self.node_mut(id).state = State::Used;
        (front, id, None)
    }

    /// Makes a new node, in `state`, of the addresses of `id` that lie below `at`.
    #[inline(always)]
    fn split_front(&mut self, id: u32, at: usize, state: State) -> u32 {
        if self.vacant == NONE {
            self.add_vacant_nodes();
        }
        let (front, node) = (self.vacant, *self.node(id));
        self.vacant = self.node(front).next;
        *self.node_mut(front) = Node { end: at, above: id, state, ..node };
        self.node_mut(node.below).above = front;
        let node = self.node_mut(id);
        (node.start, node.below, node.starts_chunk) = (at, front, false);
        front
    }

    #[cold]
    fn add_vacant_nodes(&mut self) {
        let (first, template) = (self.nodes.len() as u32, self.nodes[0]);
        let end = first.saturating_mul(2).max(64);
        self.nodes.extend((first..end).map(|id| Node { next: (id + 1) % end, ..template }));
        self.vacant = first;
        self.rehash();
    }

    #[inline(always)]
    fn absorb_above(&mut self, id: u32) {
        let above = self.node(id).above;
        self.node_mut(id).end = self.node(above).end;
        self.unlink(above);
    }

    /// Takes a node out of the chain. A neighbour already covers its addresses.
    #[inline(always)]
    fn unlink(&mut self, id: u32) {
        let Node { below, above, .. } = *self.node(id);
        self.node_mut(below).above = above;
        self.node_mut(above).below = below;
        (self.node_mut(id).next, self.node_mut(id).state) = (self.vacant, State::Used);
        self.vacant = id;
    }

    #[inline(always)]
    fn list(&mut self, id: u32) {
        let Node { start, end, group, .. } = *self.node(id);
        let (lists, class) = (self.lists_mut(group as Group), size_class::of(end - start));
        let next = std::mem::replace(&mut lists.first[class], id);
        lists.classes.insert(class);
        self.node_mut(next).previous = id;
        let node = self.node_mut(id);
        (node.previous, node.next, node.class) = (NONE, next, class as u16);
    }

    #[inline(always)]
    fn unlist(&mut self, id: u32) {
        let Node { previous, next, class, group, .. } = *self.node(id);
        self.node_mut(next).previous = previous;
        if previous != NONE {
            self.node_mut(previous).next = next;
            return;
        }
        let lists = self.lists_mut(group as Group);
        lists.first[class as usize] = next;
        if next == NONE {
            lists.classes.remove(class as usize);
        }
    }

    /// Moves a free node whose size has changed to the right list.
    #[inline(always)]
    fn relist(&mut self, id: u32) {
        let node = self.node(id);
        if size_class::of(node.end - node.start) != node.class as usize {
            self.unlist(id);
            self.list(id);
        }
    }

    #[inline(always)]
    fn lists_of(&self, group: Group) -> Option<&FreeLists> {
        self.lists.get(group)?.as_deref()
    }

    #[inline(always)]
    fn lists_mut(&mut self, group: Group) -> &mut FreeLists {
        #[cold]
        fn empty() -> Box<FreeLists> {
            Box::new(FreeLists { first: [NONE; size_class::COUNT], classes: ClassSet::default() })
        }
        if group >= self.lists.len() {
            self.lists.resize_with(group + 1, || None);
        }
        self.lists[group].get_or_insert_with(empty)
    }

    #[inline]
    pub(super) fn node(&self, id: u32) -> &Node {
        &self.nodes[id as usize]
    }

    #[inline]
    pub(super) fn node_mut(&mut self, id: u32) -> &mut Node {
        &mut self.nodes[id as usize]
    }

    /// Asserts the type's invariants. Returns each block, with its group and whether it is free.
    #[cfg(any(test, feature = "audit"))]
    pub(crate) fn audit(&self) -> Vec<(Range<usize>, Group, bool)> {
        let above = |&id: &u32| Some(self.node(id).above).filter(|&id| id != NONE);
        let (mut all, mut gaps) = (Vec::new(), BTreeMap::new());
        for id in successors(Some(self.gaps[&0]), above) {
            let (node, low) = (self.node(id), self.node(self.node(id).below));
            let (range, group) = (node.start..node.end, node.group as Group);
            assert!(!range.is_empty() && (node.start == 0 || low.end == node.start));
            let can_merge =
                low.state == node.state && low.group == node.group && !node.starts_chunk;
            match node.state {
                State::Gap => {
                    assert!(gaps.insert(node.start, id).is_none() && low.state != State::Gap)
                }
                State::Free => {
                    assert!(!can_merge, "neighbours were not merged");
                    assert!(self.free_blocks(group, range.len()).any(|free| free.node == id));
                }
                State::Live | State::Raw => {
                    assert_eq!(
                        self.live_block_at(node.start, 0).map(|it| it.block),
                        Some(Block(id))
                    );
                    assert_eq!(
                        self.live_block_around(node.end - 1).map(|it| it.block),
                        Some(Block(id))
                    );
                }
                State::Used => {}
            }
            if node.state != State::Gap {
                all.push((range, group, node.state == State::Free));
            }
        }
        assert_eq!(self.gaps, gaps);
        let listed = (0..self.lists.len()).flat_map(|group| self.free_blocks(group, 0));
        assert_eq!(listed.count(), all.iter().filter(|block| block.2).count());
        all
    }
}
