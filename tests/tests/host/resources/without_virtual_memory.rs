//! A device that has only plain allocations.

use pageloom::backends::HostBackend;
use pageloom::hal::Device;
use pageloom::resource::{MemoryResource, Resource, WholeResource};
use pageloom::{Allocator, ErrorKind, FixedPool, Result, owner_of};
use pageloom_tests::{MIB, assert_signed, sign};

use super::{assert_refused, in_a_child};

fn device() -> Result<Device<HostBackend>> {
    Device::open_plain(HostBackend::builder().virtual_memory(false).build()?, 0)
}

#[test]
fn the_default_resource_works_and_says_once_what_it_is() -> Result<()> {
    if let Some(stderr) = in_a_child(&[]) {
        assert_eq!(stderr.matches("has no virtual memory").count(), 1, "{stderr}");
        return Ok(());
    }
    for device in [device()?, device()?] {
        let resource = Resource::current(&device)?;
        let mut block = resource.allocate(3 * MIB, &device.create_stream()?)?;
        sign(&mut block, 1);
        assert_signed(&block, 1);
        assert_eq!(owner_of(block.address() + MIB).unwrap().pool, resource.id());
    }
    Ok(())
}

#[test]
fn the_allocator_keeps_its_cap_and_gives_idle_memory_back() -> Result<()> {
    let device = device()?;
    let (allocator, stream) =
        (Allocator::builder(&device).cap_bytes(8 * MIB).build()?, device.create_stream()?);
    let used = || device.total_bytes() - device.free_bytes().unwrap().unwrap();
    drop([(); 4].map(|()| allocator.allocate(2 * MIB, &stream).unwrap()));
    let block = allocator.allocate(8 * MIB, &stream)?;
    assert_refused(allocator.allocate(1, &stream), ErrorKind::OutOfMemory, "cap of 8 MiB");
    assert_eq!((used(), allocator.stats().reserved_bytes), (8 * MIB, 0));
    drop(block);

    let fixed = FixedPool::new(&allocator);
    drop(fixed.allocate(MIB, &stream)?);
    assert_eq!(allocator.trim()?, 0);
    drop(fixed);
    assert_eq!((allocator.trim()?, used()), (8 * MIB, 0));
    allocator.audit()
}

#[test]
fn whole_mappings_are_unsupported() -> Result<()> {
    let device = device()?;
    let whole = WholeResource::under(&Allocator::new(&device)?);
    let refusal = whole.allocate_raw(1, 512, &device.create_stream()?);
    assert_refused(refusal, ErrorKind::Unsupported, "virtual memory");
    Ok(())
}
