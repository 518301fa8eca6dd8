//! `pageloom replay`

mod options;
mod player;
mod report;
mod verify;

use pageloom::Allocator;

use crate::failure::Failure;
use crate::print;
use crate::progress::Progress;
pub use options::Options;
pub use player::{EVENTS_PER_STEP, Player};
use report::Report;

pub fn run(options: &Options) -> Result<(), Failure> {
    let Options { conf, cap, no_aliasing, .. } = options;
    cap.iter().try_for_each(|_| conf.refuse("cap", "--cap sets that too"))?;
    if *no_aliasing {
        conf.refuse("aliasing", "--no-aliasing sets that too")?;
    }
    conf.mention_the_variable();
    let (device, clock) = options.open_device()?;
    let trace = options.source.read()?;

    let aliasing = device.capabilities().aliasing && !no_aliasing && !conf.is("aliasing", false);
    let mut builder = Allocator::builder(&device).aliasing(aliasing).expect_slow_calls();
    if let Some(cap) = cap {
        builder = builder.cap_bytes(cap.bytes(trace.peak_live_bytes));
    }
    let allocator = conf.build(builder)?;

    let mut report = Report::new(&device, &trace, aliasing, options.verify);
    let progress = Progress::of_events(trace.events.len() as u64 * u64::from(options.passes));
    let mut player = Player::new(&allocator, &trace, options.verify, clock, &progress)?;
    let played = (1..=options.passes).try_for_each(|number| {
        let pass =
            player.play_pass().map_err(|failure| failure.context(format_args!("pass {number}")))?;
        report.add_pass(pass, &allocator.stats());
        Ok(())
    });
    drop(player);
    drop(progress);

    report.finish(&allocator.stats(), played.as_ref().err());
    if options.json {
        print(report.to_json())?;
    } else if played.is_ok() {
        print(&report)?;
    }
    played
}
