//! The queue of frees that take effect when streams have passed them.

use std::collections::VecDeque;

use pageloom_hal::{Result, Stream, StreamBackend};

use crate::order::point::Marker;

/// Oldest first.
pub(crate) struct Deferred<T, B: StreamBackend>(VecDeque<Entry<T, B>>);

pub(crate) struct Entry<T, B: StreamBackend> {
    pub item: T,
    /// One for each stream that has not been seen to pass the free.
    pub markers: Vec<Marker<B>>,
}

impl<T, B: StreamBackend> Entry<T, B> {
    /// Afterwards the first marker, which a host waits for next, is one that had not passed.
    pub(crate) fn has_passed(&mut self) -> Result<bool> {
        while let Some(marker) = self.markers.first() {
            if !marker.has_passed()? {
                return Ok(false);
            }
            self.markers.swap_remove(0);
        }
        Ok(true)
    }
}

impl<T, B: StreamBackend> Deferred<T, B> {
    pub(crate) fn new() -> Self {
        Self(VecDeque::new())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Entry<T, B>> {
        self.0.iter()
    }

    pub(crate) fn push(&mut self, item: T, markers: Vec<Marker<B>>) {
        self.0.push_back(Entry { item, markers });
    }

    /// Takes the oldest if it has passed. A lost device shows elsewhere.
    pub(crate) fn pop_passed(&mut self) -> Option<T> {
        let passed = self.0.front_mut()?.has_passed().unwrap_or(false);
        passed.then(|| self.0.pop_front()).flatten().map(|entry| entry.item)
    }

    /// Takes the oldest that is `wanted`, passed or not.
    pub(crate) fn take_first(
        &mut self,
        wanted: impl FnMut(&mut Entry<T, B>) -> bool,
    ) -> Option<Entry<T, B>> {
        let index = self.0.iter_mut().position(wanted)?;
        self.0.remove(index)
    }

    /// Takes all that are `wanted`, passed or not.
    pub(crate) fn take_all(&mut self, wanted: impl Fn(&T) -> bool) -> Vec<T> {
        let taken: VecDeque<_>;
        (taken, self.0) = self.0.drain(..).partition(|entry| wanted(&entry.item));
        taken.into_iter().map(|entry| entry.item).collect()
    }

    /// Takes all that are `wanted` and have passed. After an error, it leaves the rest. `in_use` is
    /// a stream that is known to be alive.
    pub(crate) fn take_passed(
        &mut self,
        in_use: Option<&Stream<B>>,
        wanted: impl Fn(&T) -> bool,
    ) -> (Vec<T>, Result<()>) {
        let (mut passed, mut result) = (Vec::new(), Ok(()));
        for _ in 0..self.0.len() {
            self.0[0].markers.iter_mut().for_each(|marker| marker.retry(in_use));
            let has_passed = result.is_ok()
                && wanted(&self.0[0].item)
                && self.0[0].has_passed().unwrap_or_else(|error| {
                    result = Err(error);
                    false
                });
            match has_passed {
                true => passed.extend(self.0.pop_front().map(|entry| entry.item)),
                false => self.0.rotate_left(1),
            }
        }
        (passed, result)
    }
}
