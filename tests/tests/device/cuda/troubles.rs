//! Drivers that misbehave as some in the field do, met through the C functions.

use std::ffi::c_void;
use std::ptr::null_mut;

use pageloom::backends::BackendKind;
use pageloom::hal::{MemoryKind, MemoryOptions, PhysicalMemory};
use pageloom::resource::{PlainResource, Resource};
use pageloom::{Allocator, Device, ErrorKind, ExpandableSegment};
use pageloom_abi::*;
use pageloom_tests::{MIB, assert_signed, sign};

use super::calls::{Queue, is_open, last_error, ok, pool, stand_in, stats};
use super::codes::{a_code_of_a_newer_driver_is_kept, a_fatal_code_loses_the_device};
use super::green::{
    a_green_contexts_default_stream_waits_for_reused_pages,
    a_trim_waits_for_a_green_contexts_default_stream,
};
use super::network::*;
use super::platforms::*;
use super::{INVALID_VALUE, SUCCESS, made, must};
use crate::child::{Trouble, trouble};

const GIB: usize = 1 << 30;

pub const TROUBLES: &[Trouble] = &[
    trouble!(eight_streams_make_do_with_few_addresses, 0, STAND_IN_ADDRESS_MIB = "16384"),
    trouble!(addresses_that_end_are_reported_as_such, 0, STAND_IN_ADDRESS_MIB = "4096"),
    trouble!(no_virtual_memory_means_plain_allocations, 1, STAND_IN_QUIRK = "no-virtual-memory"),
    trouble!(so_does_a_mapping_that_never_works, 1, STAND_IN_QUIRK = "no-access"),
    trouble!(an_export_that_fails_late_is_no_capability, 0, STAND_IN_QUIRK = "false-export"),
    trouble!(early_exhaustion_is_rolled_back, 0, STAND_IN_QUIRK = "early-exhaustion"),
    trouble!(headroom_avoids_early_exhaustion, 0, STAND_IN_QUIRK = "early-exhaustion"),
    trouble!(an_overcommitting_driver_is_not_overcommitted, 0, STAND_IN_QUIRK = "overcommit"),
    trouble!(an_overcommitting_driver_leaves_others_their_memory, 0, STAND_IN_QUIRK = "overcommit"),
    trouble!(a_driver_that_has_more_than_it_reports_is_asked, 0, STAND_IN_QUIRK = "hidden-cache"),
    trouble!(
        a_search_for_the_size_backs_off_at_early_exhaustion,
        0,
        STAND_IN_QUIRK = "early-exhaustion"
    ),
    trouble!(a_false_claim_of_rdma_costs_only_the_flag, 0, STAND_IN_QUIRK = "false-rdma"),
    trouble!(host_pages_lie_elsewhere_if_their_node_is_full, 0, STAND_IN_QUIRK = "full-node"),
    trouble!(host_pages_need_no_permission_for_a_node, 0, STAND_IN_QUIRK = "forbidden-node"),
    trouble!(a_device_that_is_not_used_is_not_opened, 0),
    trouble!(a_peer_copies_old_new_and_moved_pages, 0),
    trouble!(a_block_waits_for_a_peers_copy, 0),
    trouble!(a_peer_gets_no_context_from_being_added, 0),
    trouble!(a_fatal_code_loses_the_device, 0),
    trouble!(a_code_of_a_newer_driver_is_kept, 0),
    trouble!(a_whole_block_has_a_fabric_handle_where_there_are_any, 0, STAND_IN_QUIRK = "fabric"),
    trouble!(
        a_fabric_that_is_not_permitted_is_done_without,
        0,
        STAND_IN_QUIRK = "forbidden-fabric"
    ),
    trouble!(a_device_without_rdma_is_not_asked_for_it, 0, STAND_IN_QUIRK = "no-rdma"),
    trouble!(host_pages_lie_on_the_node_next_to_their_gpu, 0, STAND_IN_QUIRK = "numa"),
    trouble!(an_integrated_gpu_leaves_the_system_room, 0, STAND_IN_QUIRK = "integrated"),
];

/// Those that need nothing of a stand-in, and so run on a GPU too.
pub const ON_ANY_DRIVER: &[Trouble] = &[
    trouble!(a_network_card_can_reach_every_kind_of_block, 0),
    trouble!(a_whole_block_can_be_exported_by_another_library, 0),
    trouble!(host_pages_lie_on_the_node_that_the_driver_names, 0),
    trouble!(a_trim_waits_for_a_green_contexts_default_stream, 0),
    trouble!(a_green_contexts_default_stream_waits_for_reused_pages, 0),
];

/// Sizes that keep changing, with up to 7/8 of the device live, leave holes of every size.
fn eight_streams_make_do_with_few_addresses() {
    let queues = [0; 8].map(Queue::on);
    let (mut live, mut seed) = (Vec::<(Queue, u64, usize, u64)>::new(), 1u64);
    let mut random = |bound: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 24) as usize % bound
    };
    for tag in 0..1500 {
        let largest = [MIB, 16 * MIB, 128 * MIB, 256 * MIB][random(4)];
        let (queue, size) = (queues[random(8)], 8 + random(largest));
        while live.iter().map(|block| block.2).sum::<usize>() + size > 7 * GIB {
            let (queue, block, size, tag) = live.swap_remove(random(live.len()));
            assert_eq!(queue.read(block + size as u64 - 8), tag);
            queue.free(block);
        }
        let block = queue.allocate(size);
        queue.write(block + size as u64 - 8, tag);
        live.push((queue, block, size, tag));
    }
    assert!(stats(0).moved_page_count > 0);
}

fn addresses_that_end_are_reported_as_such() {
    let queue = Queue::on(0);
    let (blocks, status) = queue.fill(256 * MIB);
    assert_eq!(status, PAGELOOM_OUT_OF_ADDRESS_SPACE, "{}", last_error());
    assert!(last_error().contains("out of addresses") && blocks.len() >= 12, "{}", blocks.len());
    blocks.into_iter().for_each(|block| queue.free(block));
    // No one of the reservations so far is that large.
    queue.write(queue.allocate(3 * GIB), 1);
}

fn works_on_plain_allocations() {
    for queue in [0, 1].map(Queue::on) {
        let block = queue.allocate(3 * MIB);
        queue.write(block, 7);
        assert_eq!(queue.read(block), 7);
        queue.free(block);
    }
    let device = pageloom::open_device(0).unwrap();
    let resource = Resource::current(&device).unwrap();
    let mut block = resource.allocate(3 * MIB, &device.create_stream().unwrap()).unwrap();
    sign(&mut block, 1);
    assert_signed(&block, 1);
    assert!(!device.capabilities().virtual_memory && stand_in().count(c"allocations") > 0);
    assert_eq!(stand_in().pages(), [0; 3]);
}

fn no_virtual_memory_means_plain_allocations() {
    let refusal = Device::open(BackendKind::Cuda.load().unwrap(), 0).unwrap_err();
    assert_eq!((refusal.kind(), refusal.code()), (ErrorKind::Unsupported, Some(801)));
    works_on_plain_allocations();
}

fn so_does_a_mapping_that_never_works() {
    let refusal = Device::open(BackendKind::Cuda.load().unwrap(), 0).unwrap_err();
    assert_eq!(refusal.code(), Some(999));
    works_on_plain_allocations();
}

fn an_export_that_fails_late_is_no_capability() {
    let device = pageloom::open_device(0).unwrap();
    let found = device.capabilities();
    assert_eq!((found.export, found.aliasing, stand_in().pages()), (false, true, [0; 3]));
    let exportable = MemoryOptions::default().exportable(true);
    let refusal = PhysicalMemory::with_options(&device, 2 * MIB, exportable).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);

    let queue = Queue::on(0);
    for pool in [PAGELOOM_ALLOCATOR, pool(PAGELOOM_POOL_FIXED), pool(PAGELOOM_POOL_WHOLE)] {
        let block = queue.try_in(pool, 3 * MIB).unwrap();
        queue.write(block, pool);
        assert_eq!(queue.read(block), pool);
    }
}

fn early_exhaustion_is_rolled_back() {
    let device = pageloom::open_device(0).unwrap();
    let (allocator, stream) = (Allocator::new(&device).unwrap(), device.create_stream().unwrap());
    let mut kept = allocator.allocate(5 * GIB, &stream).unwrap();
    kept.write(0, b"kept").unwrap();
    let state = || (stand_in().pages(), allocator.stats().held_bytes);
    let before = state();

    let error = allocator.allocate(2 * GIB, &stream).unwrap_err();
    assert_eq!((error.call(), error.code()), (Some("cuMemSetAccess"), Some(999)));
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_eq!(state(), before);
    allocator.audit().unwrap();
    allocator.allocate(GIB / 2, &stream).unwrap().write(0, b"next").unwrap();
    assert_eq!(kept.read_to_vec(0..4).unwrap(), b"kept");
}

fn headroom_avoids_early_exhaustion() {
    // SAFETY: it is a C string.
    ok(unsafe { pageloom_configure(c"headroom=2GiB".as_ptr()) });
    let queue = Queue::on(0);
    // Unlike a cap, the headroom allows for what others hold.
    let another_users = made!(cuMemAlloc_v2(GIB));
    let (blocks, status) = queue.fill(GIB);
    assert_eq!((blocks.len(), status), (5, PAGELOOM_OUT_OF_MEMORY), "{}", last_error());
    assert!(last_error().contains("headroom"), "{}", last_error());
    for kind in [PAGELOOM_POOL_FIXED, PAGELOOM_POOL_WHOLE, PAGELOOM_POOL_PLAIN] {
        assert_eq!(queue.try_in(pool(kind), 2 * MIB), Err(PAGELOOM_OUT_OF_MEMORY));
    }

    [1, 3].into_iter().for_each(|index| queue.free(blocks[index]));
    queue.write(queue.allocate(2 * GIB), 1);
    must!(cuMemFree_v2(another_users));
    assert_eq!(queue.fill(GIB).0.len(), 1);

    let builder = Allocator::builder(&pageloom::open_device(0).unwrap());
    let refusal = builder.headroom_bytes(8 * GIB).build().unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidArgument);
}

fn an_overcommitting_driver_is_not_overcommitted() {
    let queue = Queue::on(0);
    must!(cuMemFree_v2(made!(cuMemAlloc_v2(9 * GIB))));
    ok(pageloom_set_cap(0, usize::MAX));
    let (blocks, status) = queue.fill(GIB);
    assert_eq!((blocks.len(), status), (8, PAGELOOM_OUT_OF_MEMORY));
    for kind in [PAGELOOM_POOL_FIXED, PAGELOOM_POOL_WHOLE, PAGELOOM_POOL_PLAIN] {
        assert_eq!(queue.try_in(pool(kind), 2 * MIB), Err(PAGELOOM_OUT_OF_MEMORY));
    }
    [1, 3].into_iter().for_each(|index| queue.free(blocks[index]));
    queue.write(queue.allocate(2 * GIB), 1);
    assert_eq!(stats(0).peak_held_bytes, 8 * GIB as u64);

    let device = pageloom::open_device(1).unwrap();
    let mut segment = ExpandableSegment::builder(&device).page_bytes(GIB).build().unwrap();
    segment.map(0..8 * GIB).unwrap();
    assert_eq!(segment.map(8 * GIB..9 * GIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

fn an_overcommitting_driver_leaves_others_their_memory() {
    let queue = Queue::on(0);
    made!(cuMemAlloc_v2(3 * GIB));
    let (blocks, status) = queue.fill(GIB);
    assert_eq!((blocks.len(), status), (5, PAGELOOM_OUT_OF_MEMORY));
    for kind in [PAGELOOM_POOL_FIXED, PAGELOOM_POOL_WHOLE, PAGELOOM_POOL_PLAIN] {
        assert_eq!(queue.try_in(pool(kind), 2 * MIB), Err(PAGELOOM_OUT_OF_MEMORY));
    }
    let device = pageloom::open_device(0).unwrap();
    let refusal = ExpandableSegment::new(&device).unwrap().map(0..1).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
    // The host's memory does not end with the device's.
    let pinned = Resource::new(PlainResource::new(&device, MemoryKind::Host));
    pinned.allocate(MIB, &device.create_stream().unwrap()).unwrap();
}

fn a_driver_that_has_more_than_it_reports_is_asked() {
    let (blocks, status) = Queue::on(0).fill(GIB);
    assert_eq!((blocks.len(), status), (8, PAGELOOM_OUT_OF_MEMORY));
}

/// As a search for the batch size does, it halves the size after each out-of-memory error, and only then.
fn a_search_for_the_size_backs_off_at_early_exhaustion() {
    let (queue, mut size) = (Queue::on(0), 7 * GIB);
    for pool in [PAGELOOM_ALLOCATOR, pool(PAGELOOM_POOL_FIXED), pool(PAGELOOM_POOL_WHOLE)] {
        while let Err(status) = queue.try_in(pool, size) {
            assert_eq!(status, PAGELOOM_OUT_OF_MEMORY, "{}", last_error());
            size /= 2;
        }
    }
    assert_eq!(size, 7 * GIB / 16);
}

fn a_false_claim_of_rdma_costs_only_the_flag() {
    let (queue, device) = (Queue::on(0), pageloom::open_device(0).unwrap());
    queue.write(queue.allocate(3 * MIB), 1);
    assert!(device.capabilities().virtual_memory && device.capabilities().export);
    assert!(device.driver().unwrap().faults.iter().any(|fault| fault.contains("RDMA")));
}

fn a_device_that_is_not_used_is_not_opened() {
    let queue = Queue::on(1);
    let default = Queue { handle: 0, ..queue };
    let blocks = [queue, default, queue].map(|queue| queue.allocate(8 * MIB));
    let free_them = move || {
        queue.free(blocks[0]);
        default.free(blocks[1]);
        let last = blocks[2] as *mut c_void;
        // SAFETY: no work uses the block.
        ok(unsafe { pageloom_deallocate(last, PAGELOOM_ALLOCATOR, null_mut(), null_mut()) });
        ok(pageloom_trim(1));
        assert_eq!((stats(1).held_bytes, made!(cuCtxGetCurrent())), (0, 0));
    };
    std::thread::spawn(free_them).join().unwrap();
    assert_eq!([0, 1].map(is_open), [false, true]);
}

fn a_peer_copies_old_new_and_moved_pages() {
    let [owner, peer] = [0, 1].map(Queue::on);
    let (size, theirs) = (64 * MIB, peer.allocate(8));
    let old = [size; 4].map(|size| owner.allocate(size));
    assert_eq!(peer.copy(theirs, old[1]), INVALID_VALUE);
    [0, 2].into_iter().for_each(|index| owner.free(old[index]));
    // Its addresses stay mapped, and come back below.
    owner.free(owner.allocate(2 * size));
    assert!(stats(0).moved_page_count > 0);

    ok(pageloom_add_peer(0, 1));
    let new = [2 * size, 16 * size, 100].map(|size| (owner.allocate(size), size));
    let fixed = owner.try_in(pool(PAGELOOM_POOL_FIXED), size).unwrap();
    for (tag, (block, size)) in (1..).zip(new.into_iter().chain([(old[1], size), (fixed, size)])) {
        let (first, last) = (block, block + size as u64 - 8);
        owner.write(first, tag);
        assert_eq!([peer.copy(theirs, first), peer.copy(last, theirs)], [SUCCESS; 2]);
        assert_eq!([peer.read(theirs), owner.read(last)], [tag; 2]);
    }
    assert_eq!(owner.copy(old[1], theirs), INVALID_VALUE, "access goes one way");
    assert_eq!(pageloom_add_peer(0, 2), PAGELOOM_INVALID_ARGUMENT);
}

fn a_block_waits_for_a_peers_copy() {
    let [owner, peer] = [0, 1].map(Queue::on);
    ok(pageloom_add_peer(0, 1));
    ok(pageloom_set_cap(0, 8 * MIB));
    let (block, theirs) = (owner.allocate(8 * MIB), peer.allocate(8));
    owner.write(block, 1);
    stand_in().paused(|| {
        assert_eq!(peer.copy(theirs, block), SUCCESS);
        // SAFETY: the stream is that device's, and lasts.
        ok(unsafe { pageloom_record_stream(block as *mut c_void, 1, peer.raw(), 0) });
        owner.free(block);
        assert_eq!(owner.allocate(8 * MIB), block);
        owner.write(block, 2);
    });
    assert_eq!(peer.read(theirs), 1);
}

fn a_peer_gets_no_context_from_being_added() {
    let owner = Queue::on(0);
    let block = owner.try_in(pool(PAGELOOM_POOL_WHOLE), 8).unwrap();
    owner.write(block, 7);
    ok(pageloom_add_peer(0, 1));
    ok(pageloom_synchronize(0));
    assert!(!is_open(1), "a context takes hundreds of MiB of the peer's memory");

    // The application opens the peer by itself, and Pageloom is never told.
    let peer = Queue::on(1);
    let (theirs, done) = (made!(cuMemAlloc_v2(8usize)), made!(cuEventCreate(2u32)));
    stand_in().paused(|| {
        assert_eq!(peer.copy(theirs, block), SUCCESS);
        must!(cuEventRecord(done, peer.handle));
        ok(pageloom_synchronize(0));
        must!(cuEventQuery(done));
    });
    assert_eq!(peer.read(theirs), 7);
}
