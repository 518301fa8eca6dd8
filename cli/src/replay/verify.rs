//! Writes a pattern into each block and checks it, both queued on the block's stream.

use std::collections::VecDeque;

use pageloom::backends::AnyBackend;
use pageloom::hal::{Fence, MemoryKind, Rows};
use pageloom::resource::{PlainResource, PoolResource};
use pageloom::{Address, Allocation, Device, Stream};

use crate::failure::Failure;
use crate::trace::Place;

/// Marks lie at multiples of this, so two blocks that share a page write the same bytes of it.
const STRIDE: usize = 2 << 20;
const MARK_BYTES: usize = 16;

/// Whose pattern a block holds.
#[derive(Clone, Copy)]
struct Owner {
    serial: u64,
    place: Place,
}

/// A copy that was queued, and whose buffer the device may still use.
struct InFlight {
    fence: Fence<AnyBackend>,
    buffer: Pinned,
    /// For a read: the block that it came from.
    expected: Option<(Owner, Address, usize)>,
}

/// A copy to or from pageable memory would wait for the stream, and so hide faults of order.
struct Pinned(Allocation);

impl Pinned {
    fn pointer(&self) -> *mut u8 {
        self.0.address().0 as *mut u8
    }

    /// No copy on it may be in flight.
    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: pinned memory is the host's too, the block is ours, and no copy uses it now.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(), self.0.len()) }
    }
}

pub struct Verifier {
    /// It has no work: a buffer is freed only after its copy has run.
    idle_stream: Stream,
    pinned: PoolResource,
    owners: Vec<Owner>,
    serial: u64,
    in_flight: VecDeque<InFlight>,
    unused_fences: Vec<Fence<AnyBackend>>,
}

/// The marked bytes of a block: both ends, and each multiple of `STRIDE` between them.
fn marks(address: Address, len: usize) -> [Rows; 2] {
    if len < 2 * MARK_BYTES {
        return [Rows::one(address, len), Rows::one(address, 0)];
    }
    let ends = Rows { address, row_bytes: MARK_BYTES, stride: len - MARK_BYTES, count: 2 };
    let first = Address((address.0 + 1).next_multiple_of(STRIDE as u64));
    let count =
        (address + (len - MARK_BYTES)).0.saturating_sub(first.0).div_ceil(STRIDE as u64) as usize;
    [ends, Rows { address: first, row_bytes: MARK_BYTES, stride: STRIDE, count }]
}

/// The offset of each marked byte, in the order of the copies' buffer.
fn marked_offsets(address: Address, len: usize) -> impl Iterator<Item = u64> {
    let rows = marks(address, len)
        .into_iter()
        .flat_map(|rows| rows.starts().map(move |start| (start, rows.row_bytes)));
    rows.flat_map(move |(start, len)| (start.0 - address.0..).take(len))
}

impl Owner {
    /// It depends on the offset too, so pages in the wrong order are found.
    fn byte_at(self, offset: u64) -> u8 {
        let mixed = (self.serial.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ offset)
            .wrapping_mul(0xd6e8_feb8_6659_fd93);
        ((mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 56) as u8
    }
}

impl Verifier {
    pub fn new(device: &Device, slot_count: usize) -> pageloom::Result<Self> {
        Ok(Self {
            idle_stream: device.create_stream()?,
            pinned: PoolResource::new(PlainResource::new(device, MemoryKind::Host))?,
            owners: vec![Owner { serial: 0, place: Place::Line(0) }; slot_count],
            serial: 0,
            in_flight: VecDeque::new(),
            unused_fences: Vec::new(),
        })
    }

    fn buffer_for(&self, block: &Allocation) -> pageloom::Result<Pinned> {
        let len = marks(block.address(), block.len()).iter().map(Rows::total_bytes).sum();
        self.pinned.allocate(len, &self.idle_stream).map(Pinned)
    }

    /// Queues the writing of a new pattern into `block`, which was allocated at `place`.
    pub fn mark(&mut self, slot: usize, block: &Allocation, place: Place) -> Result<(), Failure> {
        self.serial += 1;
        let owner = Owner { serial: self.serial, place };
        self.owners[slot] = owner;
        let (mut buffer, offsets) =
            (self.buffer_for(block)?, marked_offsets(block.address(), block.len()));
        buffer
            .bytes()
            .iter_mut()
            .zip(offsets)
            .for_each(|(byte, offset)| *byte = owner.byte_at(offset));
        // SAFETY: see `queue`.
        self.queue(block, buffer, None, |stream, rows, host| unsafe {
            stream.copy_to_device(rows, host)
        })
    }

    /// Queues the reading of the pattern, which `collect` compares.
    pub fn check(&mut self, slot: usize, block: &Allocation) -> Result<(), Failure> {
        let mut buffer = self.buffer_for(block)?;
        // It may hold this very pattern, from the write.
        buffer.bytes().fill(0);
        let expected = Some((self.owners[slot], block.address(), block.len()));
        // SAFETY: see `queue`.
        self.queue(block, buffer, expected, |stream, rows, host| unsafe {
            stream.copy_to_host(host, rows)
        })
    }

    /// Calls `copy` for each of the block's marks, with their part of `buffer`. The rows lie in the
    /// block, which is freed in stream order. The buffer is kept until a fence has passed, or leaked.
    fn queue(
        &mut self,
        block: &Allocation,
        buffer: Pinned,
        expected: Option<(Owner, Address, usize)>,
        copy: impl Fn(&Stream, Rows, *mut u8) -> pageloom::Result<()>,
    ) -> Result<(), Failure> {
        let mut fence =
            self.unused_fences.pop().map_or_else(|| Fence::new(self.idle_stream.device()), Ok)?;
        let buffer = std::mem::ManuallyDrop::new(buffer);
        let mut host = buffer.pointer();
        for rows in marks(block.address(), block.len()) {
            copy(block.stream(), rows, host)?;
            host = host.wrapping_add(rows.total_bytes());
        }
        fence.record(block.stream())?;
        self.in_flight.push_back(InFlight {
            fence,
            buffer: std::mem::ManuallyDrop::into_inner(buffer),
            expected,
        });
        Ok(())
    }

    /// Compares the reads that have finished. It waits for nothing.
    pub fn collect(&mut self) -> Result<(), Failure> {
        while self.in_flight.front().map_or(Ok(false), |oldest| oldest.fence.has_passed())?
            && let Some(InFlight { fence, mut buffer, expected }) = self.in_flight.pop_front()
        {
            self.unused_fences.push(fence);
            let Some((owner, address, len)) = expected else { continue };
            let wrong = marked_offsets(address, len)
                .zip(buffer.bytes().iter().copied())
                .find(|&(offset, found)| found != owner.byte_at(offset));
            if let Some((offset, found)) = wrong {
                return Err(Failure::Failed(format!(
                    "check failed: the block from {} ({len} bytes at {address}) has {found:#04x} at offset {offset}, not {:#04x}",
                    owner.place,
                    owner.byte_at(offset)
                )));
            }
        }
        Ok(())
    }
}

impl Drop for Verifier {
    fn drop(&mut self) {
        if !self.in_flight.is_empty() && self.idle_stream.device().synchronize().is_err() {
            std::mem::forget(std::mem::take(&mut self.in_flight));
        }
    }
}

#[cfg(test)]
mod tests {
    use pageloom::Allocator;
    use pageloom::backends::HostBackend;

    use super::*;

    #[test]
    fn marks_are_at_both_ends_and_in_each_2_mib() {
        let starts = |address, len| {
            marks(Address(address), len)
                .into_iter()
                .flat_map(Rows::starts)
                .map(|at| at.0)
                .collect::<Vec<_>>()
        };
        assert_eq!(
            starts(0x1f_fe00, 0x40_0400),
            [0x1f_fe00, 0x60_01f0, 0x20_0000, 0x40_0000, 0x60_0000]
        );
        assert_eq!(starts(0x20_0000, 0x20_0010), [0x20_0000, 0x40_0000]);
        assert_eq!(
            marked_offsets(Address(512), 31).collect::<Vec<_>>(),
            (0..31).collect::<Vec<_>>()
        );
        for len in [0, 1, 32, STRIDE + 15, STRIDE + 17, 3 * STRIDE] {
            assert!(marked_offsets(Address(0), len).all(|offset| offset < len as u64), "{len}");
        }
    }

    #[test]
    fn one_changed_byte_in_any_mark_fails_the_check() {
        let device = Device::open(HostBackend::builder().build().unwrap().into(), 0).unwrap();
        let (allocator, stream) =
            (Allocator::new(&device).unwrap(), device.create_stream().unwrap());
        let (mut verifier, mut block) =
            (Verifier::new(&device, 1).unwrap(), allocator.allocate(5 << 20, &stream).unwrap());
        for offset in [0, STRIDE + 3, 2 * STRIDE, block.len() - 1] {
            verifier.mark(0, &block, Place::Line(7)).unwrap();
            verifier.check(0, &block).unwrap();
            assert_eq!(verifier.collect(), Ok(()));

            let byte = block.read_to_vec(offset..offset + 1).unwrap()[0];
            block.write(offset, &[!byte]).unwrap();
            verifier.check(0, &block).unwrap();
            let message = verifier.collect().unwrap_err().to_string();
            assert!(
                message.contains("line 7") && message.contains(&format!("offset {offset},")),
                "{message}"
            );
        }
    }
}
