//! `libpageloom.so`, in the form of a program so that `cargo install` puts it beside the command. `build.rs` links
//! it as a library, and `pageloom run` loads it into other programs. It cannot be run.

#![no_main]

use pageloom_abi as _;
