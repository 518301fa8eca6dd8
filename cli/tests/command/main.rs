//! The command, as a user runs it.

mod common;
mod conf;
mod drivers;
mod generate;
mod log;
mod replay;
mod report;
mod spill;
mod verdicts;
