//! The rules of Intel's driver that only some GPUs, kernels or releases have.

use std::ptr::null_mut;

use level_zero_sys::*;
use pageloom::hal::conformance::{Outcome, cases};
use pageloom::hal::{Access, PhysicalMemory, Reservation};
use pageloom::resource::{Resource, WholeResource};
use pageloom::{Allocator, ErrorKind, GrowableBuffer};
use pageloom_abi::*;
use pageloom_tests::{MIB, assert_signed, sign};

use super::{Context, must};
use crate::child::{Trouble, trouble};
use crate::stand_in::StandIn;

const GIB: usize = 1 << 30;

pub const TROUBLES: &[Trouble] = &[
    trouble!(a_page_that_has_moved_often_leaves_no_entry_behind, 0),
    trouble!(a_full_gpu_has_few_mappings, 0),
    trouble!(other_programs_keep_their_memory, 0, STAND_IN_QUIRK = "overcommit"),
    trouble!(
        unknown_pointers_fail_the_check_and_get_plain_memory,
        1,
        STAND_IN_QUIRK = "unknown-pointers"
    ),
    trouble!(
        large_powers_of_two_can_be_reserved_and_mapped,
        0,
        STAND_IN_QUIRK = "wide-addresses",
        STAND_IN_DEVICE_MIB = "65536"
    ),
];

/// The harness fails on the stand-in's misuse.
fn a_page_that_has_moved_often_leaves_no_entry_behind() {
    let device = pageloom::open_device(0).unwrap();
    let addresses = Reservation::new(&device, 20 * MIB).unwrap();
    let memory = PhysicalMemory::new(&device, 2 * MIB).unwrap();
    for offset in (0..20 * MIB).step_by(2 * MIB) {
        addresses.map(offset, &memory, Access::ReadWrite).unwrap().unmap().unwrap();
    }
    memory.release().unwrap();
    assert_eq!(StandIn::under(&device).unwrap().count(c"misuses"), 0);
}

fn a_full_gpu_has_few_mappings() {
    let device = pageloom::open_device(0).unwrap();
    let (allocator, stream) = (Allocator::new(&device).unwrap(), device.create_stream().unwrap());
    let blocks: Vec<_> = (0..).map_while(|_| allocator.allocate(3 * MIB, &stream).ok()).collect();
    assert_eq!(blocks.len(), 8 * GIB / (3 * MIB));
    assert_eq!(StandIn::under(&device).unwrap().count(c"mappings"), 512);
}

fn other_programs_keep_their_memory() {
    let (device, other) = (pageloom::open_device(0).unwrap(), Context::new());
    let stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC;
    let description = ze_device_mem_alloc_desc_t { stype, ..Default::default() };
    must!(zeMemAllocDevice(
        other.handle,
        &description,
        3 * GIB,
        256,
        other.device,
        &mut null_mut()
    ));
    assert_eq!(device.free_bytes().unwrap(), Some(5 * GIB));

    let (allocator, stream) = (Allocator::new(&device).unwrap(), device.create_stream().unwrap());
    let _fits = allocator.allocate(5 * GIB, &stream).unwrap();
    assert_eq!(allocator.allocate(1, &stream).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

fn unknown_pointers_fail_the_check_and_get_plain_memory() {
    let device = pageloom::open_device(0).unwrap();
    let case = cases().into_iter().find(|case| case.name().contains("pointer_query")).unwrap();
    assert!(
        matches!(case.run(&device), Outcome::Failed(why) if why.contains("build 36864") && why.contains("25.31"))
    );
    assert!(device.driver().unwrap().faults.iter().any(|fault| fault.contains("oneDNN")));

    let mut block = null_mut();
    // SAFETY: the null handle is always a stream, and the call writes one pointer.
    let status =
        unsafe { pageloom_allocate(PAGELOOM_ALLOCATOR, 3 * MIB, 0, 0, null_mut(), 0, &mut block) };
    assert_eq!((status, StandIn::under(&device).unwrap().pages()), (PAGELOOM_OK, [0; 3]));
}

fn large_powers_of_two_can_be_reserved_and_mapped() {
    let device = pageloom::open_device(0).unwrap();
    let (allocator, stream) = (Allocator::new(&device).unwrap(), device.create_stream().unwrap());
    for size in [8 * GIB, 16 * GIB, 32 * GIB] {
        assert_eq!(device.granularity_for(size).unwrap().minimum, size);
        GrowableBuffer::new(&allocator, size, &stream).unwrap().resize(MIB).unwrap();
        let whole = Resource::new(WholeResource::under(&allocator));
        let mut block = whole.allocate(size, &stream).unwrap();
        sign(&mut block, 1);
        assert_signed(&block, 1);
    }
    allocator.trim().unwrap();
    assert_eq!(StandIn::under(&device).unwrap().pages(), [0; 3]);
}
