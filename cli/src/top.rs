//! `pageloom top`

use std::fs;

use clap::Args;
use pageloom::hal::Bytes;
use pageloom::neighbours::{self, Process, Role};
use serde_json::json;

use crate::failure::Failure;
use crate::print;

#[derive(Args)]
pub struct Options {
    /// Print a JSON list, with an object for each process on each device
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let all = neighbours::processes();
    if options.json {
        return print(serde_json::Value::from_iter(all.iter().map(as_json)));
    }
    if all.is_empty() {
        return print("No process of this user has Pageloom on a device.");
    }
    for of_a_device in
        all.chunk_by(|one, other| (&one.backend, one.device) == (&other.backend, other.device))
    {
        print(format_args!("{} device {:032x}", of_a_device[0].backend, of_a_device[0].device))?;
        print_row(
            ["process", "program", "live", "idle", "on the host", "state"].map(String::from),
        )?;
        for process in of_a_device {
            let bytes = |bytes| {
                if process.role == Role::Silent { "?".into() } else { Bytes(bytes).to_string() }
            };
            let (id, program) =
                (process.id.to_string(), program(process).escape_debug().to_string());
            print_row([
                id,
                program,
                bytes(process.live_bytes),
                bytes(process.idle_bytes),
                bytes(process.host_bytes),
                state(process).into(),
            ])?;
        }
    }
    Ok(())
}

fn print_row([id, program, live, idle, host, state]: [String; 6]) -> Result<(), Failure> {
    print(format_args!("{id:>9}  {program:<15} {live:>11} {idle:>11} {host:>12}  {state}"))
}

fn as_json(process: &Process) -> serde_json::Value {
    let bytes = |bytes: usize| (process.role != Role::Silent).then_some(bytes);
    json!({
        "backend": process.backend,
        "device": format!("{:032x}", process.device),
        "process": process.id,
        "program": program(process),
        "live_bytes": bytes(process.live_bytes),
        "idle_bytes": bytes(process.idle_bytes),
        "host_bytes": bytes(process.host_bytes),
        "state": state(process),
    })
}

fn program(process: &Process) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{}/comm", process.id)).unwrap_or_default())
        .trim_end()
        .into()
}

fn state(process: &Process) -> &'static str {
    match process.role {
        Role::TakesNoTurns => "takes no turns",
        Role::InATurn => "in a turn",
        Role::Waiting => "waiting",
        Role::BetweenTurns => "between turns",
        _ => "does not answer",
    }
}
