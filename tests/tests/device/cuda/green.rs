//! The null handle in a green context, where it names another stream than in the primary one.

use std::ptr::null_mut;

use pageloom_abi::*;
use pageloom_tests::MIB;

use super::calls::{Queue, ok};
use super::{LIBRARY, SUCCESS, cu, made, must};
use crate::child::SKIPPED;
use crate::stand_in::StandIn;

const BLOCK: usize = 256 * MIB;

/// Runs `work` with a green context of device 0 current, as PyTorch's `GreenContext` does.
fn in_a_green_context<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the address is never used.
    if unsafe { LIBRARY.get::<*const ()>(b"cuGreenCtxCreate") }.is_err() {
        eprintln!("{SKIPPED}green contexts need a driver for CUDA 12.4");
        std::process::exit(0);
    }
    // Room for a `CUdevResource`, which gets all the multiprocessors.
    let mut resource = [0u64; 64];
    must!(cuDeviceGetDevResource(0i32, resource.as_mut_ptr(), 1u32));
    let description = made!(cuDevResourceGenerateDesc(resource.as_mut_ptr(), 1u32));
    let green = made!(cuGreenCtxCreate(description, 0i32, 1u32));
    must!(cuCtxPushCurrent_v2(made!(cuCtxFromGreenCtx(green))));
    let outcome = work();
    made!(cuCtxPopCurrent_v2());
    outcome
}

/// Keeps `queue` reading `block`, and then copies its first bytes to `witness`. A stand-in's work
/// is late by itself.
fn read_late(queue: Queue, block: u64, witness: u64) {
    if StandIn::open("libcuda.so.1".as_ref()).is_none() {
        let half = BLOCK / 2;
        for _ in 0..900 {
            must!(cuMemcpyDtoDAsync_v2(block + half as u64, block, half, queue.handle));
        }
    }
    assert_eq!(queue.copy(witness, block), SUCCESS);
}

fn free(block: u64) {
    // SAFETY: the tests queue no more work on a freed block.
    ok(unsafe { pageloom_deallocate(block as _, PAGELOOM_ALLOCATOR, null_mut(), null_mut()) });
}

pub fn a_trim_waits_for_a_green_contexts_default_stream() {
    let default = Queue { handle: 0, ..Queue::on(0) };
    let (block, witness) = (default.allocate(BLOCK), made!(cuMemAlloc_v2(8usize)));
    default.write(block, 7);
    let done = in_a_green_context(|| {
        let done = made!(cuEventCreate(2u32));
        read_late(default, block, witness);
        must!(cuEventRecord(done, 0u64));
        free(block);
        done
    });
    ok(pageloom_trim(0));
    assert_eq!(cu!(cuEventQuery(done)), SUCCESS, "pages were unmapped under queued work");
    assert_eq!((default.read(witness), super::calls::stats(0).held_bytes), (7, 0));
    // SAFETY: both are streams of the device.
    ok(unsafe { pageloom_order_streams(0, null_mut(), Queue::on(0).raw()) });
}

pub fn a_green_contexts_default_stream_waits_for_reused_pages() {
    let other = Queue::on(0);
    let default = Queue { handle: 0, ..other };
    ok(pageloom_set_cap(0, BLOCK));
    let (block, witness) = (other.allocate(BLOCK), made!(cuMemAlloc_v2(8usize)));
    other.write(block, 7);
    in_a_green_context(|| {
        read_late(other, block, witness);
        free(block);
        default.write(default.allocate(BLOCK), 8);
    });
    assert_eq!(other.read(witness), 7);
}
