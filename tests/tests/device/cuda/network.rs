//! What a network library asks of memory before it registers it.

use pageloom_abi::*;
use pageloom_tests::MIB;

use super::calls::{Queue, pool};
use super::{SUCCESS, cu, made, must};
use crate::child::SKIPPED;

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR` and `CU_MEM_HANDLE_TYPE_FABRIC`.
const DESCRIPTOR: u64 = 1;
const FABRIC: u64 = 8;

/// `CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES`.
fn handle_types(address: u64) -> u64 {
    made!(cuPointerGetAttribute(14u32, address))
}

/// `CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE`.
fn is_rdma_capable(address: u64) -> bool {
    made!(cuPointerGetAttribute(15u32, address)) != 0
}

/// An ordinary block, and one each of a fixed, a whole and a shareable pool.
fn blocks() -> [u64; 4] {
    let queue = Queue::on(0);
    let [fixed, whole, shareable] =
        [PAGELOOM_POOL_FIXED, PAGELOOM_POOL_WHOLE, PAGELOOM_POOL_SHAREABLE].map(pool);
    [PAGELOOM_ALLOCATOR, fixed, whole, shareable].map(|pool| queue.try_in(pool, 3 * MIB).unwrap())
}

pub fn a_network_card_can_reach_every_kind_of_block() {
    let blocks = blocks();
    // `CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED`.
    if made!(cuDeviceGetAttribute(110u32, 0i32)) == 0 {
        return eprintln!("{SKIPPED}the device has no GPUDirect RDMA for virtual memory");
    }
    assert_eq!(blocks.map(is_rdma_capable), [true; 4]);
}

/// NCCL takes the handle of a block that it registers, and exports that to the other ranks.
pub fn a_whole_block_can_be_exported_by_another_library() {
    let [.., whole, shareable] = blocks();
    assert_eq!([whole, shareable].map(|block| handle_types(block) & DESCRIPTOR), [DESCRIPTOR; 2]);
    let (memory, mut descriptor) = (made!(cuMemRetainAllocationHandle(whole)), -1i32);
    let exported = cu!(cuMemExportToShareableHandle(&raw mut descriptor, memory, 1u32, 0u64));
    must!(cuMemRelease(memory));
    assert!(exported == SUCCESS && descriptor >= 0, "{exported}");
}

/// Every page has a descriptor, so that any block can be shared in place.
pub fn a_whole_block_has_a_fabric_handle_where_there_are_any() {
    assert_eq!(
        blocks().map(handle_types),
        [DESCRIPTOR, DESCRIPTOR, DESCRIPTOR | FABRIC, DESCRIPTOR | FABRIC]
    );
}

pub fn a_fabric_that_is_not_permitted_is_done_without() {
    assert_eq!(blocks().map(handle_types), [DESCRIPTOR, DESCRIPTOR, DESCRIPTOR, DESCRIPTOR]);
}

pub fn a_device_without_rdma_is_not_asked_for_it() {
    assert_eq!(blocks().map(is_rdma_capable), [false; 4]);
}
