//! The debug mode.

use pageloom::hal::{Address, Rows};
use pageloom::resource::MemoryResource;
use pageloom::{Contents, ErrorKind, Tag};
use pageloom_tests::{MIB, Rig, assert_signed, sign, sleep};

fn is_mapped(rig: &Rig, address: Address) -> bool {
    let mappings = rig.spy.outstanding().mappings;
    mappings
        .range(..=address)
        .next_back()
        .is_some_and(|(&start, &(size, _))| address < start + size)
}

#[test]
fn each_block_ends_at_an_unmapped_page() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(64).guard(true).build().unwrap(), rig.held_stream());
    let lens = [512, 1024, 2 * MIB, 5 * MIB + 512, 512];
    let mut blocks = lens.map(|len| allocator.allocate(len, &stream).unwrap());
    for (number, block) in (0..).zip(&mut blocks) {
        sign(block, number);
        assert!(!is_mapped(&rig, block.address() + block.len()), "{block:?}");
    }
    (0..).zip(&blocks).for_each(|(number, block)| assert_signed(block, number));
    let aligned = allocator.allocate_aligned(100, 8 * MIB, &stream).unwrap();
    assert!(aligned.address().0.is_multiple_of(8 << 20));
    assert_eq!(allocator.allocate(60 * MIB, &stream).unwrap_err().kind(), ErrorKind::OutOfMemory);
    allocator.audit().unwrap();
}

#[test]
fn a_freed_block_is_unmapped_after_its_work_and_its_address_is_not_reused() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(64).configure("guard=true").unwrap().build().unwrap();
    let (own, other, mut copy) = (rig.held_stream(), rig.held_stream(), [0; 4]);
    let mut block = allocator.allocate(100, &own).unwrap();
    let address = block.address();
    block.write(0, b"weft").unwrap();
    // SAFETY: the block is freed behind this stream, and that free waits for the copy.
    unsafe { other.copy_to_host(copy.as_mut_ptr(), Rows::one(address, 4)) }.unwrap();
    block.free_on(&other).unwrap();
    assert_eq!((&copy, allocator.stats().held_bytes), (b"weft", 0));

    for _ in 0..100 {
        let raw = allocator.allocate_raw(100, 512, &own).unwrap();
        assert!(is_mapped(&rig, raw) && !is_mapped(&rig, address));
        // SAFETY: the block has no work.
        unsafe { allocator.free_raw(raw) }.unwrap();
        assert!(!is_mapped(&rig, raw));
    }
}

#[test]
fn guarded_blocks_sleep_and_wake() {
    let rig = Rig::new(false);
    let (allocator, stream) = (rig.allocator(64).guard(true).build().unwrap(), rig.held_stream());
    let tag = Tag::new(&allocator);
    let mut block = tag.allocate(1024, &stream).unwrap();
    sign(&mut block, 1);
    sleep(&tag, Contents::Save).and_then(|()| tag.wake()).unwrap();
    assert_signed(&block, 1);
    assert!(!is_mapped(&rig, block.address() + 1024));
}

#[test]
fn a_sleeping_guarded_block_can_outlive_its_allocator() {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(64).guard(true).build().unwrap(), rig.held_stream());
    let tag = Tag::new(&allocator);
    let block = tag.allocate(1024, &stream).unwrap();
    sleep(&tag, Contents::Drop).unwrap();
    drop((tag, allocator, block, stream));
    assert_eq!(rig.spy.outstanding(), Default::default());
}
