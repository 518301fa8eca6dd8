//! Growable buffers, sleep and sharing.

use libtest_mimic::Completion;
use pageloom::hal::Access;
use pageloom::resource::Resource;
use pageloom::share::{Import, ShareableResource};
use pageloom::{Allocator, Contents, Device, ErrorKind, GrowableBuffer, Result, Tag};
use pageloom_tests::{MIB, assert_signed, eventually, sign, sleep};

mod everywhere {
    use super::*;

    crate::tests![
        a_buffer_grows_in_place_and_holds_no_more_than_its_length,
        a_buffer_gives_back_its_middle,
        forks_start_with_the_prefix_and_grow_apart,
        a_tag_sleeps_and_wakes_beside_other_blocks,
    ];
}

pub fn tests() -> Vec<(&'static str, crate::Test)> {
    let mut tests = everywhere::tests();
    let sharing = |device: &Device| {
        if !device.capabilities().export {
            return Ok(Completion::ignored_with("the device cannot export memory"));
        }
        Ok(an_import_has_the_block_and_zeros(device).map(|()| Completion::Completed)?)
    };
    tests.push(("an_import_has_the_block_and_zeros", Box::new(sharing)));
    tests
}

fn a_buffer_grows_in_place_and_holds_no_more_than_its_length(device: &Device) -> Result<()> {
    let (allocator, stream) = (Allocator::new(device)?, device.create_stream()?);
    drop(allocator.allocate(100 * MIB, &stream)?);
    stream.synchronize()?;
    allocator.trim()?;
    let mut buffer = GrowableBuffer::new(&allocator, 256 * MIB, &stream)?;
    let (address, ends) = (buffer.address(), (1..=16).map(|step| step * 16 * MIB));
    for end in ends.clone() {
        buffer.resize(end)?;
        buffer.write(end - 8, &end.to_le_bytes())?;
    }
    for end in ends {
        assert_eq!(buffer.read_to_vec(end - 8..end)?, end.to_le_bytes());
    }
    assert_eq!((buffer.address(), allocator.stats().peak_held_bytes), (address, 256 * MIB));
    assert_eq!(buffer.resize(256 * MIB + 1).unwrap_err().kind(), ErrorKind::InvalidArgument);

    buffer.resize(3 * MIB)?;
    assert_eq!((buffer.len(), allocator.stats().live_bytes), (3 * MIB, 4 * MIB));
    drop(buffer);
    allocator.trim()?;
    assert_eq!((allocator.stats().held_bytes, pageloom::owner_of(address)), (0, None));
    Ok(())
}

fn a_buffer_gives_back_its_middle(device: &Device) -> Result<()> {
    let allocator = Allocator::builder(device).cap_bytes(32 * MIB).build()?;
    let stream = device.create_stream()?;
    let mut buffer = GrowableBuffer::new(&allocator, 64 * MIB, &stream)?;
    buffer.resize(32 * MIB)?;
    buffer.write(30 * MIB, b"kept")?;
    assert_eq!(buffer.resize(34 * MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);

    buffer.decommit(MIB..31 * MIB)?;
    assert_eq!((buffer.len(), buffer.committed_bytes()), (32 * MIB, 4 * MIB));
    assert_eq!(buffer.write(2 * MIB, b"gone").unwrap_err().kind(), ErrorKind::InvalidArgument);
    sign(&mut allocator.allocate(28 * MIB, &device.create_stream()?)?, 1);
    buffer.commit(36 * MIB..64 * MIB)?;
    assert_eq!(buffer.read_to_vec(30 * MIB..30 * MIB + 4)?, b"kept");
    allocator.audit()
}

fn forks_start_with_the_prefix_and_grow_apart(device: &Device) -> Result<()> {
    let (allocator, prefix) = (Allocator::new(device)?, 9 * MIB);
    let mut parent = GrowableBuffer::new(&allocator, 64 * MIB, &device.create_stream()?)?;
    parent.resize(prefix)?;
    parent.fill(0..prefix, 0xaa)?;
    let mut forks = Vec::new();
    for number in 0..3 {
        let mut fork = parent.fork(prefix, &device.create_stream()?)?;
        fork.resize(12 * MIB)?;
        fork.fill(prefix..12 * MIB, number)?;
        forks.push(fork);
    }
    drop(parent);
    allocator.trim()?;
    let shared = if device.capabilities().aliasing && device.capabilities().enforced_read_only {
        8 * MIB
    } else {
        0
    };
    assert_eq!(allocator.stats().held_bytes, shared + 3 * (12 * MIB - shared));
    for (number, fork) in (0..).zip(forks) {
        assert_eq!(fork.shared_bytes(), shared);
        assert!(
            fork.read_to_vec(0..12 * MIB)? == [vec![0xaa; prefix], vec![number; 3 * MIB]].concat()
        );
    }
    allocator.trim()?;
    assert_eq!(allocator.stats().held_bytes, 0);
    allocator.audit()
}

fn a_tag_sleeps_and_wakes_beside_other_blocks(device: &Device) -> Result<()> {
    let (allocator, streams) =
        (Allocator::new(device)?, [device.create_stream()?, device.create_stream()?]);
    let (tag, mut tagged, mut others) = (Tag::new(&allocator), Vec::new(), Vec::new());
    for (number, len) in (0..).zip([100, 200 * MIB, 3 * MIB + 9, 4000, 50 * MIB]) {
        let stream = &streams[number as usize % 2];
        tagged.push(tag.allocate(len, stream)?);
        others.push(allocator.allocate(len / 16, stream)?);
        sign(tagged.last_mut().unwrap(), number);
        sign(others.last_mut().unwrap(), 10 + number);
    }
    let sleeping: usize = tagged.iter().map(|block| block.len()).sum();
    for _ in 0..2 {
        let held = allocator.stats().held_bytes;
        sleep(&tag, Contents::Save)?;
        let stats = allocator.stats();
        assert!(stats.held_bytes <= held - sleeping && stats.sleeping_bytes == sleeping);
        sign(&mut allocator.allocate(240 * MIB, &streams[0])?, 99);
        allocator.audit()?;
        allocator.trim()?;

        tag.wake()?;
        (0..).zip(&tagged).for_each(|(number, block)| assert_signed(block, number));
        (10..).zip(&others).for_each(|(number, block)| assert_signed(block, number));
        allocator.audit()?;
    }
    Ok(())
}

fn an_import_has_the_block_and_zeros(device: &Device) -> Result<()> {
    let exporter = Allocator::new(device)?;
    let shareable = ShareableResource::under(&exporter)?;
    let (importer, stream) = (Allocator::new(device)?, device.create_stream()?);
    let resource = Resource::new(shareable.clone());
    resource.allocate(6 * MIB, &stream)?.write(0, &vec![0xff; 6 * MIB])?;

    let mut block = resource.allocate(6 * MIB, &stream)?;
    let ticket = shareable.export(block.address(), Access::ReadWrite)?;
    let import = Import::open(&importer, &ticket, Access::ReadWrite)?;
    assert!(import.read_to_vec(0..6 * MIB)?.iter().all(|&byte| byte == 0));
    block.write(5 * MIB, b"warp")?;
    import.write(5 * MIB + 4, b"weft")?;
    assert_eq!(block.read_to_vec(5 * MIB..5 * MIB + 8)?, b"warpweft");

    drop(block);
    assert_eq!(import.read_to_vec(5 * MIB..5 * MIB + 8)?, b"warpweft");
    drop(import);
    eventually(|| exporter.trim().is_ok() && exporter.stats().held_bytes == 0);
    let error = Import::open(&importer, &ticket, Access::ReadWrite).unwrap_err();
    assert!(error.to_string().contains("the block was freed"), "{error}");
    Ok(())
}
