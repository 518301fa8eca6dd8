//! `pageloom run --report`: the program's traces, and the report of one of them.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::Parser;
use nix::unistd::{AccessFlags, access, dup2_stdout};

use crate::failure::Failure;
use crate::{note, report};

/// Fails before the program starts if its report could not be written. A job may run for a day.
pub(super) fn check(page: &Path, words: &[OsString]) -> Result<(), Failure> {
    let refuse = |cause: String| Err(Failure::BadInput(cause));
    if std::env::var_os("PAGELOOM_TRACE").is_some_and(|path| !path.is_empty()) {
        return refuse("--report records a trace of its own: unset PAGELOOM_TRACE, or run `pageloom report` on that trace".into());
    }
    // A user who forgets the report's name passes the program's or the script's in its place.
    let is_a_program = page.is_file()
        && access(page, AccessFlags::X_OK).is_ok()
        && page.extension() != Some("html".as_ref());
    let is_given = words.iter().any(|word| report::is_same_file(page, Path::new(word)));
    if is_a_program || is_given || page.extension() == Some("py".as_ref()) {
        return refuse(format!(
            "--report would overwrite {}: give it the page's name, such as job.html",
            page.display()
        ));
    }
    let folder =
        page.parent().map(|parent| Path::new(".").join(parent)).filter(|folder| folder.is_dir());
    let is_writable = |folder: PathBuf| {
        access(if page.exists() { page } else { &folder }, AccessFlags::W_OK).is_ok()
    };
    if page.is_dir() || !folder.is_some_and(is_writable) {
        return refuse(format!("--report cannot write {}", page.display()));
    }
    Ok(())
}

/// Makes `command` record into `folder`. The page will show the name of `program`.
pub(super) fn ask_for(command: &mut Command, folder: &Path, program: &Path) {
    let name = program.file_stem().unwrap_or_default().to_string_lossy();
    let name: String =
        name.chars().take(60).map(|it| if it.is_alphanumeric() { it } else { '_' }).collect();
    command.env("PAGELOOM_TRACE", folder.join(name + ".csv")).env("_PAGELOOM_REPORT", "1");
}

pub(super) fn report(folder: &Path, page: &Path, has_failed: bool) -> Result<(), Failure> {
    let cannot_read = |error| Failure::Failed(format!("cannot read the program's trace: {error}"));
    let files =
        fs::read_dir(folder).map_err(cannot_read)?.filter_map(|entry| Some(entry.ok()?.path()));
    let traces: Vec<_> = files.filter(|path| path.extension() == Some("csv".as_ref())).collect();
    // After a request that ran out of memory, this file has the most that the process could have held.
    let room_of = |trace: &Path| {
        fs::read_to_string(trace.with_extension("room")).ok().filter(|room| !room.is_empty())
    };
    let rank = |trace: &&PathBuf| {
        (has_failed && room_of(trace).is_some(), trace.metadata().map_or(0, |file| file.len()))
    };
    let Some(trace) = traces.iter().max_by_key(rank) else {
        return Err(Failure::Failed(
            "no report, since the job allocated nothing on a device".into(),
        ));
    };
    if traces.len() > 1 {
        let which = if rank(&trace).0 { "one that ran out of memory" } else { "the busiest" };
        note(format_args!("of {} devices or processes, this is {which}", traces.len()));
    }
    let output = OsString::from_iter(["--output=".as_ref(), page.as_os_str()]);
    let mut arguments: Vec<OsString> = vec!["report".into(), trace.into(), output];
    if let Some(room) = room_of(trace) {
        arguments.push(format!("--memory={room}").into());
        if !has_failed {
            drop_failures(trace).map_err(cannot_read)?;
        }
    }
    // Standard output belongs to the program, so the verdict goes to standard error.
    dup2_stdout(io::stderr()).map_err(|error| Failure::Failed(error.to_string()))?;
    report::run(&Arguments::parse_from(arguments).options)
}

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: report::Options,
}

/// Removes the failed requests from the trace of a job that succeeded. Such a job did not need that memory, as in a
/// search for the largest batch size.
fn drop_failures(trace: &Path) -> io::Result<()> {
    let whole = BufReader::new(File::open(trace)?);
    fs::remove_file(trace)?;
    let mut kept = BufWriter::new(File::create(trace)?);
    for row in whole.lines() {
        let row = row?;
        if !row.contains("allocate failure") {
            writeln!(kept, "{row}")?;
        }
    }
    kept.flush()
}
