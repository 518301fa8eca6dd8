//! How far a stream has come.

use std::collections::VecDeque;
use std::sync::Arc;

use pageloom_hal::{Fence, Result, Stream, StreamBackend};

use crate::order::point::Marker;

/// A stream keeps at most this many fences.
const MOST_MARKERS: usize = 128;

/// A stream's life, cut into epochs by its markers. Epoch `n` is the work before marker `n`, and
/// epoch 0 is none. A later marker can stand in for an earlier one, so markers can be dropped.
pub(crate) struct Timeline<B: StreamBackend> {
    passed: u64,
    recorded: u64,
    /// In order, and the last is that of `recorded`. Only the last can be unfenced, so if one has
    /// passed, all before it have.
    markers: VecDeque<(u64, Marker<B>)>,
    unused: Vec<Arc<Fence<B>>>,
}

impl<B: StreamBackend> Timeline<B> {
    pub(crate) fn new() -> Self {
        Self { passed: 0, recorded: 0, markers: VecDeque::new(), unused: Vec::new() }
    }

    /// The epoch of the work that is queued now.
    #[inline]
    pub(crate) fn current(&self) -> u64 {
        self.recorded + 1
    }

    /// Whether `epoch` had passed at the last `poll`.
    pub(crate) fn has_passed(&self, epoch: u64) -> bool {
        epoch <= self.passed
    }

    /// The first marker that covers `epoch`, unless that has passed or not ended.
    pub(crate) fn marker(&self, epoch: u64) -> Option<&Marker<B>> {
        let index = self.markers.partition_point(|&(ends, _)| ends < epoch);
        self.markers.get(index).filter(|_| !self.has_passed(epoch)).map(|(_, marker)| marker)
    }

    /// The newest marker, unless it has passed.
    pub(crate) fn last_marker(&self) -> Option<&Marker<B>> {
        self.markers.back().map(|(_, marker)| marker)
    }

    /// Ends the current epoch with a fence on `stream`, and returns that epoch.
    pub(crate) fn record(&mut self, stream: &Stream<B>) -> u64 {
        if self.markers.len() >= MOST_MARKERS {
            self.make_room();
        }
        let marker = Marker::record(stream, self.unused.pop());
        self.push(marker)
    }

    /// Makes sure that a marker covers `epoch`, and a fence if `stream` may be used.
    pub(crate) fn close(&mut self, epoch: u64, stream: &Stream<B>, usable: bool) {
        let unfenced = matches!(self.markers.back(), Some((_, Marker::Unfenced(..))));
        if epoch > self.recorded {
            let marker = if usable {
                Marker::record(stream, self.unused.pop())
            } else {
                Marker::unfenced(stream.device())
            };
            self.push(marker);
        } else if unfenced && usable {
            // The marker stays if this fails too: someone may be synchronising the device for it.
            if let fence @ Marker::Fence(_) = Marker::record(stream, self.unused.pop()) {
                self.push(fence);
            }
        }
    }

    fn push(&mut self, marker: Marker<B>) -> u64 {
        if let Some((epoch, last @ Marker::Unfenced(..))) = self.markers.back() {
            if last.has_passed().unwrap_or(false) {
                self.passed = *epoch;
                self.markers.clear();
            }
            self.markers.pop_back();
        }
        self.recorded += 1;
        self.markers.push_back((self.recorded, marker));
        self.recorded
    }

    /// Asks the driver how far the stream has come, with few queries.
    pub(crate) fn poll(&mut self) -> Result<()> {
        let (mut passed, mut pending) = (0, self.markers.len());
        // An idle stream costs one query, and a stream that has not moved two.
        let mut guesses = [pending.saturating_sub(1), 0].into_iter();
        while passed < pending {
            let index = guesses.next().unwrap_or((passed + pending) / 2);
            if self.markers[index].1.has_passed()? {
                passed = index + 1;
            } else {
                pending = index;
            }
        }
        for (epoch, marker) in self.markers.drain(..passed) {
            self.passed = epoch;
            if let Marker::Fence(fence) = marker {
                self.unused.push(fence);
            }
        }
        Ok(())
    }

    /// Forgets the markers that have passed and, if the host is far ahead, every other one.
    #[cold]
    fn make_room(&mut self) {
        // A lost device shows at the next miss.
        let _ = self.poll();
        if self.markers.len() > MOST_MARKERS / 2 {
            let mut keep = self.markers.len().is_multiple_of(2);
            for entry in std::mem::take(&mut self.markers) {
                keep = !keep;
                match entry {
                    (_, Marker::Fence(fence)) if !keep => self.unused.push(fence),
                    entry => self.markers.push_back(entry),
                }
            }
        }
    }
}
