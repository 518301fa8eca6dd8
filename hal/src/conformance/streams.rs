//! Cases for streams and fences. They find a missing wait only where work runs late.

use super::support::{Scratch, pattern, same};
use super::{Checked, Conforming, list_cases};
use crate::{Address, Device, ErrorKind, Fence, Stream};

list_cases![
    stream_ids_are_never_reused,
    streams_and_fences_can_be_destroyed,
    an_unrecorded_fence_has_passed,
    a_stream_can_be_waited_for,
    a_wait_for_the_device_covers_every_stream,
    a_fence_covers_the_work_before_it,
    a_device_fence_covers_every_stream,
    fences_keep_their_own_points,
    a_stream_waits_for_a_fence_as_it_was_recorded,
    work_outlives_its_stream,
];

/// The bytes of one leg.
const LEG: usize = 4 << 20;
/// So many copies of a leg keep a GPU's stream busy for longer than the host takes to look.
const DELAY: usize = 200;

/// Four ranges, or legs. The first holds a pattern and the others zeros. Delays write the last.
pub(super) struct Relay<B: Conforming>(Scratch<B>);

impl<B: Conforming> Relay<B> {
    pub(super) fn new(device: &Device<B>) -> Checked<Self> {
        Scratch::new(device, &[pattern(3, LEG), vec![0; 3 * LEG]].concat()).map(Self)
    }

    pub(super) fn leg(&self, leg: usize) -> Address {
        assert!(leg < 4);
        self.0.address + leg * LEG
    }

    /// Queues a copy into `leg` from the one before it.
    fn pass_on(&self, stream: &Stream<B>, leg: usize) -> Checked {
        // SAFETY: the legs are disjoint, and dropping the relay waits for the device.
        Ok(unsafe { stream.copy_on_device(self.leg(leg), self.leg(leg - 1), LEG) }?)
    }

    /// The same, behind enough work to be late.
    pub(super) fn pass_on_late(&self, stream: &Stream<B>, leg: usize) -> Checked {
        for _ in 0..DELAY {
            // SAFETY: as in `pass_on`.
            unsafe { stream.copy_on_device(self.leg(3), self.leg(0), LEG) }?;
        }
        self.pass_on(stream, leg)
    }

    /// Checks that `leg` starts with `bytes` now.
    #[track_caller]
    pub(super) fn starts_with(&self, leg: usize, bytes: &[u8]) -> Checked {
        assert!(leg < 4 && bytes.len() <= LEG);
        // SAFETY: the bytes lie in one of the legs.
        unsafe { self.0.holds(leg * LEG, bytes) }
    }

    #[track_caller]
    pub(super) fn arrived(&self, leg: usize) -> Checked {
        self.starts_with(leg, &pattern(3, LEG))
    }
}

fn stream_ids_are_never_reused<B: Conforming>(device: &Device<B>) -> Checked {
    let mut ids = std::collections::HashSet::new();
    for _ in 0..8 {
        let stream = device.create_stream()?;
        same((ids.insert(stream.id()), stream.is_capturing()?), (true, false))?;
        // SAFETY: the wrapper is dropped before the stream.
        same(&unsafe { Stream::from_raw(device, stream.handle()) }?, &stream)?;
    }
    Ok(())
}

/// The owners do this in their drops, which only log a failure.
fn streams_and_fences_can_be_destroyed<B: Conforming>(device: &Device<B>) -> Checked {
    // SAFETY: each is destroyed as soon as it is created.
    Ok(device.call(|backend, index| unsafe {
        backend.destroy_stream(index, backend.create_stream(index)?)?;
        backend.destroy_fence(index, backend.create_fence(index)?)
    })?)
}

fn an_unrecorded_fence_has_passed<B: Conforming>(device: &Device<B>) -> Checked {
    let (fence, stream) = (Fence::new(device)?, device.create_stream()?);
    same(fence.has_passed()?, true)?;
    fence.wait()?;
    stream.wait(&fence)?;
    Ok(stream.synchronize()?)
}

fn a_stream_can_be_waited_for<B: Conforming>(device: &Device<B>) -> Checked {
    let (relay, stream) = (Relay::new(device)?, device.create_stream()?);
    relay.pass_on_late(&stream, 1)?;
    stream.synchronize()?;
    relay.arrived(1)
}

fn a_wait_for_the_device_covers_every_stream<B: Conforming>(device: &Device<B>) -> Checked {
    let (relay, streams) =
        (Relay::new(device)?, [device.create_stream()?, device.create_stream()?]);
    for (leg, stream) in (1..).zip(&streams) {
        relay.pass_on_late(stream, leg)?;
        device.synchronize()?;
        relay.arrived(leg)?;
    }
    Ok(())
}

/// A backend may lack such fences, and must then say so.
fn a_device_fence_covers_every_stream<B: Conforming>(device: &Device<B>) -> Checked {
    let (relay, streams) =
        (Relay::new(device)?, [device.create_stream()?, device.create_stream()?]);
    let mut fence = Fence::new(device)?;
    for (leg, stream) in (1..).zip(&streams) {
        relay.pass_on_late(stream, leg)?;
        // SAFETY: the suite captures no graph.
        match unsafe { fence.record_device() } {
            Err(error) if error.kind() == ErrorKind::Unsupported => device.synchronize()?,
            recorded => recorded.and_then(|()| fence.wait())?,
        }
        relay.arrived(leg)?;
    }
    Ok(())
}

fn fences_keep_their_own_points<B: Conforming>(device: &Device<B>) -> Checked {
    let (relay, busy, idle) =
        (Relay::new(device)?, device.create_stream()?, device.create_stream()?);
    relay.pass_on_late(&busy, 1)?;
    let (late, _early) = (busy.record()?, idle.record()?);
    late.wait()?;
    relay.arrived(1)
}

fn a_fence_covers_the_work_before_it<B: Conforming>(device: &Device<B>) -> Checked {
    let (relay, stream) = (Relay::new(device)?, device.create_stream()?);
    let mut fence = Fence::new(device)?;
    for leg in [1, 2] {
        relay.pass_on_late(&stream, leg)?;
        fence.record(&stream)?;
        if !fence.has_passed()? {
            fence.wait()?;
        }
        same(fence.has_passed()?, true)?;
        relay.arrived(leg)?;
    }
    Ok(())
}

fn a_stream_waits_for_a_fence_as_it_was_recorded<B: Conforming>(device: &Device<B>) -> Checked {
    let relay = Relay::new(device)?;
    let [first, second, idle] =
        [device.create_stream()?, device.create_stream()?, device.create_stream()?];
    relay.pass_on_late(&first, 1)?;
    let mut fence = first.record()?;
    second.wait(&fence)?;
    fence.record(&idle)?;
    drop(fence);
    relay.pass_on(&second, 2)?;
    second.synchronize()?;
    relay.arrived(2)
}

fn work_outlives_its_stream<B: Conforming>(device: &Device<B>) -> Checked {
    let (relay, stream) = (Relay::new(device)?, device.create_stream()?);
    relay.pass_on_late(&stream, 1)?;
    let fence = stream.record()?;
    drop(stream);
    device.synchronize()?;
    same(fence.has_passed()?, true)?;
    relay.arrived(1)
}
