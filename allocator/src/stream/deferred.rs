//! Freed memory that is still in use: by other streams, by importers, or by a pool's graphs.

use std::collections::VecDeque;

use pageloom_hal::{Result, StreamBackend};

use super::SyncPoint;

/// Entries are in order of age, except that `pop_complete` can send one to the end.
pub(crate) struct Deferred<T, B: StreamBackend>(VecDeque<Entry<T, B>>);

pub(crate) struct Entry<T, B: StreamBackend> {
    pub item: T,
    /// Those that have not been seen to be complete.
    pub points: Vec<SyncPoint<B>>,
}

impl<T, B: StreamBackend> Entry<T, B> {
    pub(crate) fn is_complete(&mut self) -> Result<bool> {
        while let Some(point) = self.points.first() {
            if !point.is_complete()? {
                return Ok(false);
            }
            self.points.swap_remove(0);
        }
        Ok(true)
    }
}

impl<T, B: StreamBackend> Deferred<T, B> {
    pub(crate) fn new() -> Self {
        Self(VecDeque::new())
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &Entry<T, B>> {
        self.0.iter()
    }

    /// The points of each `wanted` entry that a wait can complete, the oldest entry first.
    pub(crate) fn points(
        &self,
        wanted: impl Fn(&T) -> bool,
    ) -> impl Iterator<Item = &[SyncPoint<B>]> {
        let points = self.iter().filter(move |it| wanted(&it.item)).map(|it| &it.points[..]);
        points.filter(|points| !points.iter().any(SyncPoint::is_open))
    }

    pub(crate) fn push(&mut self, item: T, points: Vec<SyncPoint<B>>) {
        self.0.push_back(Entry { item, points });
    }

    /// Takes the first entry if it is complete. A lost device shows at the next miss.
    pub(crate) fn pop_complete(&mut self) -> Option<T> {
        let first = self.0.front_mut()?;
        if first.is_complete().unwrap_or(false) {
            return self.0.pop_front().map(|entry| entry.item);
        }
        if first.points.iter().any(|point| matches!(point, SyncPoint::Device(_))) {
            // That point may not complete for hours, and fences would pile up behind it.
            self.0.rotate_left(1);
        }
        None
    }

    /// Takes the first entry that is `wanted`, complete or not.
    pub(crate) fn take_first(&mut self, wanted: impl FnMut(&mut Entry<T, B>) -> bool) -> Option<T> {
        let index = self.0.iter_mut().position(wanted)?;
        self.0.remove(index).map(|entry| entry.item)
    }

    /// Takes all entries that are `wanted`, complete or not.
    pub(crate) fn take_all(&mut self, mut wanted: impl FnMut(&mut Entry<T, B>) -> bool) -> Vec<T> {
        let mut taken = Vec::new();
        for _ in 0..self.0.len() {
            if wanted(&mut self.0[0]) {
                taken.extend(self.0.pop_front().map(|entry| entry.item));
            } else {
                self.0.rotate_left(1);
            }
        }
        taken
    }

    /// Takes all entries that are `wanted` and complete. After an error, it leaves the rest.
    pub(crate) fn take_complete(&mut self, wanted: impl Fn(&T) -> bool) -> (Vec<T>, Result<()>) {
        let mut result = Ok(());
        let complete = self.take_all(|entry| {
            result.is_ok()
                && wanted(&entry.item)
                && entry.is_complete().map_err(|error| result = Err(error)).unwrap_or(false)
        });
        (complete, result)
    }
}
