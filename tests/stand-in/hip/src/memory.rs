//! Virtual memory, with the waits and the bugs of HIP's releases.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use pageloom_hip_sys::*;
use stand_in_core::{Answer, Code, Counted, Out, Quirk, misuse, put};

use crate::behind::cu;
use crate::{device, enter, quirk, require, state};

/// What HIP reports. The driver behind takes only multiples of `LARGE_PAGE`.
const SMALL_PAGE: usize = 4096;
const LARGE_PAGE: usize = 2 << 20;

#[derive(Default)]
pub struct Paging {
    memories: HashMap<u64, Arc<Memory>>,
    reservations: BTreeMap<u64, Reservation>,
    mappings: BTreeMap<u64, Mapping>,
}

/// It is released when no handle and no mapping holds it.
struct Memory {
    handle: u64,
    device: i32,
    /// The descriptor that it was imported from, which must stay open until a set-access.
    descriptor: Option<i32>,
    _counted: Counted,
}

impl Drop for Memory {
    fn drop(&mut self) {
        let _ = cu!(cuMemRelease(self.handle));
    }
}

struct Reservation {
    size: usize,
    /// The start and the size of the driver's own range.
    behind: (u64, usize),
    /// With `late-release`, all that was ever mapped in it.
    kept: Vec<Arc<Memory>>,
    _counted: Counted,
}

struct Mapping {
    size: usize,
    memory: Arc<Memory>,
    /// False after a failed map that reported success.
    is_real: bool,
    /// With `lost-writes`, nothing was written here yet.
    is_fresh: bool,
    _counted: Counted,
}

impl Paging {
    fn add_memory(&mut self, handle: u64, descriptor: Option<i32>) {
        let (device, _counted) = (device::current(), Counted::new("memories"));
        self.memories.insert(handle, Arc::new(Memory { handle, device, descriptor, _counted }));
    }

    fn reservation_around(&mut self, address: u64) -> Answer<(u64, &mut Reservation)> {
        let found = self.reservations.range_mut(..=address).next_back();
        let found = found.filter(|(start, it)| address < **start + it.size as u64);
        found.map(|(&start, it)| (start, it)).ok_or(hipErrorInvalidValue.0)
    }

    /// Whether a write to `address` is lost.
    pub fn loses_a_write(&mut self, address: u64) -> bool {
        let found = self.mappings.range_mut(..=address).next_back();
        found.is_some_and(|(&start, it)| {
            address < start + it.size as u64 && std::mem::take(&mut it.is_fresh)
        })
    }
}

fn pages_on_the_null_stream() -> bool {
    use Quirk::{LateRelease, LostWrites, NullStreamPaging, SummedAccess};
    [NullStreamPaging, SummedAccess, LateRelease, LostWrites].contains(&quirk())
}

#[unsafe(no_mangle)]
extern "C" fn hipMemGetAllocationGranularity(
    out: Out<usize>,
    _properties: usize,
    _kind: u32,
) -> Code {
    enter("hipMemGetAllocationGranularity", || Ok(SMALL_PAGE).map(|size| put(out, size)))
}

#[unsafe(no_mangle)]
extern "C" fn hipMemAddressReserve(
    out: Out<u64>,
    size: usize,
    alignment: usize,
    _hint: u64,
    flags: u64,
) -> Code {
    enter("hipMemAddressReserve", || {
        let is_misaligned = quirk() == Quirk::NullStreamPaging;
        let mut behind = (0u64, if is_misaligned { size + LARGE_PAGE } else { size });
        cu!(cuMemAddressReserve(&raw mut behind.0, behind.1, alignment, 0u64, flags))?;
        let start = if is_misaligned { behind.0 + SMALL_PAGE as u64 } else { behind.0 };
        let (kept, _counted) = (Vec::new(), Counted::new("reservations"));
        state().paging.reservations.insert(start, Reservation { size, behind, kept, _counted });
        put(out, start);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemAddressFree(start: u64, size: usize) -> Code {
    enter("hipMemAddressFree", || {
        let reservations = &mut state().paging.reservations;
        let Some(found) = reservations.get(&start).filter(|found| found.size == size) else {
            misuse("a free of addresses that were not reserved, which crashes the real runtime");
            return Err(hipErrorInvalidValue.0);
        };
        cu!(cuMemAddressFree(found.behind.0, found.behind.1))?;
        reservations.remove(&start);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemCreate(
    out: Out<u64>,
    size: usize,
    properties: Option<&hipMemAllocationProp>,
    flags: u64,
) -> Code {
    enter("hipMemCreate", || {
        let (mut properties, mut handle) = (*properties.ok_or(hipErrorInvalidValue.0)?, 0u64);
        if properties.location.type_ == hipMemLocationTypeDevice {
            properties.location.id = device::current();
        } else {
            require(!pages_on_the_null_stream(), hipErrorInvalidValue)?;
            properties.location.type_ = hipMemLocationTypeHostNuma;
        }
        // CUDA's structure has the same layout. But its last four bytes must be zero, and HIP's are padding.
        let mut for_cuda = [0u64; 4];
        // SAFETY: the first 28 bytes of the properties have no padding.
        unsafe { for_cuda.as_mut_ptr().cast::<u8>().copy_from((&raw const properties).cast(), 28) };
        cu!(cuMemCreate(&raw mut handle, size, for_cuda.as_ptr(), flags))?;
        state().paging.add_memory(handle, None);
        put(out, handle);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemRelease(handle: u64) -> Code {
    enter("hipMemRelease", || {
        require(state().paging.memories.remove(&handle).is_some(), hipErrorInvalidValue)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemMap(start: u64, size: usize, offset: usize, handle: u64, flags: u64) -> Code {
    enter("hipMemMap", || {
        if pages_on_the_null_stream() {
            cu!(cuStreamSynchronize(0u64))?;
        }
        let paging = &mut state().paging;
        let memory = Arc::clone(paging.memories.get(&handle).ok_or(hipErrorInvalidValue.0)?);
        if quirk() == Quirk::Rdna && Arc::strong_count(&memory) > 2 {
            misuse("an alias on a GPU whose caches are not coherent between addresses");
        }
        let is_real = cu!(cuMemMap(start, size, offset, handle, flags)).is_ok();
        require(is_real || pages_on_the_null_stream(), hipErrorOutOfMemory)?;
        if quirk() == Quirk::LateRelease {
            paging.reservation_around(start)?.1.kept.push(Arc::clone(&memory));
        }
        let (is_fresh, _counted) = (quirk() == Quirk::LostWrites, Counted::new("mappings"));
        paging.mappings.insert(start, Mapping { size, memory, is_real, is_fresh, _counted });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemUnmap(start: u64, size: usize) -> Code {
    enter("hipMemUnmap", || {
        if pages_on_the_null_stream() {
            cu!(cuStreamSynchronize(0u64))?;
        } else {
            cu!(cuCtxSynchronize())?;
        }
        let mappings = &mut state().paging.mappings;
        let Some(mapping) = mappings.get(&start).filter(|mapping| mapping.size == size) else {
            misuse("an unmap that is not of exactly one mapping, which crashes some real runtimes");
            return Err(hipErrorInvalidValue.0);
        };
        if mapping.memory.device != device::current() {
            misuse("an unmap on the queue of another device");
        }
        if mapping.is_real {
            cu!(cuMemUnmap(start, size))?;
        }
        mappings.remove(&start);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipMemSetAccess(
    start: u64,
    size: usize,
    grants: *const hipMemAccessDesc,
    count: usize,
) -> Code {
    enter("hipMemSetAccess", || {
        let paging = &mut state().paging;
        if quirk() == Quirk::SummedAccess {
            let (first, mut sum) = (paging.reservation_around(start)?.0, 0);
            for (_, mapping) in paging.mappings.range(first..) {
                if sum < size {
                    sum += mapping.size;
                }
            }
            require(sum == size, hipErrorInvalidValue)?;
        }
        let mapping = paging.mappings.get(&start).filter(|it| it.is_real && count > 0);
        let memory = &mapping.ok_or(hipErrorInvalidValue.0)?.memory;
        // SAFETY: the caller has `count` descriptions there.
        let last = unsafe { grants.add(count - 1).read() };
        if quirk() == Quirk::PeerGrants && last.location.id != memory.device {
            misuse("a peer was granted after the owner, which corrupts the mapping");
        }
        let is_open = |number| std::fs::read_link(format!("/proc/self/fd/{number}")).is_ok();
        require(memory.descriptor.is_none_or(is_open), hipErrorInvalidValue)?;
        // CUDA's descriptions have the same layout.
        cu!(cuMemSetAccess(start, size, grants, count)).or(Err(hipErrorInvalidValue.0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemGetAccess(
    out: *mut u64,
    accessor: *const hipMemLocation,
    address: u64,
) -> Code {
    enter("hipMemGetAccess", || cu!(cuMemGetAccess(out, accessor, address)))
}

#[unsafe(no_mangle)]
extern "C" fn hipMemExportToShareableHandle(
    out: *mut i32,
    handle: u64,
    kind: u32,
    flags: u64,
) -> Code {
    enter("hipMemExportToShareableHandle", || {
        cu!(cuMemExportToShareableHandle(out, handle, kind, flags))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemImportFromShareableHandle(out: Out<u64>, descriptor: isize, kind: u32) -> Code {
    enter("hipMemImportFromShareableHandle", || {
        let mut handle = 0u64;
        cu!(cuMemImportFromShareableHandle(&raw mut handle, descriptor, kind))?;
        state().paging.add_memory(handle, Some(descriptor as i32));
        put(out, handle);
        Ok(())
    })
}
