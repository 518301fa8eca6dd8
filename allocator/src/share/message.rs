//! The messages between an importer and an exporter.
//!
//! ```text
//! importer                exporter
//! Hold      ------------> keeps the block for this importer
//!           <------------ Held, or Refused
//! Fetch     ------------> exports one page        (for each page that is not mapped yet)
//!           <------------ Page, or Refused
//! Opened    ------------> a sent ticket stops keeping the block
//! Release   ------------> stops keeping the block for this importer
//!
//! Watch     ------------> gets a second connection, for the next two
//!           <------------ Recall, for pages that the exporter has released
//!           <-----------> Flush, which the importer sends back
//! ```
//!
//! A *hold* is one import's claim on a block. The importer numbers its holds, and each answer repeats the
//! number. So a late answer to an interrupted import is not mistaken for the answer to another import.

use super::registry::Place;
use crate::socket::{self, Words};

pub(super) type Socket = socket::Socket<Message>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Message {
    /// `block` is the block's number for an in-place ticket, and 0 for any other.
    Hold {
        hold: u64,
        ticket: u64,
        block: u64,
    },
    Held {
        hold: u64,
        place: Place,
        stamps: Option<Stamps>,
    },
    /// Asks for the page around `offset` in the block's segment.
    Fetch {
        hold: u64,
        offset: usize,
    },
    /// The page's descriptor comes with it.
    Page {
        hold: u64,
        offset: usize,
        size: usize,
    },
    Refused {
        hold: u64,
        refusal: Refusal,
    },
    Opened {
        ticket: u64,
    },
    Release {
        hold: u64,
    },
    /// Its receiver sends it back after handling all earlier messages.
    Flush,
    /// One end of the second connection comes with it.
    Watch,
    /// The importer is to unmap the pages in this part of a segment, unless an import uses them.
    Recall {
        segment: u64,
        offset: usize,
        size: usize,
    },
}

/// Tells an importer whether the pages that it has kept are still those of a block. The stamps only ever grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamps {
    /// A page that was fetched before this may have been replaced.
    pub last_change: u64,
    pub now: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Gone,
    Asleep,
    OnHost,
    Failed,
}

impl Message {
    /// The hold that this message answers, if it is an answer.
    pub(super) fn answers(self) -> Option<u64> {
        match self {
            Self::Held { hold, .. } | Self::Page { hold, .. } | Self::Refused { hold, .. } => {
                Some(hold)
            }
            _ => None,
        }
    }
}

impl socket::Message for Message {
    fn encode(self) -> Words {
        let words: &[u64] = match self {
            Self::Hold { hold, ticket, block } => &[1, hold, ticket, block],
            Self::Held { hold, place: Place { segment, segment_size, offset, len }, stamps } => {
                let Stamps { last_change, now } =
                    stamps.unwrap_or(Stamps { last_change: 0, now: 0 });
                &[
                    2,
                    hold,
                    segment,
                    segment_size as u64,
                    offset as u64,
                    len as u64,
                    last_change,
                    now,
                ]
            }
            Self::Fetch { hold, offset } => &[3, hold, offset as u64],
            Self::Page { hold, offset, size } => &[4, hold, offset as u64, size as u64],
            Self::Refused { hold, refusal } => &[5, hold, refusal as u64],
            Self::Opened { ticket } => &[6, ticket],
            Self::Release { hold } => &[7, hold],
            Self::Flush => &[8],
            Self::Watch => &[9],
            Self::Recall { segment, offset, size } => &[10, segment, offset as u64, size as u64],
        };
        socket::padded(words)
    }

    fn decode(words: Words) -> Option<Self> {
        use Refusal::{Asleep, Failed, Gone, OnHost};
        Some(match words {
            [1, hold, ticket, block, ..] => Self::Hold { hold, ticket, block },
            [2, hold, segment, size, offset, len, last_change, now, ..] => {
                let (segment_size, offset, len) = (size as usize, offset as usize, len as usize);
                let stamps = (now > 0).then_some(Stamps { last_change, now });
                Self::Held { hold, place: Place { segment, segment_size, offset, len }, stamps }
            }
            [3, hold, offset, ..] => Self::Fetch { hold, offset: offset as usize },
            [4, hold, offset, size, ..] => {
                Self::Page { hold, offset: offset as usize, size: size as usize }
            }
            [5, hold, number, ..] => Self::Refused {
                hold,
                refusal: *[Gone, Asleep, OnHost, Failed].get(number as usize)?,
            },
            [6, ticket, ..] => Self::Opened { ticket },
            [7, hold, ..] => Self::Release { hold },
            [8, ..] => Self::Flush,
            [9, ..] => Self::Watch,
            [10, segment, offset, size, ..] => {
                Self::Recall { segment, offset: offset as usize, size: size as usize }
            }
            _ => return None,
        })
    }
}
