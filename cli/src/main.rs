//! The `pageloom` command.

mod check;
mod devices;
mod failure;
mod replay;
mod size;
mod trace;

use std::io::{self, Write};
use std::process::ExitCode;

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
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Devices => devices::run(),
        Command::Check(options) => check::run(&options),
        Command::Replay(options) => replay::run(&options),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            note(&failure);
            failure.exit_code()
        }
    }
}

/// Prints a result. A reader that has gone, as `head` does, is no failure.
fn print(text: impl std::fmt::Display) -> Result<(), Failure> {
    match writeln!(io::stdout(), "{text}") {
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
