//! How far a stream has come.

use std::collections::VecDeque;

use pageloom_hal::{Result, StreamBackend};

use super::SyncPoint;
use super::capture_guard::MOST_FENCES;

/// A stream's work, divided into epochs by its sync points. Epoch `n` is the work before point `n`,
/// and epoch 0 is no work.
///
/// A free only notes the current epoch. The point that ends the epoch is recorded when a miss or a trim
/// needs to know, so a job whose requests all hit records none.
pub(crate) struct Timeline<B: StreamBackend> {
    completed: u64,
    ended: u64,
    /// In order, each with the epoch that it ends.
    points: VecDeque<(u64, SyncPoint<B>)>,
}

impl<B: StreamBackend> Timeline<B> {
    /// A timeline in which all epochs up to `epoch` are complete.
    pub(crate) fn after(epoch: u64) -> Self {
        Self { completed: epoch, ended: epoch, points: VecDeque::new() }
    }

    /// The epoch of the work that is queued now.
    #[inline]
    pub(crate) fn current(&self) -> u64 {
        self.ended + 1
    }

    /// Whether `epoch` was complete at the last [`poll`](Self::poll).
    pub(crate) fn is_complete(&self, epoch: u64) -> bool {
        epoch <= self.completed
    }

    /// The first point behind `epoch` that has a fence, or else the first of all. There is none if that epoch
    /// is complete, or has not ended.
    pub(crate) fn point(&self, epoch: u64) -> Option<&SyncPoint<B>> {
        let index = self.points.partition_point(|&(ends, _)| ends < epoch);
        let mut behind = self.points.range(index..).map(|(_, point)| point);
        let with_a_fence = behind.clone().find(|point| point.has_a_fence());
        with_a_fence.or(behind.next()).filter(|_| !self.is_complete(epoch))
    }

    /// The point behind all epochs that have ended, unless they are complete.
    pub(crate) fn last_point(&self) -> Option<&SyncPoint<B>> {
        self.point(self.ended)
    }

    /// Whether only a wait for the whole device can complete the last point.
    pub(crate) fn lacks_a_fence(&self) -> bool {
        self.last_point().is_some_and(|point| !point.has_a_fence())
    }

    pub(crate) fn end_epoch(&mut self, point: SyncPoint<B>) {
        self.ended += 1;
        self.points.truncate(MOST_FENCES - 1);
        self.points.push_back((self.ended, point));
    }

    /// Asks the driver how far the stream has come.
    pub(crate) fn poll(&mut self) -> Result<()> {
        // An idle stream costs one query.
        if let Some((_, last)) = self.points.back()
            && last.is_complete()?
        {
            self.completed = self.ended;
            self.points.clear();
        }
        while self.points.len() > 1 && self.points[0].1.is_complete()? {
            self.completed = self.points[0].0;
            self.points.pop_front();
        }
        Ok(())
    }
}
