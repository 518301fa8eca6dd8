//! The mirrors whose pages an importer keeps mapped between its imports, and the thread that obeys recalls.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::event::PollFlags;

use super::message::{Message, Socket};
use crate::base::{exit, lock_anyway};
use crate::socket::is_ready_within;

/// A mirror of any backend.
pub(super) trait KeptPages: Send + Sync {
    fn segment(&self) -> u64;
    /// Unmaps the pages in `offsets` that no import uses, and says whether the mirror still has a page.
    fn unmap_unused(&self, offsets: Range<usize>) -> bool;
}

/// The mirrors of one exporter. It has `None` if no recall can come, and then no page is kept.
#[derive(Default)]
pub(super) struct Kept(Mutex<Option<Vec<Arc<dyn KeptPages>>>>);

impl Kept {
    /// Starts the thread, and returns the end of its connection that the exporter is to get.
    pub(super) fn start(self: &Arc<Self>) -> Option<Socket> {
        let ((ours, theirs), this) = (Socket::pair().ok()?, Arc::clone(self));
        let mut mirrors = self.mirrors();
        exit::watch();
        std::thread::Builder::new()
            .name("pageloom-recall".into())
            .spawn(move || this.obey(&ours))
            .ok()?;
        *mirrors = Some(Vec::new());
        Some(theirs)
    }

    fn mirrors(&self) -> MutexGuard<'_, Option<Vec<Arc<dyn KeptPages>>>> {
        lock_anyway(&self.0)
    }

    /// Keeps `mirror` alive until its pages are recalled. Says whether a recall can still come.
    pub(super) fn keep(&self, mirror: Arc<dyn KeptPages>) -> bool {
        let Some(mirrors) = &mut *self.mirrors() else { return false };
        if !mirrors.iter().any(|known| Arc::ptr_eq(known, &mirror)) {
            mirrors.push(mirror);
        }
        true
    }

    fn obey(&self, recalls: &Socket) {
        loop {
            is_ready_within(recalls, PollFlags::IN, None);
            match recalls.receive() {
                Ok((Message::Recall { segment, offset, size }, _)) => {
                    let keeps_a_page = |mirror: &Arc<dyn KeptPages>| {
                        mirror.segment() != segment
                            || mirror.unmap_unused(offset..offset.saturating_add(size))
                    };
                    exit::unless_begun(|| {
                        self.mirrors().as_mut().map(|mirrors| mirrors.retain(keeps_a_page))
                    });
                }
                Ok((Message::Flush, _)) => _ = recalls.send(Message::Flush, None),
                _ => break,
            }
        }
        // The exporter has ended.
        exit::unless_begun(|| {
            let mirrors = self.mirrors().take();
            for mirror in mirrors.into_iter().flatten() {
                mirror.unmap_unused(0..usize::MAX);
            }
        });
    }
}
