//! Blocks that are freed by their address.

use pageloom::ErrorKind::InvalidArgument;
use pageloom::resource::MemoryResource;
use pageloom::{Address, Allocator, FixedPool, Result};
use pageloom_tests::{MIB, Rig, Spy, scatter};

use super::{assert_refused, free};

fn free_raw(allocator: &Allocator<Spy>, address: Address) -> Result<usize> {
    // SAFETY: the tests free their own blocks, or addresses that are refused.
    unsafe { allocator.free_raw(address) }
}

#[test]
fn only_the_start_of_a_live_raw_block_can_be_freed() -> Result<()> {
    let rig = Rig::new(true);
    let (allocator, other) = (rig.allocator(8).build()?, rig.allocator(8).build()?);
    let (stream, fixed) = (rig.held_stream(), FixedPool::new(&allocator));
    let (raw, owned) =
        (allocator.allocate_raw(2000, 512, &stream)?, allocator.allocate(9, &stream)?);
    let others = other.allocate_raw(2000, 512, &stream)?;
    let fixeds = fixed.allocate_raw(2000, 512, &stream)?;
    let before = allocator.stats();
    for wrong in [raw + 512, owned.address(), others, Address(0), Address(u64::MAX)] {
        assert_refused(free_raw(&allocator, wrong), InvalidArgument, &wrong.to_string());
        let recorded = allocator.record_stream_raw(wrong, &stream);
        assert_refused(recorded, InvalidArgument, "no live block");
    }
    assert_refused(free(&allocator, fixeds, 2000, &stream), InvalidArgument, "another pool's");
    assert_refused(free(&fixed, raw, 2000, &stream), InvalidArgument, "another pool's");
    assert_eq!(allocator.stats(), before);

    for (allocator, address) in [(&allocator, raw), (&allocator, fixeds), (&other, others)] {
        assert_eq!(free_raw(allocator, address)?, 2000);
        assert_refused(free_raw(allocator, address), InvalidArgument, "freed before");
    }
    allocator.audit()
}

#[test]
fn a_block_that_another_stream_used_is_not_reused_until_that_has_passed() -> Result<()> {
    for is_recorded in [true, false] {
        let rig = Rig::new(true);
        let (allocator, own) = (rig.allocator(64).build()?, rig.device.create_stream()?);
        let (other, address) = (rig.held_stream(), allocator.allocate_raw(4 * MIB, 512, &own)?);
        if is_recorded {
            allocator.record_stream_raw(address, &other)?;
        }
        free(&allocator, address, 4 * MIB, if is_recorded { &own } else { &other })?;
        assert_eq!((allocator.stats().live_bytes, allocator.stats().deferred_bytes), (0, 4 * MIB));
        assert_refused(free_raw(&allocator, address), InvalidArgument, "freed before");

        let early = allocator.allocate(4 * MIB, &own)?;
        assert_ne!(early.address(), address);
        rig.host.resume(other.handle());
        assert_eq!(allocator.allocate(4 * MIB, &own)?.address(), address);
    }
    Ok(())
}

#[test]
fn another_thread_can_free_a_block_on_moved_pages() -> Result<()> {
    let rig = Rig::new(true);
    let (allocator, stream) = (rig.allocator(16).build()?, rig.held_stream());
    let _kept = scatter(&allocator, &stream, 4, 4 * MIB);
    let address = allocator.allocate_raw(8 * MIB, 512, &stream)?;
    assert!(allocator.stats().moved_page_count > 0);
    let freed = std::thread::scope(|scope| scope.spawn(|| free_raw(&allocator, address)).join());
    assert_eq!((freed.unwrap()?, allocator.stats().live_bytes), (8 * MIB, 8 * MIB));
    allocator.audit()
}
