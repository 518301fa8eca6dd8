//! What the stand-in drivers share: the host backend's real pages and late work, a count of every
//! object, and faults on request.
//!
//! | variable | meaning | default |
//! |---|---|---|
//! | `STAND_IN_DEVICES` | how many devices there are, all peers | 2 |
//! | `STAND_IN_SHARED` | a file; processes that name the same one share their devices' memory | none |
//! | `STAND_IN_FIRST_UUID` | the UUID of device 0, as a number, which counts up from there | 0 |
//! | `STAND_IN_DEVICE_MIB` | the size of each | 65536 |
//! | `STAND_IN_HOST_MIB` | the room for host pages | no limit |
//! | `STAND_IN_ADDRESS_MIB` | the most addresses that can be reserved at once | no limit |
//! | `STAND_IN_LAG` | for how many further calls queued work waits, unless it is waited for | 200 |
//! | `STAND_IN_FAIL` | `NAME:SKIP:CODE`: that function returns `CODE` once, after `SKIP` calls | |
//! | `STAND_IN_QUIRK` | the name of a [`Quirk`] | |
//! | `STAND_IN_REPORT` | if set, the counts go to standard error at exit | |
//!
//! Each stand-in also exports the functions of [`control`].

pub mod control;
mod counts;
mod entry;
mod machine;
mod pages;
mod quirk;
mod settings;
mod table;

pub use counts::{Counted, misuse};
pub use entry::{Answer, Code, Out, guard, put};
pub use machine::{Fence, Machine, Stream};
pub use pages::{Mapping, Memory, Pages};
pub use quirk::Quirk;
pub use settings::Settings;
pub use table::Table;
