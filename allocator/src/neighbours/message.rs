//! The messages between neighbours. Each connection carries one question.
//!
//! ```text
//! Look         ------------>
//!              <------------ Status
//! ReleaseIdle  ------------>
//! or SwapOut   <------------ Gave, for each batch of pages
//!              <------------ End
//! ```

use std::time::Duration;

use super::Figures;
use crate::socket::{self, Words, padded};

pub(super) type Socket = socket::Socket<Message>;

/// Starts the name of each socket. Processes whose messages differ must not meet, so raise its number when a message changes.
pub(super) const NAME: &str = "neighbour1-";

#[derive(Clone, Copy, Debug)]
pub(super) enum Message {
    Look(Purpose),
    Status(Status),
    ReleaseIdle(usize),
    SwapOut(usize),
    Gave(usize),
    End(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The asker only shows the answer.
    Show,
    /// The asker may count on the memory that it is told of.
    Plan,
    /// As `Plan`, and the asker has had to wait.
    Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Done,
    HostIsFull,
    Failed,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Status {
    pub figures: Figures,
    pub is_in_a_turn: bool,
    /// When its last turn ended, if it has had one.
    pub idle_since: Option<Time>,
    /// When it began to wait: for a turn, or for memory within one.
    pub waiting_since: Option<Time>,
}

/// A time of the machine's monotonic clock, which all of its processes can compare.
pub(super) type Time = Duration;

pub(super) fn now() -> Time {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}

impl socket::Message for Message {
    fn encode(self) -> Words {
        let word = |time: Option<Time>| time.map_or(0, |time| time.as_nanos() as u64);
        match self {
            Self::Look(purpose) => padded(&[1, purpose as u64]),
            Self::Status(Status {
                figures: Figures { live, idle, host, movable, swapped, claimed },
                is_in_a_turn,
                idle_since,
                waiting_since,
            }) => {
                let [live, idle, host, movable, swapped, claimed] =
                    [live, idle, host, movable, swapped, claimed].map(|bytes| bytes as u64);
                [
                    2,
                    live,
                    idle,
                    host,
                    movable,
                    swapped,
                    claimed,
                    is_in_a_turn.into(),
                    word(idle_since),
                    word(waiting_since),
                ]
            }
            Self::ReleaseIdle(bytes) => padded(&[3, bytes as u64]),
            Self::SwapOut(bytes) => padded(&[4, bytes as u64]),
            Self::Gave(bytes) => padded(&[5, bytes as u64]),
            Self::End(ending) => padded(&[6, ending as u64]),
        }
    }

    fn decode(words: Words) -> Option<Self> {
        let time = |word| (word > 0).then(|| Duration::from_nanos(word));
        Some(match words.map(|word| word as usize) {
            [1, number, ..] => {
                Self::Look(*[Purpose::Show, Purpose::Plan, Purpose::Wait].get(number)?)
            }
            [2, live, idle, host, movable, swapped, claimed, is_in_a_turn, ..] => {
                Self::Status(Status {
                    figures: Figures { live, idle, host, movable, swapped, claimed },
                    is_in_a_turn: is_in_a_turn != 0,
                    idle_since: time(words[8]),
                    waiting_since: time(words[9]),
                })
            }
            [3, bytes, ..] => Self::ReleaseIdle(bytes),
            [4, bytes, ..] => Self::SwapOut(bytes),
            [5, bytes, ..] => Self::Gave(bytes),
            [6, number, ..] => {
                Self::End(*[Ending::Done, Ending::HostIsFull, Ending::Failed].get(number)?)
            }
            _ => return None,
        })
    }
}
