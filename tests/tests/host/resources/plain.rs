//! The driver's own allocations.

use pageloom::Result;
use pageloom::hal::MemoryKind;
use pageloom::resource::{MemoryResource, PlainResource, Resource};
use pageloom_tests::{Call, MIB, Rig};

use super::host_waits;

#[test]
fn a_block_goes_back_only_after_every_stream_has_passed_its_free() -> Result<()> {
    let rig = Rig::new(true);
    let plain = Resource::new(PlainResource::new(&rig.device, MemoryKind::Host));
    let streams = [(); 3].map(|()| rig.held_stream());
    for last in 0..streams.len() {
        streams.iter().for_each(|stream| rig.host.hold(stream.handle()));
        let mut block = plain.allocate(MIB, &streams[0])?;
        streams.iter().try_for_each(|stream| block.record_stream(stream))?;
        rig.spy.take_calls();
        drop(block);
        assert_eq!(host_waits(&rig), 0);

        let others = streams.iter().filter(|stream| **stream != streams[last]);
        others.for_each(|stream| rig.host.resume(stream.handle()));
        let early = plain.allocate(1, &streams[0])?;
        assert_eq!(rig.spy.outstanding().plain, 2);
        rig.host.resume(streams[last].handle());
        let late = plain.allocate(1, &streams[0])?;
        assert_eq!(rig.spy.outstanding().plain, 2);
        drop((early, late));
        plain.drain()?;
        assert_eq!(rig.spy.outstanding().plain, 0);
    }
    Ok(())
}

#[test]
fn nothing_is_freed_to_the_driver_while_the_stream_captures() -> Result<()> {
    let rig = Rig::new(true);
    let plain = Resource::new(PlainResource::new(&rig.device, MemoryKind::Device));
    let stream = rig.device.create_stream()?;
    drop(plain.allocate(MIB, &stream)?);
    rig.spy.set_capturing(stream.handle(), true);
    // The driver's first answer is hardly ever aligned this well.
    let _blocks = [(); 2].map(|()| plain.allocate_aligned(1, 1 << 30, &stream).unwrap());
    assert!(!rig.spy.take_calls().contains(&Call::Deallocate));
    rig.spy.set_capturing(stream.handle(), false);
    plain.drain()?;
    assert_eq!(rig.spy.outstanding().plain, 2);
    Ok(())
}
