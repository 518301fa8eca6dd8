//! The `pageloom` command, as a function, since the Python wheel has the command too.

mod check;
mod conf;
mod devices;
mod failure;
mod generate;
mod progress;
mod replay;
mod report;
#[cfg(feature = "run")]
mod run;
mod size;
mod top;
mod trace;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::Parser;

use failure::Failure;

/// GPU virtual memory on any vendor's device.
#[derive(Parser)]
#[command(
    name = "pageloom",
    version,
    after_help = "Exit status: 0 done, 1 out of memory or a failed check, 2 bad input."
)]
enum Command {
    /// List each backend with its devices, or why it is not available
    Devices,
    /// Run the conformance suite on a device, and sum it up in one line
    Check(check::Options),
    /// Replay a trace of allocations, and report the memory and the time that it takes
    Replay(replay::Options),
    /// Tell whether a job would fit under PyTorch's allocators and under Pageloom; it needs no GPU
    Report(report::Options),
    /// Write a made-up trace that is hard on an allocator, to standard output
    Generate(generate::Options),
    /// Show this user's processes on each device: their live, idle and host bytes, and whose turn it is
    Top(top::Options),
    /// Run a program, with Pageloom serving its calls of cuMemAllocAsync
    #[cfg(feature = "run")]
    Run(run::Options),
}

/// Runs the command, and returns its exit status. The first argument is the program's name. After
/// `--help` or a bad argument, it ends the process itself.
pub fn run(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let result = match Command::parse_from(arguments) {
        Command::Devices => devices::run(),
        Command::Check(options) => check::run(&options),
        Command::Replay(options) => replay::run(&options),
        Command::Report(options) => report::run(&options),
        Command::Generate(options) => generate::run(&options),
        Command::Top(options) => top::run(&options),
        #[cfg(feature = "run")]
        Command::Run(options) => match run::run(&options) {
            Ok(status) => return status,
            Err(failure) => Err(failure),
        },
    };
    match result {
        Ok(()) => 0,
        Err(failure) => {
            note(&failure);
            failure.exit_code()
        }
    }
}

/// Prints a result.
fn print(text: impl std::fmt::Display) -> Result<(), Failure> {
    ended_output(writeln!(io::stdout(), "{text}"))
}

/// A reader of standard output that has gone, as `head` does, is no failure.
fn ended_output(written: io::Result<()>) -> Result<(), Failure> {
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::Failed(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Prints what is not the result.
fn note(text: impl std::fmt::Display) {
    // There is nowhere left to report a failure of this.
    let _ = writeln!(io::stderr(), "pageloom: {text}");
}
