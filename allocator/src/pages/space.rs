//! The reserved addresses that nothing is mapped at.

use std::ops::Range;

use rangemap::RangeSet;

use crate::policy::HEAP_COUNT;

/// What a segment is for: a heap's number, or `ALIASES`. Pages of one heap lie together, so that their
/// free blocks merge.
pub(crate) type Zone = usize;
pub(crate) const ALIASES: Zone = HEAP_COUNT;

#[derive(Default)]
pub(crate) struct Space {
    /// The usable addresses of each segment, in order of age.
    segments: Vec<(Zone, Range<usize>)>,
    vacant: RangeSet<usize>,
    /// Addresses that would be vacant, but that the driver has refused to unmap.
    stuck: Vec<Range<usize>>,
    /// The end of the addresses that `find_fresh` has returned last.
    last_fresh: usize,
}

impl Space {
    pub(crate) fn add_segment(&mut self, zone: Zone, usable: Range<usize>) {
        self.vacant.insert(usable.clone());
        self.segments.push((zone, usable));
    }

    /// Takes out the segments that are wholly vacant.
    pub(crate) fn take_vacant_segments(&mut self) -> Vec<Range<usize>> {
        let is_vacant = |usable: &Range<usize>| self.vacant.get(&usable.start) == Some(usable);
        let unused = self.segments.extract_if(.., |(_, usable)| is_vacant(usable));
        let unused: Vec<_> = unused.map(|(_, usable)| usable).collect();
        for usable in &unused {
            self.vacant.remove(usable.clone());
        }
        unused
    }

    /// The vacant ranges in the segments of `zone`, or in all segments. The oldest segment comes first,
    /// so that a replay does not depend on where the driver has put each.
    pub(crate) fn holes(&self, zone: Option<Zone>) -> impl Iterator<Item = &Range<usize>> {
        let segments = self.segments.iter().filter(move |(of, _)| zone.is_none_or(|it| it == *of));
        segments.flat_map(|(_, usable)| self.vacant.overlapping(usable))
    }

    /// The first `size` vacant bytes at a multiple of `alignment`.
    pub(crate) fn find(
        &self,
        zone: Option<Zone>,
        size: usize,
        alignment: usize,
    ) -> Option<Range<usize>> {
        self.find_from(0, zone, size, alignment)
    }

    /// As `find`, but it goes round the segments, so that addresses are used again as late as possible.
    pub(crate) fn find_fresh(
        &mut self,
        zone: Option<Zone>,
        size: usize,
        alignment: usize,
    ) -> Option<Range<usize>> {
        let later = self.find_from(self.last_fresh, zone, size, alignment);
        let found = later.or_else(|| self.find(zone, size, alignment))?;
        self.last_fresh = found.end;
        Some(found)
    }

    fn find_from(
        &self,
        from: usize,
        zone: Option<Zone>,
        size: usize,
        alignment: usize,
    ) -> Option<Range<usize>> {
        self.holes(zone).find_map(|hole| {
            let start = hole.start.max(from).next_multiple_of(alignment);
            (start + size <= hole.end).then_some(start..start + size)
        })
    }

    /// Keeps new pages off the addresses that are `stuck` now, and lets them use those that no longer are.
    pub(crate) fn set_stuck(&mut self, stuck: impl Iterator<Item = Range<usize>>) {
        self.vacant.extend(self.stuck.drain(..));
        self.stuck.extend(stuck.filter(|range| self.vacant.contains(&range.start)));
        for range in &self.stuck {
            self.vacant.remove(range.clone());
        }
    }

    pub(crate) fn occupy(&mut self, range: Range<usize>) {
        self.vacant.remove(range);
    }

    pub(crate) fn vacate(&mut self, range: Range<usize>) {
        self.vacant.insert(range);
    }

    pub(crate) fn segments(&self) -> impl Iterator<Item = &Range<usize>> {
        self.segments.iter().map(|(_, usable)| usable)
    }
}
