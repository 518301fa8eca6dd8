//! `pageloom check`

mod replays;
mod timing;

use std::fmt::Display;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use pageloom::Device;
use pageloom::backends::Choice;
use pageloom::hal::Bytes;
use pageloom_hal::conformance::{Outcome, cases};

use crate::failure::Failure;
use crate::{devices, note, print};

const USUAL_FILE: &str = "pageloom-check.txt";

#[derive(Args)]
pub struct Options {
    /// auto, or a name from `pageloom devices` [default: $PAGELOOM_BACKEND, or auto]
    #[arg(long, value_name = "B")]
    backend: Option<String>,

    /// The backend's device to use
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: u32,

    /// Also run verified replays under a cap, time each driver call, and write all of it to a file
    #[arg(long)]
    full: bool,

    /// The file that --full writes [default: pageloom-check.txt]
    #[arg(long, short, value_name = "FILE", requires = "full")]
    output: Option<PathBuf>,
}

/// The results so far. Each line is written at once, so the file shows how far a run got if a driver ends it.
#[derive(Default)]
struct Log {
    file: Option<(File, PathBuf)>,
    passed: usize,
    skipped: usize,
    failed: Vec<&'static str>,
}

impl Log {
    fn say(&mut self, text: impl Display) -> Result<(), Failure> {
        if let Some((file, path)) = &mut self.file {
            writeln!(file, "{text}").map_err(|error| {
                Failure::Failed(format!("cannot write {}: {error}", path.display()))
            })?;
        }
        print(text)
    }

    fn add(&mut self, name: &'static str, outcome: Outcome) -> Result<(), Failure> {
        match outcome {
            Outcome::Passed => {
                self.passed += 1;
                self.say(format_args!("passed   {name}"))
            }
            Outcome::Skipped(reason) => {
                self.skipped += 1;
                self.say(format_args!("skipped  {name}: {reason}"))
            }
            Outcome::Failed(why) => {
                self.failed.push(name);
                self.say(format_args!("FAILED   {name}: {why}"))
            }
        }
    }
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let choice = options.backend.as_deref().map_or_else(Choice::from_env, Choice::named);
    let choice = choice.map_err(Failure::in_setup)?;
    if !choice.passed_over.is_empty() {
        note(format_args!("chose the backend {choice}"));
    }
    let device =
        pageloom::open_device_of(choice.backend, options.device).map_err(Failure::in_setup)?;

    let mut log = Log::default();
    if options.full {
        let path = options.output.clone().unwrap_or(USUAL_FILE.into());
        let file = File::create(&path).map_err(|error| {
            Failure::BadInput(format!("cannot write {}: {error}", path.display()))
        })?;
        log.file = Some((file, path));
        let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        log.say(format_args!("Linux {} on {}", kernel.trim(), std::env::consts::ARCH))?;
        log.say(format_args!("{device}: {}\n", devices::describe(&device)?))?;
    }
    if let Some(outcome) = missing_virtual_memory(&device)? {
        log.add("virtual_memory_works", outcome)?;
    }
    for case in cases() {
        log.add(case.name(), case.run(&device))?;
    }
    if options.full {
        replays::run(&device, &mut log)?;
        timing::run(&device, &mut log)?;
    }
    let (passed, failed, skipped) = (log.passed, log.failed.len(), log.skipped);
    let driver = device.driver()?.version.map_or(String::new(), |version| format!(", {version}"));
    log.say(format_args!(
        "\npageloom {} on {device} ({}, {}{driver}): {passed} passed, {failed} failed, {skipped} skipped",
        env!("CARGO_PKG_VERSION"),
        device.name(),
        Bytes(device.total_bytes()),
    ))?;
    if let Some((_, path)) = &log.file {
        note(format_args!("wrote {}, which you can attach to a report", path.display()));
    }
    match &log.failed[..] {
        [] => Ok(()),
        failed => Err(Failure::Failed(format!("{device} fails {}", failed.join(", ")))),
    }
}

/// For a device without virtual memory. It is a failure only if the backend had expected virtual memory to work.
fn missing_virtual_memory(device: &Device) -> Result<Option<Outcome>, Failure> {
    let Some(reason) = device.why_no_virtual_memory() else { return Ok(None) };
    let claims = pageloom::hal::Backend::open(device.backend(), device.index())?.capabilities;
    Ok(Some(if claims.virtual_memory {
        Outcome::Failed(reason.into())
    } else {
        Outcome::Skipped(reason.into())
    }))
}
