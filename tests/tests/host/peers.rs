//! A peer reaches every mapping under an allocator, whichever of the two came first.

use pageloom::backends::HostBackend;
use pageloom::hal::{Access, Reservation, VirtualMemoryBackend};
use pageloom::resource::{MemoryResource, Resource, WholeResource};
use pageloom::share::{Import, ShareableResource};
use pageloom::{Address, Allocator, Device, ErrorKind, GrowableBuffer, Result};
use pageloom_tests::{Call, MIB, Rig, Spy};

fn two_devices() -> Result<(Rig, Device<Spy>)> {
    let rig = Rig::with(HostBackend::builder().device_count(2));
    let peer = Device::open(rig.spy.clone(), 1)?;
    Ok((rig, peer))
}

fn peers_access(rig: &Rig, mapping: Address) -> Access {
    // SAFETY: the host backend checks that a mapping starts there.
    unsafe { rig.host.get_access(0, mapping, 1) }.unwrap()
}

/// Runs `check` while there is a mapping of each kind. It gets their names and addresses, and the
/// access that a peer is due.
fn with_every_kind(
    allocator: &Allocator<Spy>,
    check: impl FnOnce(&[(&str, Address, Access)]) -> Result<()>,
) -> Result<()> {
    let stream = allocator.device().create_stream()?;
    let (whole, shareable) =
        (WholeResource::under(allocator), ShareableResource::under(allocator)?);
    let ordinary = allocator.allocate(4 * MIB, &stream)?;
    let block = Resource::new(whole.clone()).allocate(MIB, &stream)?;
    let addresses = Reservation::new(allocator.device(), 2 * MIB)?;
    let alias = whole.add_alias(block.address(), &addresses, 0, &stream)?;
    let revivable = Resource::new(whole.clone()).allocate(MIB, &stream)?.address();
    let sent = Resource::new(shareable.clone()).allocate(MIB, &stream)?;
    let ticket = shareable.export(sent.address(), Access::ReadWrite)?;
    let received = Import::open(allocator, &ticket, Access::ReadWrite)?;
    let read_only = Import::open(allocator, &ticket, Access::Read)?;
    let mut growable = GrowableBuffer::new(allocator, 8 * MIB, &stream)?;
    growable.resize(MIB)?;

    check(&[
        ("an ordinary block", ordinary.address(), Access::ReadWrite),
        ("a whole block", block.address(), Access::ReadWrite),
        ("an alias", alias, Access::ReadWrite),
        ("a freed whole block, which a request can revive", revivable, Access::ReadWrite),
        ("a sent block", sent.address(), Access::ReadWrite),
        ("a received block", received.address(), Access::ReadWrite),
        ("a block received for reading", read_only.address(), Access::Read),
        ("a growable buffer", growable.address(), Access::ReadWrite),
    ])?;
    whole.remove_alias(alias, MIB, &stream)?;
    whole.drain()
}

#[test]
fn a_peer_reaches_blocks_that_are_older_and_younger() -> Result<()> {
    for peer_is_older in [false, true] {
        let (rig, peer) = two_devices()?;
        let allocator = rig.allocator(64).build()?;
        if peer_is_older {
            allocator.add_peer(&peer)?;
        }
        with_every_kind(&allocator, |mappings| {
            allocator.add_peer(&peer)?;
            let wrong = mappings.iter().filter(|(_, at, due)| peers_access(&rig, *at) != *due);
            assert_eq!(wrong.map(|(name, ..)| *name).collect::<Vec<_>>(), [""; 0]);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_peer_that_one_mapping_refuses_reaches_none() -> Result<()> {
    let (rig, peer) = two_devices()?;
    let allocator = rig.allocator(64).build()?;
    with_every_kind(&allocator, |mappings| {
        for failing in 0..mappings.len() {
            rig.spy.fail(ErrorKind::Other, move |n, call| (n, call) == (failing, Call::SetAccess));
            assert_eq!(allocator.add_peer(&peer).unwrap_err().code(), Some(Spy::INJECTED));
            for (name, address, _) in mappings {
                assert_eq!(peers_access(&rig, *address), Access::None, "{name}");
            }
        }
        rig.spy.clear_hook();
        allocator.add_peer(&peer)
    })
}

#[test]
fn a_block_that_two_allocators_import_gets_the_peers_of_each() -> Result<()> {
    let (rig, peer) = two_devices()?;
    let (first, second) = (rig.allocator(64).build()?, rig.allocator(64).build()?);
    second.add_peer(&peer)?;
    let shareable = ShareableResource::under(&first)?;
    let block = Resource::new(shareable.clone()).allocate(MIB, &rig.device.create_stream()?)?;
    let ticket = shareable.export(block.address(), Access::ReadWrite)?;
    let _earlier = Import::open(&first, &ticket, Access::ReadWrite)?;
    let import = Import::open(&second, &ticket, Access::ReadWrite)?;
    assert_eq!(peers_access(&rig, import.address()), Access::ReadWrite);
    Ok(())
}
