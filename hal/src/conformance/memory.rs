//! Cases for addresses, physical memory and mappings.

use super::support::{
    addresses, fresh, holds_bytes, needs_capability, page_bytes, pattern, refused, same,
};
use super::{Checked, Conforming, list_cases};
use crate::ErrorKind::InvalidArgument;
use crate::{Access, Device, Location, MemoryOptions, PhysicalMemory, Reservation};

list_cases![
    the_drivers_pointer_query_knows_a_mapping,
    a_reservation_can_have_a_large_power_of_two_as_its_size,
    granularity_is_a_power_of_two_for_every_size,
    reservations_are_aligned_and_disjoint,
    sizes_that_are_not_whole_are_refused,
    the_smallest_page_can_be_mapped,
    a_reservation_can_be_mapped_to_its_end,
    pages_share_no_byte,
    a_new_mapping_has_no_access,
    contents_follow_a_page_to_a_new_address,
    an_address_can_be_mapped_again,
    misplaced_mappings_are_refused,
    neighbours_have_their_own_access,
    unmapping_leaves_the_neighbours,
    copies_need_access_and_bounds,
    host_pages_hold_bytes,
    owners_can_be_dropped_in_any_order,
    a_fresh_thread_can_map,
];

fn granularity_is_a_power_of_two_for_every_size<B: Conforming>(device: &Device<B>) -> Checked {
    page_bytes(device)?;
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
    let page = page_bytes(device).map(|_| device.granularity().minimum)?;
    for size in [0, 100, page + page / 32, usize::MAX] {
        refused(Reservation::new(device, size), InvalidArgument)?;
        refused(PhysicalMemory::new(device, size), InvalidArgument)?;
    }
    Ok(())
}

fn the_smallest_page_can_be_mapped<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, smallest) = (addresses(device)?.0, device.granularity_for(1)?.minimum);
    holds_bytes(&mut fresh(&addresses, smallest, smallest)?)
}

fn a_reservation_can_be_mapped_to_its_end<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    holds_bytes(&mut fresh(&addresses, addresses.size() - page, page)?)
}

fn pages_share_no_byte<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    let mut mappings = [fresh(&addresses, 0, page)?, fresh(&addresses, page, page)?];
    (0..).zip(&mut mappings).try_for_each(|(seed, it)| it.write(0, &pattern(seed, page)))?;
    (0..)
        .zip(&mappings)
        .try_for_each(|(seed, it)| same(it.read_to_vec(0..page)?, pattern(seed, page)))
}

fn a_new_mapping_has_no_access<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    let memory = PhysicalMemory::new(device, page)?;
    // The second round finds out whether access outlives an unmap.
    for _ in 0..2 {
        let mut mapping = addresses.map(0, &memory, Access::None)?;
        same(mapping.access(device)?, Access::None)?;
        mapping.set_access(device, Access::ReadWrite)?;
        mapping.unmap()?;
    }
    Ok(())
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
    let misaligned = device.granularity_for(2 * page)?.minimum / 2;
    for offset in [misaligned, 3 * page, 4 * page, 5 * page, 15 * page, usize::MAX / page * page] {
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

fn host_pages_hold_bytes<B: Conforming>(device: &Device<B>) -> Checked {
    needs_capability(device, "host pages", |has| has.host_pages)?;
    let (addresses, page) = addresses(device)?;
    let options = MemoryOptions::default().location(Location::Host);
    let memory = PhysicalMemory::with_options(device, page, options)?;
    holds_bytes(&mut addresses.map(0, &memory, Access::ReadWrite)?)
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

fn the_drivers_pointer_query_knows_a_mapping<B: Conforming>(device: &Device<B>) -> Checked {
    let (addresses, page) = addresses(device)?;
    Ok(fresh(&addresses, 0, page)?.check_pointer_query()?)
}

/// On some of Intel's GPUs, such a size is its own granularity.
fn a_reservation_can_have_a_large_power_of_two_as_its_size<B: Conforming>(
    device: &Device<B>,
) -> Checked {
    let page = page_bytes(device)?;
    for size in [8 << 30, 16 << 30] {
        let addresses = match Reservation::new(device, size) {
            // A driver may have fewer addresses than that.
            Err(error) if error.kind() == crate::ErrorKind::OutOfAddressSpace => continue,
            reserved => reserved?,
        };
        let alignment = device.granularity_for(size)?.recommended;
        same(addresses.address().0 % alignment as u64, 0)?;
        holds_bytes(&mut fresh(&addresses, size - page, page)?)?;
    }
    Ok(())
}
