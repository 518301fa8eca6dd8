//! `pageloom generate`

mod full_device;
mod job;
mod kinds;
mod scattered;
mod streams;

use std::io::{self, BufWriter};

use clap::{Args, ValueEnum, value_parser};
use pageloom::hal::Bytes;

use crate::failure::Failure;
use crate::trace::{Limits, Trace};
use crate::{ended_output, size};
use job::{Job, Stop};

/// Every kind has room for its blocks from this peak up.
const SMALLEST_PEAK: usize = 1 << 20;
const USUAL_BLOCKS: u32 = 100_000;

#[derive(Args)]
pub struct Options {
    /// What makes the trace hard
    kind: Kind,

    /// The same seed and flags give the same file
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// How many allocations and frees to write
    #[arg(long, value_name = "N", default_value_t = 300_000, value_parser = value_parser!(u64).range(1..))]
    events: u64,

    /// The most bytes that are live at once
    #[arg(long, value_name = "SIZE", default_value = "16GiB", value_parser = size::parse)]
    peak: usize,

    /// How many streams allocate [default: 1, or as many as the kind needs]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=4096))]
    streams: Option<u32>,

    /// How many blocks stay live (many-blocks) [default: 100000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    blocks: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kind {
    /// Sizes only grow, so no freed block fits a later request
    Growing,
    /// Small blocks that live long, between big ones that do not
    LongLived,
    /// Twelve phases, each with its own sizes, and a few survivors of each
    Phases,
    /// Half of the streams allocate blocks that the other half free
    ProducerConsumer,
    /// 100,000 live blocks, replaced at random
    ManyBlocks,
    /// Most of many equal blocks are freed, and one block asks for all that they had
    Eviction,
    /// Small blocks outlive the large ones around them, and one block asks for the rest
    Offload,
    /// Steps of changing size each keep a small result
    KeptOutputs,
    /// Blocks with random lifetimes, among scratch blocks that can be very large
    Serving,
    /// Hundreds of caches grow by copying, and end at random
    KvCache,
    /// Columns are spilled at random, and some steps need one large block
    Dataframe,
    /// Streams take turns at most of the memory, and each keeps a small block
    TaskStreams,
    /// Each task has another stream, and leaves nothing live
    ShortStreams,
    /// Beside a large job, many streams hold one tiny block each
    TinyStreams,
    /// A decoder trains on 88% to 100% of the most tokens that fit
    TokenBudget,
    /// A decoder trains on short batches, and now and then on the longest that fits
    Ragged,
    /// Each step replaces 64 large caches by slightly larger ones
    Decode,
    /// Each request copies one of hundreds of caches to a longer one
    Chat,
}

impl Kind {
    fn usual_streams(self) -> u32 {
        match self {
            Self::ProducerConsumer => 4,
            Self::KvCache => 8,
            Self::TaskStreams => 64,
            Self::TinyStreams => 512,
            Self::ShortStreams => 2048,
            _ => 1,
        }
    }
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let &Options { kind, seed, events, peak, .. } = options;
    let streams = options.streams.unwrap_or(kind.usual_streams());
    let blocks = options.blocks.unwrap_or(USUAL_BLOCKS) as usize;
    let refuse = |cause: String| Err(Failure::BadInput(cause));
    match kind {
        _ if peak < SMALLEST_PEAK => {
            return refuse(format!("--peak must be at least {}", Bytes(SMALLEST_PEAK)));
        }
        Kind::ProducerConsumer if streams < 2 => {
            return refuse("producer-consumer needs --streams 2 or more".into());
        }
        Kind::ManyBlocks if events < blocks as u64 || peak < blocks => {
            return refuse(format!("{blocks} blocks need at least as many --events and --peak"));
        }
        Kind::ManyBlocks => {}
        _ if options.blocks.is_some() => return refuse("--blocks is for many-blocks".into()),
        _ => {}
    }

    let mut output = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let job = Job::start(&mut output, seed, events, peak, streams);
    ended_output(write(kind, job, blocks).and_then(|()| io::Write::flush(&mut output)))
}

/// The trace of seed 0.
pub fn trace(kind: Kind, events: u64, peak: usize, streams: u32) -> Result<Trace, Failure> {
    let mut rows = Vec::new();
    let written =
        write(kind, Job::start(&mut rows, 0, events, peak, streams), USUAL_BLOCKS as usize);
    written.map_err(|error| Failure::Failed(error.to_string()))?;
    Trace::read(&rows[..], None, &Limits::STATED).map_err(Failure::Failed)
}

/// Runs `job` until it has written all of its events.
fn write(kind: Kind, job: Result<Job, Stop>, blocks: usize) -> io::Result<()> {
    let Err(stop) = job.and_then(|mut job| match kind {
        Kind::Growing => kinds::growing(&mut job),
        Kind::LongLived => kinds::long_lived(&mut job),
        Kind::Phases => kinds::phases(&mut job),
        Kind::ProducerConsumer => kinds::producer_consumer(&mut job),
        Kind::ManyBlocks => kinds::many_blocks(&mut job, blocks),
        Kind::Eviction => scattered::eviction(&mut job),
        Kind::Offload => scattered::offload(&mut job),
        Kind::KeptOutputs => scattered::kept_outputs(&mut job),
        Kind::Serving => scattered::serving(&mut job),
        Kind::KvCache => scattered::kv_cache(&mut job),
        Kind::Dataframe => scattered::dataframe(&mut job),
        Kind::TaskStreams => streams::task_streams(&mut job),
        Kind::ShortStreams => streams::short_streams(&mut job),
        Kind::TinyStreams => streams::tiny_streams(&mut job),
        Kind::TokenBudget => full_device::token_budget(&mut job),
        Kind::Ragged => full_device::ragged(&mut job),
        Kind::Decode => full_device::decode(&mut job),
        Kind::Chat => full_device::chat(&mut job),
    });
    match stop {
        Stop::Done => Ok(()),
        Stop::CannotWrite(error) => Err(error),
    }
}
