//! NVIDIA's Arm machines: several NUMA nodes, and GPUs that share the host's memory.

use pageloom::Allocator;
use pageloom::hal::{Access, Location, MemoryKind, MemoryOptions, PhysicalMemory, Reservation};
use pageloom::resource::{PlainResource, Resource};
use pageloom_abi::PAGELOOM_OUT_OF_MEMORY;
use pageloom_tests::MIB;

use super::calls::Queue;
use super::{SUCCESS, cu, made, must};
use crate::child::SKIPPED;

const GIB: usize = 1 << 30;

/// The NUMA node that the driver made a host page of the device on.
fn node_of_a_host_page(index: u32) -> i32 {
    let device = pageloom::open_device(index).unwrap();
    let on_host = MemoryOptions::default().location(Location::Host);
    let memory = PhysicalMemory::with_options(&device, 2 * MIB, on_host).unwrap();
    let addresses = Reservation::new(&device, 2 * MIB).unwrap();
    let mapping = addresses.map(0, &memory, Access::ReadWrite).unwrap();
    // `CUmemAllocationProp` has two numbers, and then the kind and the id of its location.
    let (handle, mut found) = (made!(cuMemRetainAllocationHandle(mapping.address().0)), [0u64; 4]);
    must!(cuMemGetAllocationPropertiesFromHandle(&raw mut found, handle));
    must!(cuMemRelease(handle));
    (found[1] >> 32) as i32
}

pub fn host_pages_lie_on_the_node_next_to_their_gpu() {
    assert_eq!([0, 1].map(node_of_a_host_page), [0, 1]);
}

/// A system without NUMA names the node -1, and has node 0.
pub fn host_pages_lie_on_the_node_that_the_driver_names() {
    let (_device, mut nearest) = (pageloom::open_device(0).unwrap(), 0i32);
    // `CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID`.
    if cu!(cuDeviceGetAttribute(&raw mut nearest, 134u32, 0i32)) != SUCCESS {
        return eprintln!("{SKIPPED}the driver is older than host pages");
    }
    assert_eq!(node_of_a_host_page(0), nearest.max(0));
}

/// The device has 8 GiB.
pub fn an_integrated_gpu_leaves_the_system_room() {
    let (blocks, status) = Queue::on(0).fill(GIB);
    assert_eq!((blocks.len(), status), (6, PAGELOOM_OUT_OF_MEMORY));

    let device = pageloom::open_device(1).unwrap();
    let allocator = Allocator::builder(&device).cap_bytes(usize::MAX).build().unwrap();
    assert!(device.is_integrated());
    let stream = device.create_stream().unwrap();
    drop(allocator.allocate(8 * GIB, &stream).unwrap());
    allocator.trim().unwrap();
    // It has no setting that could raise a lower cap.
    Resource::new(PlainResource::new(&device, MemoryKind::Device))
        .allocate(7 * GIB, &stream)
        .unwrap();
}

pub fn host_pages_lie_elsewhere_if_their_node_is_full() {
    let device = pageloom::open_device(0).unwrap();
    let allocator = Allocator::builder(&device).configure("cap=4MiB,spill=8MiB").unwrap();
    let allocator = allocator.spill_quietly().build().unwrap();
    let _block = allocator.allocate(10 * MIB, &device.create_stream().unwrap()).unwrap();
    assert_eq!(allocator.stats().spilled_bytes, 6 * MIB);
}

pub fn host_pages_need_no_permission_for_a_node() {
    host_pages_lie_elsewhere_if_their_node_is_full();
}
