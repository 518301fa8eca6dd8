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
//! ```
//!
//! A *hold* is one import's claim on a block. The importer numbers its holds, and each answer repeats the
//! number. So a late answer to an interrupted import is not mistaken for the answer to another import.

use super::registry::Place;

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
    /// The exporter sends this to its own thread, which sends it back after reading all earlier messages.
    Flush,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Gone,
    Asleep,
    OnHost,
    Failed,
}

pub(super) type Words = [[u8; 8]; 6];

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

    pub(super) fn encode(self) -> Words {
        let words = match self {
            Self::Hold { hold, ticket, block } => [1, hold, ticket, block, 0, 0],
            Self::Held { hold, place: Place { segment, segment_size, offset, len } } => {
                [2, hold, segment, segment_size as u64, offset as u64, len as u64]
            }
            Self::Fetch { hold, offset } => [3, hold, offset as u64, 0, 0, 0],
            Self::Page { hold, offset, size } => [4, hold, offset as u64, size as u64, 0, 0],
            Self::Refused { hold, refusal } => [5, hold, refusal as u64, 0, 0, 0],
            Self::Opened { ticket } => [6, ticket, 0, 0, 0, 0],
            Self::Release { hold } => [7, hold, 0, 0, 0, 0],
            Self::Flush => [8, 0, 0, 0, 0, 0],
        };
        words.map(u64::to_le_bytes)
    }

    pub(super) fn decode(words: Words) -> Option<Self> {
        use Refusal::{Asleep, Failed, Gone, OnHost};
        Some(match words.map(u64::from_le_bytes) {
            [1, hold, ticket, block, ..] => Self::Hold { hold, ticket, block },
            [2, hold, segment, size, offset, len] => {
                let (segment_size, offset, len) = (size as usize, offset as usize, len as usize);
                Self::Held { hold, place: Place { segment, segment_size, offset, len } }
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
            _ => return None,
        })
    }
}
