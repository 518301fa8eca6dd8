//! The exporter's record of the pages that one importer may have kept mapped.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Weak;
use std::time::Instant;

use rangemap::RangeMap;
use rustix::event::PollFlags;

use super::message::{Message, Socket, Stamps};
use crate::base::ResourceId;
use crate::socket::is_ready_within;

pub(super) struct Lent {
    /// The importer's second connection.
    recalls: Socket,
    /// By the page's identity, its segment and its offset. A page that has moved is here with each of its addresses.
    pages: HashMap<(usize, u64, usize), Page>,
    /// The identity of the page that was last seen at each address, and since when.
    latest: RangeMap<usize, (usize, u64)>,
    /// A recall was sent since the importer last confirmed them all.
    has_recalled: bool,
}

struct Page {
    size: usize,
    lifetime: Weak<()>,
}

impl Lent {
    pub(super) fn new(recalls: Socket) -> Self {
        Self { recalls, pages: HashMap::new(), latest: RangeMap::new(), has_recalled: false }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    /// Notes the pages of a block that is being held. Returns `None` if it has none that the importer may keep.
    pub(super) fn add(
        &mut self,
        segment: u64,
        pages: Vec<(Range<usize>, Weak<()>)>,
    ) -> Option<Stamps> {
        let (now, mut last_change) = (ResourceId::unique().number(), None);
        for (range, lifetime) in pages {
            let (identity, start) = (lifetime.as_ptr().addr(), segment as usize + range.start);
            let addresses = start..start + range.len();
            let stamp = match self.latest.get_key_value(&start) {
                Some((known, &(seen, since))) if *known == addresses && seen == identity => since,
                _ => now,
            };
            self.latest.insert(addresses, (identity, stamp));
            self.pages
                .insert((identity, segment, range.start), Page { size: range.len(), lifetime });
            last_change = last_change.max(Some(stamp));
        }
        last_change.map(|last_change| Stamps { last_change, now })
    }

    /// Recalls the pages that were released, and says whether the connection had room for all those messages.
    pub(super) fn recall_the_released(&mut self) -> bool {
        let mut has_room = true;
        self.pages.retain(|&(_, segment, offset), &mut Page { size, ref lifetime }| {
            if !has_room || lifetime.strong_count() > 0 {
                return true;
            }
            self.has_recalled = true;
            // A later page can get this one's identity.
            self.latest.remove(segment as usize + offset..segment as usize + offset + size);
            // An importer that has closed the connection keeps nothing.
            has_room =
                self.recalls.send(Message::Recall { segment, offset, size }, None).unwrap_or(true);
            !has_room
        });
        has_room
    }

    /// Recalls the pages that were released, and waits until the importer has unmapped them, or until `deadline`.
    pub(super) fn flush(&mut self, deadline: Instant) {
        let is_ready = |recalls: &Socket, events| {
            is_ready_within(
                recalls,
                events,
                Some(deadline.saturating_duration_since(Instant::now())),
            )
        };
        while !self.recall_the_released() {
            if !is_ready(&self.recalls, PollFlags::OUT) {
                return;
            }
        }
        if !std::mem::take(&mut self.has_recalled) {
            return;
        }
        // An importer that was stopped may have answered an earlier flush late.
        while self.recalls.is_ready() && self.recalls.receive().is_ok() {}
        if is_ready(&self.recalls, PollFlags::OUT)
            && self.recalls.send(Message::Flush, None).is_ok()
        {
            is_ready(&self.recalls, PollFlags::IN);
        }
    }
}
