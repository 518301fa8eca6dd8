//! `pageloom report`

mod blocks;
mod chart;
mod contender;
mod cost;
mod figures;
mod leak;
mod map;
mod model;
mod page;
mod spill;
mod study;
mod verdict;
mod words;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clap::Args;

use crate::conf::Conf;
use crate::failure::Failure;
use crate::print;
use crate::progress::Progress;
use crate::size::Cap;
use crate::trace::Source;
use contender::Job;
use study::Study;
use verdict::Verdict;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,

    #[command(flatten)]
    conf: Conf,

    /// The memory that the job may have, in place of what the file says: 24GiB, or 0.9x its live bytes
    #[arg(long, value_name = "SIZE|RATIO", value_parser = Cap::parse)]
    memory: Option<Cap>,

    /// Where to write the page [default: report.html, or nowhere with --json]
    #[arg(short, long, value_name = "HTML")]
    output: Option<PathBuf>,

    /// Print the figures as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(Options { source, conf, memory, output, json }: &Options) -> Result<(), Failure> {
    let output = output.as_deref().or((!json).then_some(Path::new("report.html")));
    let cannot_write = |output: &Path, cause: &str| {
        Failure::BadInput(format!("cannot write {}: {cause}", output.display()))
    };
    if let Some(output) = output.filter(|output| is_same_file(&source.file, output)) {
        return Err(cannot_write(output, "it is the trace itself"));
    }
    conf.refuse("cap", "a report finds the caps by itself")?;
    for key in ["spill", "spill_ahead"] {
        conf.refuse(key, "a report finds the spill by itself, for the --memory that you give")?;
    }
    conf.mention_the_variable();
    let trace = source.read()?;
    let memory = memory.map(|it| it.bytes(trace.peak_live_bytes));
    let study = Study::of(Job { trace: &trace, conf, progress: &Progress::of_replays() }, memory)?;
    let verdict = Verdict::on(&trace, &study);
    if let Some(output) = output {
        // The page gets passed on, and the folders are nobody else's business.
        let name = source.name();
        let page = page::render(name.rsplit('/').next().unwrap_or(&name), &trace, &study, &verdict);
        fs::write(output, page.into_string())
            .map_err(|error| cannot_write(output, &error.to_string()))?;
    }
    if *json {
        return print(figures::json(&trace, &study, &verdict));
    }
    print(figures::text(&trace, &study, &verdict))?;
    output.into_iter().try_for_each(|output| print(format_args!("wrote {}", output.display())))
}

pub fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path| {
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some((file.dev(), file.ino()))
    };
    identity(one).is_some() && identity(one) == identity(other)
}
