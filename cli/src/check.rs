//! `pageloom check`

use clap::Args;
use pageloom::Device;
use pageloom::backends::Choice;
use pageloom::hal::Bytes;
use pageloom_hal::conformance::{Outcome, cases};

use crate::failure::Failure;
use crate::{note, print};

#[derive(Args)]
pub struct Options {
    /// auto, or a name from `pageloom devices` [default: $PAGELOOM_BACKEND, or auto]
    #[arg(long, value_name = "B")]
    backend: Option<String>,

    /// The backend's device to use
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: u32,
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let choice = options.backend.as_deref().map_or_else(Choice::from_env, Choice::named);
    let choice = choice.map_err(Failure::in_setup)?;
    if !choice.passed_over.is_empty() {
        note(format_args!("chose the backend {choice}"));
    }
    let device = Device::open(choice.backend, options.device).map_err(Failure::in_setup)?;

    let (mut passed, mut skipped, mut failed) = (0, 0, Vec::new());
    for case in cases() {
        let name = case.name();
        match case.run(&device) {
            Outcome::Passed => {
                passed += 1;
                print(format_args!("passed   {name}"))
            }
            Outcome::Skipped(reason) => {
                skipped += 1;
                print(format_args!("skipped  {name}: {reason}"))
            }
            Outcome::Failed(why) => {
                failed.push(name);
                print(format_args!("FAILED   {name}: {why}"))
            }
        }?;
    }
    print(format_args!(
        "\npageloom {} on {device} ({}, {}): {passed} passed, {} failed, {skipped} skipped",
        env!("CARGO_PKG_VERSION"),
        device.name(),
        Bytes(device.total_bytes()),
        failed.len(),
    ))?;
    match &failed[..] {
        [] => Ok(()),
        failed => Err(Failure::Failed(format!("{device} fails {}", failed.join(", ")))),
    }
}
