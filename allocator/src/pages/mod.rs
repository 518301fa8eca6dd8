//! An allocator's physical pages and addresses, and the driver calls that join them.
//!
//! `Space` and `Aliases` are records under the state lock. `Mapper` makes the calls, under the driver lock.

mod aliases;
mod host;
mod ledger;
mod mapper;
mod replace;
mod space;

pub(crate) use aliases::{Alias, Aliases};
pub(crate) use ledger::{Backing, Ledger};
pub(crate) use mapper::{Mapper, Page};
pub(crate) use space::{ALIASES, Space, Zone};
