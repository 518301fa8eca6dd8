//! Cases for addresses, physical memory and mappings.

use std::os::fd::AsFd;

use super::{Checked, Conforming, list_cases, needs, pattern, refused, same};
use crate::ErrorKind::{InvalidArgument, OutOfAddressSpace, OutOfMemory, Unsupported};
use crate::{Access, Device, Location, Mapping, MemoryOptions, PhysicalMemory, Reservation};

list_cases![
    granularity_is_a_power_of_two_for_every_size,
    reservations_are_aligned_and_disjoint,
    sizes_that_are_not_whole_are_refused,
    too_much_has_the_right_error_kind,
    the_smallest_page_can_be_mapped,
    contents_follow_a_page_to_a_new_address,
    an_address_can_be_mapped_again,
    misplaced_mappings_are_refused,
    neighbours_have_their_own_access,
    unmapping_leaves_the_neighbours,
    copies_need_access_and_bounds,
    an_alias_shares_its_bytes,
    a_second_mapping_needs_aliasing,
    host_pages_hold_bytes,
    exported_memory_outlives_its_creator,
    only_exportable_memory_is_exported,
    owners_can_be_dropped_in_any_order,
    a_fresh_thread_can_map,
    a_peer_reads_what_it_was_granted,
];

/// A reservation of 16 pages, and the page size.
pub(super) fn addresses<B: Conforming>(device: &Device<B>) -> Checked<(Reservation<B>, usize)> {
    let page = device.granularity().recommended;
    Ok((Reservation::new(device, 16 * page)?, page))
}

/// Maps new memory at `offset`.
pub(super) fn fresh<B: Conforming>(
    addresses: &Reservation<B>,
    offset: usize,
    size: usize,
) -> Checked<Mapping<B>> {
    let memory = PhysicalMemory::new(addresses.device(), size)?;
    Ok(addresses.map(offset, &memory, Access::ReadWrite)?)
}

/// Writes all of `mapping`, and reads it back.
fn holds_bytes<B: Conforming>(mapping: &mut Mapping<B>) -> Checked {
    let bytes = pattern(1, mapping.size());
    mapping.write(0, &bytes)?;
    same(mapping.read_to_vec(0..bytes.len())?, bytes)
}

fn granularity_is_a_power_of_two_for_every_size<B: Conforming>(device: &Device<B>) -> Checked {
    for size in [1, 64 << 10, 2 << 20, 1 << 30] {
        let unit = device.granularity_for(size)?;
        same((unit.minimum.is_power_of_two(), unit.recommended.is_power_of_two()), (true, true))?;
        same(unit.recommended % unit.minimum, 0)?;
        same(device.granularity().minimum % unit.minimum, 0)?;
    }
    Ok(())
}

fn reservations_are_aligned_and_disjoint<B: Conforming>(device: &Device<B>) -> Checked {
    let ((a, page), (b, _)) = (addresses(device)?, addresses(device)?);
    same((a.address().0 % page as u64, b.address().0 % page as u64), (0, 0))?;
    same(a.address().0.abs_diff(b.address().0) >= a.size() as u64, true)
}

fn sizes_that_are_not_whole_are_refused<B: Conforming>(device: &Device<B>) -> Checked {
    let page = device.granularity().minimum;
    for size in [0, 100, page + page / 32, usize::MAX] {
        refused(Reservation::new(device, size), InvalidArgument)?;
        refused(PhysicalMemory::new(device, size), InvalidArgument)?;
    }
    Ok(())
}

fn too_much_has_the_right_error_kind<B: Conforming>(device: &Device<B>) -> Checked {
    refused(Reservation::new(device, 1 << 60), OutOfAddressSpace)?;
    refused(PhysicalMemory::new(device, 1 << 50), OutOfMemory)?;
    let (addresses, page) = addresses(device)?;
    holds_bytes(&mut fresh(&addresses, 0, page)?)
}

fn the_smallest_page_can_be_mapped<B: Conforming>(device: &Device<B>) -> Checked {
    let smallest = device.granularity_for(1)?.minimum;
    holds_bytes(&mut fresh(&addresses(device)?.0, smallest, smallest)?)
}

fn contents_follow_a_page_to_a_new_address<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    let (memory, bytes) = (PhysicalMemory::new(device, 3 * page)?, pattern(2, 3 * page));
    let mut here = addresses.map(0, &memory, Access::ReadWrite)?;
    here.write(0, &bytes)?;
    here.unmap()?;
    let there = addresses.map(7 * page, &memory, Access::Read)?;
    same(there.address(), addresses.address() + 7 * page)?;
    same(there.read_to_vec(0..3 * page)?, bytes)?;
    there.unmap()?;
    Ok(memory.release()?)
}

fn an_address_can_be_mapped_again<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    let memories = [PhysicalMemory::new(device, page)?, PhysicalMemory::new(device, page)?];
    for (seed, memory) in (0..).zip(&memories) {
        addresses.map(0, memory, Access::ReadWrite)?.write(0, &pattern(seed, 64))?;
    }
    for (seed, memory) in (0..).zip(&memories) {
        same(addresses.map(0, memory, Access::Read)?.read_to_vec(0..64)?, pattern(seed, 64))?;
    }
    Ok(())
}

fn misplaced_mappings_are_refused<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    let mut taken = fresh(&addresses, 4 * page, 2 * page)?;
    let memory = PhysicalMemory::new(device, 2 * page)?;
    for offset in [4096, 3 * page, 4 * page, 5 * page, 15 * page, usize::MAX / page * page] {
        refused(addresses.map(offset, &memory, Access::ReadWrite), InvalidArgument)?;
    }
    holds_bytes(&mut taken)?;
    holds_bytes(&mut addresses.map(6 * page, &memory, Access::ReadWrite)?)
}

fn neighbours_have_their_own_access<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    let (mut a, mut b) = (fresh(&addresses, 0, page)?, fresh(&addresses, page, page)?);
    a.write(0, b"warp")?;
    for access in [Access::Read, Access::None, Access::ReadWrite] {
        a.set_access(device, access)?;
        same((a.access(device)?, b.access(device)?), (access, Access::ReadWrite))?;
        holds_bytes(&mut b)?;
    }
    same(&a.read_to_vec(0..4)?[..], b"warp")
}

fn unmapping_leaves_the_neighbours<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    let mut left = fresh(&addresses, 0, page)?;
    let middle = fresh(&addresses, page, 2 * page)?;
    let mut right = fresh(&addresses, 3 * page, page)?;
    middle.unmap()?;
    same((addresses.is_vacant(page..3 * page), addresses.is_vacant(0..page + 1)), (true, false))?;
    holds_bytes(&mut left)?;
    holds_bytes(&mut right)
}

fn copies_need_access_and_bounds<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    let mut mapping = fresh(&addresses, 0, page)?;
    refused(mapping.write(page - 1, b"ab"), InvalidArgument)?;
    refused(mapping.write(usize::MAX, b"ab"), InvalidArgument)?;
    refused(mapping.read_to_vec(0..page + 1), InvalidArgument)?;
    same(mapping.read_to_vec(page..page)?, vec![])?;
    mapping.set_access(device, Access::Read)?;
    refused(mapping.write(0, b"ab"), InvalidArgument)?;
    mapping.set_access(device, Access::None)?;
    refused(mapping.read_to_vec(0..1), InvalidArgument)
}

fn an_alias_shares_its_bytes<B: Conforming>(device: &Device<B>) -> Checked {
    needs(device.capabilities().aliasing, "the device has no aliasing")?;
    let (addresses, page) = addresses(device)?;
    let mut first = fresh(&addresses, 0, page)?;
    let second = addresses.map(5 * page, first.memory(), Access::ReadWrite)?;
    first.write(9, b"weft")?;
    same(&second.read_to_vec(9..13)?[..], b"weft")?;
    first.unmap()?;
    same(&second.read_to_vec(9..13)?[..], b"weft")
}

fn a_second_mapping_needs_aliasing<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    let mut first = fresh(&addresses, 0, page)?;
    let second = addresses.map(page, first.memory(), Access::ReadWrite);
    same(second.err().map(|e| e.kind()), (!device.capabilities().aliasing).then_some(Unsupported))?;
    holds_bytes(&mut first)
}

fn host_pages_hold_bytes<B: Conforming>(device: &Device<B>) -> Checked {
    needs(device.capabilities().host_pages, "the device has no host pages")?;
    let (addresses, page) = addresses(device)?;
    let options = MemoryOptions::default().location(Location::Host);
    let memory = PhysicalMemory::with_options(device, page, options)?;
    holds_bytes(&mut addresses.map(0, &memory, Access::ReadWrite)?)
}

fn exported_memory_outlives_its_creator<B: Conforming>(device: &Device<B>) -> Checked {
    needs(device.capabilities().export, "the device has no export")?;
    let (addresses, page) = addresses(device)?;
    let options = MemoryOptions::default().exportable(true);
    let memory = PhysicalMemory::with_options(device, 2 * page, options)?;
    addresses.map(0, &memory, Access::ReadWrite)?.write(page, b"sent")?;
    let descriptor = memory.export()?;
    memory.release()?;
    // SAFETY: it was exported just above, with this size.
    let imported = unsafe { PhysicalMemory::import(device, descriptor.as_fd(), 2 * page) }?;
    drop(descriptor);
    same(&addresses.map(0, &imported, Access::Read)?.read_to_vec(page..page + 4)?[..], b"sent")
}

fn only_exportable_memory_is_exported<B: Conforming>(device: &Device<B>) -> Checked {
    let page = device.granularity().recommended;
    refused(PhysicalMemory::new(device, page)?.export(), InvalidArgument)?;
    let asked =
        PhysicalMemory::with_options(device, page, MemoryOptions::default().exportable(true));
    same(asked.err().map(|e| e.kind()), (!device.capabilities().export).then_some(Unsupported))
}

fn owners_can_be_dropped_in_any_order<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    let memory = PhysicalMemory::new(device, page)?;
    let mut mapping = addresses.map(0, &memory, Access::ReadWrite)?;
    refused(memory.release(), InvalidArgument)?;
    drop(addresses);
    holds_bytes(&mut mapping)?;
    Ok(mapping.unmap()?)
}

fn a_fresh_thread_can_map<B: Conforming>(device: &Device<B>) -> Checked {
    let work = || {
        let (addresses, page) = addresses(device)?;
        holds_bytes(&mut fresh(&addresses, 0, page)?)
    };
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|_| Err(super::Outcome::Failed("the thread panicked".into())))
}

fn a_peer_reads_what_it_was_granted<B: Conforming>(device: &Device<B>) -> Checked {
    let count = device.backend().device_count();
    needs(count > 1, "the backend has one device")?;
    let peer = Device::open(device.backend().clone(), (device.index() + 1) % count)?;
    needs(device.is_accessible_from(&peer)?, "the devices have no peer access")?;
    let (addresses, page) = addresses(device)?;
    let mut mapping = fresh(&addresses, 0, page)?;
    mapping.write(0, b"peer")?;
    same(mapping.access(&peer)?, Access::None)?;
    mapping.set_access(&peer, Access::ReadWrite)?;
    same(
        (mapping.access(&peer)?, mapping.access(device)?),
        (Access::ReadWrite, Access::ReadWrite),
    )?;
    // SAFETY: the peer was just granted the mapping, which outlives the call.
    same(&unsafe { peer.create_stream()?.read_to_vec(mapping.address(), 4) }?[..], b"peer")
}
