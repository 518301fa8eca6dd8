//! Cases for streams, fences and copies.

use super::memory::{addresses, fresh};
use super::{Checked, Conforming, list_cases, pattern, same};
use crate::{Address, Device, Fence, Mapping, Rows, Stream};

list_cases![
    stream_ids_are_never_reused,
    an_unrecorded_fence_has_passed,
    a_fence_covers_the_work_before_it,
    a_stream_waits_for_a_fence_as_it_was_recorded,
    work_outlives_its_stream,
    a_copy_spans_mappings,
    rows_skip_the_bytes_between_them,
];

/// Four ranges of two pages each. The first holds a pattern, and the others zeros.
struct Relay<B: Conforming> {
    mapping: Mapping<B>,
    len: usize,
}

impl<B: Conforming> Relay<B> {
    fn new(device: &Device<B>) -> Checked<Self> {
        let (addresses, page) = addresses(device)?;
        let mut relay = Self { mapping: fresh(&addresses, 0, 8 * page)?, len: 2 * page };
        relay.mapping.write(0, &[pattern(3, 2 * page), vec![0; 6 * page]].concat())?;
        Ok(relay)
    }

    fn leg(&self, leg: usize) -> Address {
        self.mapping.address() + leg * self.len
    }

    /// Queues a copy into `leg` from the range before it, behind enough work to be late.
    fn pass_on(&self, stream: &Stream<B>, leg: usize, delay: usize) -> Checked {
        // SAFETY: the ranges are disjoint, and dropping the relay waits for the device.
        unsafe {
            for _ in 0..delay {
                stream.copy_on_device(self.leg(3), self.leg(0), self.len)?;
            }
            Ok(stream.copy_on_device(self.leg(leg), self.leg(leg - 1), self.len)?)
        }
    }

    fn arrived(&self, leg: usize) -> Checked {
        same(self.mapping.read_to_vec(leg * self.len..(leg + 1) * self.len)?, pattern(3, self.len))
    }
}

impl<B: Conforming> Drop for Relay<B> {
    fn drop(&mut self) {
        // A device that cannot be waited for has already failed its case.
        let _ = self.mapping.memory().device().synchronize();
    }
}

const DELAY: usize = 200;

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

fn an_unrecorded_fence_has_passed<B: Conforming>(device: &Device<B>) -> Checked {
    let (fence, stream) = (Fence::new(device)?, device.create_stream()?);
    same(fence.has_passed()?, true)?;
    fence.wait()?;
    stream.wait(&fence)?;
    Ok(stream.synchronize()?)
}

fn a_fence_covers_the_work_before_it<B: Conforming>(device: &Device<B>) -> Checked {
    let (relay, stream) = (Relay::new(device)?, device.create_stream()?);
    let mut fence = Fence::new(device)?;
    for leg in [1, 2] {
        relay.pass_on(&stream, leg, DELAY)?;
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
    relay.pass_on(&first, 1, DELAY)?;
    let mut fence = first.record()?;
    second.wait(&fence)?;
    fence.record(&idle)?;
    drop(fence);
    relay.pass_on(&second, 2, 0)?;
    second.synchronize()?;
    relay.arrived(2)
}

fn work_outlives_its_stream<B: Conforming>(device: &Device<B>) -> Checked {
    let (relay, stream) = (Relay::new(device)?, device.create_stream()?);
    relay.pass_on(&stream, 1, DELAY)?;
    let fence = stream.record()?;
    drop(stream);
    device.synchronize()?;
    same(fence.has_passed()?, true)?;
    relay.arrived(1)
}

fn a_copy_spans_mappings<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    let (left, right) = (fresh(&addresses, 0, page)?, fresh(&addresses, page, 2 * page)?);
    let bytes = pattern(4, 1000);
    // SAFETY: the two mappings cover the range, and outlive the call.
    unsafe { device.create_stream()?.write(left.address() + (page - 300), &bytes) }?;
    same([left.read_to_vec(page - 300..page)?, right.read_to_vec(0..700)?].concat(), bytes)
}

fn rows_skip_the_bytes_between_them<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    let mut pages = Vec::new();
    for index in 0..3 {
        pages.push(fresh(&addresses, index * page, page)?);
        pages[index].write(0, &[0; 8])?;
    }
    let rows = Rows { address: addresses.address() + 2, row_bytes: 4, stride: page, count: 3 };
    let (stream, mut back) = (device.create_stream()?, std::mem::ManuallyDrop::new(vec![0; 12]));
    // SAFETY: the rows are mapped. The source is static, and `back` is leaked unless the stream
    // has finished.
    unsafe {
        stream.copy_to_device(rows, b"warpweftloom".as_ptr())?;
        stream.copy_to_host(back.as_mut_ptr(), rows)?;
    }
    stream.synchronize()?;
    same(&std::mem::ManuallyDrop::into_inner(back)[..], b"warpweftloom")?;
    same(&pages[1].read_to_vec(0..8)?[..], b"\0\0weft\0\0")
}
