//! `pageloom replay`

mod options;
mod player;
mod report;
mod verify;

use pageloom::Allocator;

use crate::failure::Failure;
use crate::print;
pub use options::Options;
pub use player::Player;
use report::Report;

pub fn run(options: &Options) -> Result<(), Failure> {
    let (device, clock) = options.open_device()?;
    let trace = options.source.read()?;

    let cap_bytes = options.cap.map_or(usize::MAX, |cap| cap.bytes(trace.peak_live_bytes));
    let aliasing = device.capabilities().aliasing && !options.no_aliasing;
    let allocator = Allocator::builder(&device).cap_bytes(cap_bytes).aliasing(aliasing).build()?;

    let mut report = Report::new(&device, &trace, aliasing, options.verify);
    let mut player = Player::new(&allocator, &trace, options.verify, clock, options.passes)?;
    let played = (1..=options.passes).try_for_each(|number| {
        let pass =
            player.play_pass().map_err(|failure| failure.context(format_args!("pass {number}")))?;
        report.add_pass(pass, &allocator.stats());
        Ok(())
    });
    drop(player);

    report.finish(&allocator.stats(), played.as_ref().err());
    if options.json {
        print(report.to_json())?;
    } else if played.is_ok() {
        print(&report)?;
    }
    played
}
