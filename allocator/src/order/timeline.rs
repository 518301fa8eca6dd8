//! How far a stream has come.

use std::collections::VecDeque;
use std::sync::Arc;

use pageloom_hal::{Fence, Result, Stream, StreamBackend};

use super::{Gate, StreamPoint};

/// A stream keeps at most this many fences.
const MOST_POINTS: usize = 128;

/// A stream's life, cut into epochs by its points. Epoch `n` is the work before point `n`, and
/// epoch 0 is none. A later point can stand in for an earlier one, so points can be dropped.
pub(crate) struct Timeline<B: StreamBackend> {
    passed: u64,
    ended: u64,
    /// In order, and the last is that of `ended`. No fence follows a point without one, so if a
    /// point has passed, all before it have.
    points: VecDeque<(u64, StreamPoint<B>)>,
    spare_fences: Vec<Arc<Fence<B>>>,
    gate: Gate,
}

impl<B: StreamBackend> Timeline<B> {
    pub(crate) fn new(gate: Gate) -> Self {
        Self { passed: 0, ended: 0, points: VecDeque::new(), spare_fences: Vec::new(), gate }
    }

    /// Whether its fences cover the whole device. Only a miss or a trim records one then.
    #[inline]
    pub(crate) fn has_device_order(&self) -> bool {
        self.gate.has_device_order()
    }

    fn record(&mut self, stream: &Stream<B>) -> StreamPoint<B> {
        if self.has_device_order() {
            StreamPoint::record_device(stream.device(), self.spare_fences.pop())
        } else {
            StreamPoint::record(stream, self.spare_fences.pop())
        }
    }

    /// The epoch of the work that is queued now.
    #[inline]
    pub(crate) fn current(&self) -> u64 {
        self.ended + 1
    }

    /// The latest epoch that had passed at the last `poll`.
    pub(crate) fn passed(&self) -> u64 {
        self.passed
    }

    /// The latest epoch that has passed or has a fence behind it.
    pub(crate) fn fenced(&self) -> u64 {
        let last = self.points.iter().rfind(|(_, point)| point.fence().is_some());
        last.map_or(self.passed, |&(epoch, _)| epoch)
    }

    /// The first point that covers `epoch`, unless that epoch has passed or not ended.
    pub(crate) fn point(&self, epoch: u64) -> Option<&StreamPoint<B>> {
        let index = self.points.partition_point(|&(ends, _)| ends < epoch);
        self.points.get(index).filter(|_| epoch > self.passed).map(|(_, point)| point)
    }

    /// Ends the current epoch, with a fence if `stream` is `usable`, and returns that epoch.
    pub(crate) fn end_epoch(&mut self, stream: &Stream<B>, usable: bool) -> u64 {
        if self.points.len() >= MOST_POINTS {
            self.make_room();
        }
        let point = match usable {
            true => self.record(stream),
            false => StreamPoint::of_device(stream.device()),
        };
        self.push(point)
    }

    /// Makes sure that a point covers `epoch`, and a fence if `stream` is `usable`.
    pub(crate) fn cover(&mut self, epoch: u64, stream: &Stream<B>, usable: bool) {
        let is_waiting = |point: &StreamPoint<B>| {
            point.fence().is_none() && !point.has_passed().unwrap_or(false)
        };
        if epoch > self.ended {
            self.end_epoch(stream, usable);
        } else if usable
            && self.points.back().is_some_and(|(_, last)| is_waiting(last))
            // The old point stays if this fails too: someone may be synchronising the device for it.
            && let fence @ StreamPoint::Fence(_) = self.record(stream)
        {
            self.push(fence);
        }
    }

    fn push(&mut self, point: StreamPoint<B>) -> u64 {
        while let Some((epoch, last @ StreamPoint::Device(_))) = self.points.back() {
            if last.has_passed().unwrap_or(false) {
                self.passed = *epoch;
                self.points.clear();
            } else if point.synchronization() > last.synchronization() {
                // A synchronisation is under way that passes the old point, and not the new one.
                break;
            }
            self.points.pop_back();
        }
        self.ended += 1;
        self.points.push_back((self.ended, point));
        self.ended
    }

    /// Asks the driver how far the stream has come, with few queries.
    pub(crate) fn poll(&mut self) -> Result<()> {
        let (mut passed, mut waiting) = (0, self.points.len());
        // An idle stream costs one query, and a stream that has not moved two.
        let mut guesses = [waiting.saturating_sub(1), 0].into_iter();
        while passed < waiting {
            let index = guesses.next().unwrap_or((passed + waiting) / 2);
            if self.points[index].1.has_passed()? {
                passed = index + 1;
            } else {
                waiting = index;
            }
        }
        for (epoch, point) in self.points.drain(..passed) {
            self.passed = epoch;
            if let StreamPoint::Fence(fence) = point {
                self.spare_fences.push(fence);
            }
        }
        Ok(())
    }

    /// Forgets the points that have passed and, if the host is far ahead, every other one.
    #[cold]
    fn make_room(&mut self) {
        // A lost device shows at the next miss.
        let _ = self.poll();
        if self.points.len() > MOST_POINTS / 2 {
            let mut keep = self.points.len().is_multiple_of(2);
            for entry in std::mem::take(&mut self.points) {
                keep = !keep;
                match entry {
                    (_, StreamPoint::Fence(fence)) if !keep => self.spare_fences.push(fence),
                    entry => self.points.push_back(entry),
                }
            }
        }
    }
}
