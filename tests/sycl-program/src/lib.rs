//! What `main.cpp` calls: an allocator of one block's size, on the program's own queue.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pageloom::backends::{AdoptedStream, SyclBackend, SyclQueue};
use pageloom::{Allocation, Allocator, Device, Error, Result, Stream};

/// The fields are dropped in this order, and the adopted queue must go last.
pub struct Guest {
    block: Option<Allocation>,
    allocator: Allocator,
    _adopted: AdoptedStream,
}

/// Prints a failure, and keeps a panic from the caller.
fn attempt<T>(work: impl FnOnce() -> Result<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()?.inspect_err(|error| eprintln!("{error}")).ok()
}

/// Adopts the queue, allocates `len` bytes on it, and tells their address. Null is a failure.
///
/// # Safety
///
/// The queue outlives the result, and one thread uses both.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn guest_start(
    queue: &SyclQueue,
    len: usize,
    address: &mut u64,
) -> Option<Box<Guest>> {
    attempt(|| {
        // SAFETY: the caller's promise.
        let backend = unsafe { SyclBackend::adopt(queue) }?;
        // SAFETY: the caller's promise.
        let adopted = unsafe { backend.adopt_queue(queue) }?;
        let device = Device::open(backend.into(), 0)?;
        // SAFETY: `adopted` outlives the block.
        let stream = unsafe { Stream::from_raw(&device, adopted.handle()) }?;
        let allocator = Allocator::builder(&device).cap_bytes(len).build()?;
        let block = allocator.allocate(len, &stream)?;
        *address = block.address().0;
        Ok(Box::new(Guest { block: Some(block), allocator, _adopted: adopted }))
    })
}

impl Guest {
    fn take_block(&mut self) -> Result<Allocation> {
        self.block.take().ok_or_else(|| Error::invalid("the block was freed"))
    }
}

/// Adds one to each byte of the block, in the queue's order.
#[unsafe(no_mangle)]
pub extern "C" fn guest_increment(guest: &mut Guest) -> bool {
    let increment = || {
        let mut block = guest.take_block()?;
        let bytes = block.read_to_vec(0..block.len())?;
        block.write(0, &bytes.iter().map(|byte| byte.wrapping_add(1)).collect::<Vec<_>>())?;
        guest.block = Some(block);
        Ok(())
    };
    attempt(increment).is_some()
}

/// Frees the block, and has another stream take its pages and write zeros over them.
#[unsafe(no_mangle)]
pub extern "C" fn guest_reuse(guest: &mut Guest) -> bool {
    let reuse = || {
        let block = guest.take_block()?;
        let (len, other) = (block.len(), block.stream().device().create_stream()?);
        drop(block);
        guest.allocator.allocate(len, &other)?.write(0, &vec![0; len])
    };
    attempt(reuse).is_some()
}

/// Gives everything back.
#[unsafe(no_mangle)]
pub extern "C" fn guest_end(_guest: Box<Guest>) {}
