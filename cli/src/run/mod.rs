//! `pageloom run`

mod child;
mod recording;
mod shim;

use std::env;
use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::Args;

use crate::failure::Failure;
use crate::note;

#[derive(Args)]
pub struct Options {
    /// Record the program, and write its report to HTML when it ends, even if it runs out of memory
    #[arg(long, value_name = "HTML")]
    report: Option<PathBuf>,

    /// For the Python package: the program is Python, with the package's import hook. NAME is its script.
    #[arg(long, value_name = "NAME", hide = true)]
    python: Option<OsString>,

    /// For the Python package: leave CUDA's own calls to the driver.
    #[arg(long, hide = true)]
    without_cuda: bool,

    /// The program, and its arguments. The settings come from $PAGELOOM_CONF
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    words: Vec<OsString>,
}

/// Returns the program's exit status.
pub fn run(Options { report, python, without_cuda, words }: &Options) -> Result<u8, Failure> {
    let settings = env::var_os("PAGELOOM_CONF").unwrap_or_default();
    pageloom::check_settings(&settings.to_string_lossy())
        .map_err(|error| Failure::in_setup(error).context("PAGELOOM_CONF"))?;
    if let Some(page) = report {
        recording::check(page, words)?;
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    let is_served = match (!without_cuda).then(|| shim::put_under(&mut command)) {
        // The import hook serves such a job's frameworks without the shim.
        Some(Err(failure)) if python.is_some() => {
            note(failure.context("CUDA's own allocation calls go to the driver"));
            false
        }
        Some(is_served) => is_served?,
        None => false,
    };
    if is_served {
        choose_stream_order(&mut command);
    }
    let cannot_run =
        |error| Failure::BadInput(format!("cannot run {}: {error}", words[0].display()));
    if python.is_some() && report.is_none() {
        // The import hook says by itself if it had nothing to serve.
        return Err(cannot_run(command.exec()));
    }

    let folder = tempfile::Builder::new().prefix("pageloom-").tempdir();
    let folder = folder
        .map_err(|error| Failure::BadInput(format!("cannot make a temporary folder: {error}")))?;
    let used = folder.path().join("used");
    command.env("_PAGELOOM_USED", &used);
    if report.is_some() {
        recording::ask_for(
            &mut command,
            folder.path(),
            Path::new(python.as_ref().unwrap_or(&words[0])),
        );
    }
    let status = child::run(&mut command).map_err(cannot_run)?;
    if python.is_none() && !used.exists() {
        say_that_nothing_was_served(is_served);
    }
    let code = status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8;
    let Some(page) = report else {
        drop(folder);
        child::end_as(status);
        return Ok(code);
    };
    match recording::report(folder.path(), page, !status.success()) {
        Err(failure) => {
            note(failure);
            Ok(if code == 0 { 2 } else { code })
        }
        Ok(()) => Ok(code),
    }
}

/// JAX and TensorFlow call `cuMemAllocAsync` only when they are told to. A user's own choice stands.
fn choose_stream_order(command: &mut Command) {
    let mut choose = |name: &str, value: &str| match env::var_os(name) {
        Some(chosen) => chosen == value,
        None => {
            command.env(name, value);
            true
        }
    };
    if choose("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async") {
        choose("XLA_PYTHON_CLIENT_PREALLOCATE", "false");
    }
    choose("TF_GPU_ALLOCATOR", "cuda_malloc_async");
}

fn say_that_nothing_was_served(has_a_driver: bool) {
    let reason = if has_a_driver {
        "Memory from cudaMalloc stays the driver's, and PyTorch needs `python -m pageloom run`"
    } else {
        "There is no CUDA driver to stand in for"
    };
    note(format_args!(
        "the program made no call of cuMemAllocAsync, so Pageloom served nothing. {reason}"
    ));
}
