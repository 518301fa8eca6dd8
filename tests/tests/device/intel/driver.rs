//! The driver's rules, asked of the bare driver. Intel's and the stand-in must answer alike.
//!
//! Intel's driver answers them with no GPU too, but for two things: its page size is then always
//! 64 KiB, and a map of device memory fails in its last step, after it was checked and listed.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use level_zero_sys::*;
use pageloom::backends::LevelZeroBackend;
use pageloom::hal::{Backend, MemoryOptions, VirtualMemoryBackend};

use super::{Context, must, ze};
use crate::raw::{Answers, probes};

probes![
    sizes_are_checked_against_their_own_page_size,
    only_host_pages_can_be_mapped_twice,
    an_unmap_spans_mappings_and_ignores_parts,
    access_is_kept_for_the_whole_reservation,
    set_access_over_two_mappings_loses_the_second,
    misuse_is_accepted,
    the_backend_leaves_no_mapping_listed,
];

const SMALL: usize = 64 << 10;
const PAGE: usize = 2 << 20;
const RESERVED: usize = 32 * PAGE;

const DONE: ze_result_t = ZE_RESULT_SUCCESS;
const REFUSED: ze_result_t = ZE_RESULT_ERROR_INVALID_ARGUMENT;
const LISTED_WITH_NO_GPU: ze_result_t = ZE_RESULT_ERROR_UNINITIALIZED;
const READ_WRITE: ze_memory_access_attribute_t = ZE_MEMORY_ACCESS_ATTRIBUTE_READWRITE;
const READ_ONLY: ze_memory_access_attribute_t = ZE_MEMORY_ACCESS_ATTRIBUTE_READONLY;

/// A context, a reservation, and the handles that go with it.
struct Bench {
    context: Context,
    start: *mut c_void,
    memories: Vec<ze_physical_mem_handle_t>,
}

impl Bench {
    fn new() -> Self {
        let (context, mut start) = (Context::new(), null_mut());
        must!(zeVirtualMemReserve(context.handle, null(), RESERVED, &mut start));
        Self { context, start, memories: Vec::new() }
    }

    fn page(&self, index: usize) -> *mut c_void {
        self.start.wrapping_byte_add(index * PAGE)
    }

    fn try_create(&mut self, size: usize, flags: u32) -> ze_result_t {
        let (stype, mut memory) = (ZE_STRUCTURE_TYPE_PHYSICAL_MEM_DESC, null_mut());
        let description = &mut ze_physical_mem_desc_t { stype, pNext: null(), flags, size };
        let Context { handle, device } = self.context;
        let code = ze!(zePhysicalMemCreate(handle, device, description, &mut memory));
        self.memories.extend((code == DONE).then_some(memory));
        code
    }

    fn create(&mut self, pages: usize, flags: u32) -> ze_physical_mem_handle_t {
        assert_eq!(self.try_create(pages * PAGE, flags), DONE);
        *self.memories.last().unwrap()
    }

    fn map_as(
        &self,
        index: usize,
        pages: usize,
        memory: ze_physical_mem_handle_t,
        access: ze_memory_access_attribute_t,
    ) -> ze_result_t {
        let (context, at) = (self.context.handle, self.page(index));
        let code = ze!(zeVirtualMemMap(context, at, pages * PAGE, memory, 0, access));
        if code == LISTED_WITH_NO_GPU { DONE } else { code }
    }

    fn map(&self, index: usize, pages: usize, memory: ze_physical_mem_handle_t) -> ze_result_t {
        self.map_as(index, pages, memory, READ_WRITE)
    }

    /// A map of new memory, which also tells whether a mapping starts there.
    fn map_new(&mut self, index: usize, pages: usize) -> ze_result_t {
        let memory = self.create(pages, 0);
        self.map(index, pages, memory)
    }

    fn unmap(&self, index: usize, pages: usize) -> ze_result_t {
        ze!(zeVirtualMemUnmap(self.context.handle, self.page(index), pages * PAGE))
    }

    /// The attribute, and how many bytes are said to have it.
    fn access(&self, index: usize) -> (ze_memory_access_attribute_t, usize) {
        let (context, at) = (self.context.handle, self.page(index));
        let (mut access, mut extent) = (ZE_MEMORY_ACCESS_ATTRIBUTE_FORCE_UINT32, 0);
        must!(zeVirtualMemGetAccessAttribute(context, at, PAGE, &mut access, &mut extent));
        (access, extent)
    }

    fn end(self) {
        self.unmap(0, RESERVED / PAGE);
        for &memory in &self.memories {
            must!(zePhysicalMemDestroy(self.context.handle, memory));
        }
        must!(zeVirtualMemFree(self.context.handle, self.start, RESERVED));
        self.context.destroy();
    }
}

fn sizes_are_checked_against_their_own_page_size(answers: &mut Answers) {
    let mut bench = Bench::new();
    let Context { handle: context, device } = bench.context;
    let page_size = |size| {
        let mut page = 0;
        must!(zeVirtualMemQueryPageSize(context, device, size, &mut page));
        page
    };
    answers.expect("the page size below 2 MiB", [1, PAGE - SMALL].map(page_size), [SMALL; 2]);
    answers.expect("a reservation's misalignment", bench.start.addr() % PAGE, 0);

    let odd = ZE_RESULT_ERROR_UNSUPPORTED_SIZE;
    answers.expect("create 4 KiB", bench.try_create(4096, 0), odd);
    answers.expect("create 64 KiB", bench.try_create(SMALL, 0), DONE);
    let by_its_page = if page_size(PAGE + SMALL) == SMALL { DONE } else { odd };
    answers.expect("create 2 MiB and 64 KiB", bench.try_create(PAGE + SMALL, 0), by_its_page);
    let too_much = bench.try_create(1 << 40, 0);
    answers.expect("create 1 TiB", too_much, ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY);

    let reserve = |size| ze!(zeVirtualMemReserve(context, null(), size, &mut null_mut()));
    answers.expect("reserve 100 bytes", reserve(100), odd);
    answers.expect("reserve 1 PiB", reserve(1 << 50), ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY);
    let part = ze!(zeVirtualMemFree(context, bench.start, PAGE));
    answers.expect("free part of a reservation", part, REFUSED);
    let unmapped = ze!(zeVirtualMemUnmap(context, bench.start, 4096));
    answers.expect("unmap 4 KiB", unmapped, odd);
    let memory = bench.create(1, 0);
    let mapped = ze!(zeVirtualMemMap(context, bench.start, 4096, memory, 0, READ_WRITE));
    answers.expect("map 4 KiB", mapped, odd);
    bench.end();
}

fn only_host_pages_can_be_mapped_twice(answers: &mut Answers) {
    let mut bench = Bench::new();
    let (own, hosts) =
        (bench.create(1, 0), bench.create(1, ZE_PHYSICAL_MEM_FLAG_ALLOCATE_ON_HOST.0));
    answers.expect("device memory", [0, 1].map(|at| bench.map(at, 1, own)), [DONE, REFUSED]);
    answers.expect("after an unmap", [bench.unmap(0, 1), bench.map(1, 1, own)], [DONE; 2]);
    answers.expect("host pages", [2, 3].map(|at| bench.map(at, 1, hosts)), [DONE; 2]);
    bench.end();
}

fn an_unmap_spans_mappings_and_ignores_parts(answers: &mut Answers) {
    let mut bench = Bench::new();
    assert_eq!([bench.map_new(0, 1), bench.map_new(1, 1), bench.map_new(4, 4)], [DONE; 3]);
    let (context, mut start, mut size) = (bench.context.handle, null_mut(), 0);
    must!(zeMemGetAddressRange(context, bench.page(1), &mut start, &mut size));
    answers.expect("the allocation around an address", (start, size), (bench.page(1), PAGE));
    answers.expect("map where a mapping starts", bench.map_new(1, 1), REFUSED);
    answers.expect("unmap two mappings", bench.unmap(0, 2), DONE);
    answers.expect("map where the second was", bench.map_new(1, 1), DONE);
    answers.expect("unmap of nothing", bench.unmap(16, 1), DONE);
    answers.expect("unmap part of a mapping", bench.unmap(4, 1), DONE);
    answers.expect("map where that part was", bench.map_new(4, 1), REFUSED);
    bench.end();
}

fn access_is_kept_for_the_whole_reservation(answers: &mut Answers) {
    let mut bench = Bench::new();
    answers.expect("at first", bench.access(0), (ZE_MEMORY_ACCESS_ATTRIBUTE_NONE, RESERVED));
    let second = bench.create(1, 0);
    assert_eq!([bench.map_new(0, 1), bench.map_as(1, 1, second, READ_ONLY)], [DONE; 2]);
    let everywhere = [0, 1, 16].map(|index| bench.access(index));
    answers.expect("after a read-only map", everywhere, [(READ_ONLY, RESERVED); 3]);
    bench.end();
}

fn set_access_over_two_mappings_loses_the_second(answers: &mut Answers) {
    let mut bench = Bench::new();
    assert_eq!([bench.map_new(0, 1), bench.map_new(1, 1)], [DONE; 2]);
    let context = bench.context.handle;
    let set = ze!(zeVirtualMemSetAccessAttribute(context, bench.start, 2 * PAGE, READ_ONLY));
    answers.expect("set access", set, DONE);
    answers.expect("map over the first", bench.map_new(0, 1), REFUSED);
    answers.expect("map over the second", bench.map_new(1, 1), DONE);
    bench.end();
}

fn misuse_is_accepted(answers: &mut Answers) {
    let mut bench = Bench::new();
    let (context, large, small) = (bench.context.handle, bench.create(4, 0), bench.create(1, 0));
    assert_eq!(bench.map(0, 4, large), DONE);
    answers.expect("map inside a mapping", bench.map_new(1, 1), DONE);
    answers.expect("map more than a handle", bench.map(8, 2, small), DONE);
    answers.expect("destroy a mapped handle", ze!(zePhysicalMemDestroy(context, large)), DONE);
    let freed = ze!(zeVirtualMemFree(context, bench.start, RESERVED));
    answers.expect("free mapped addresses", freed, DONE);
    // The rest is leaked: the driver's records no longer hold together.
}

/// With no GPU every map fails and stays listed, so the backend must take each one back.
fn the_backend_leaves_no_mapping_listed(answers: &mut Answers) {
    let backend = LevelZeroBackend::load().unwrap();
    backend.open(0).unwrap();
    // SAFETY: the sizes are whole, and each mapping is gone before the next step.
    unsafe {
        let address = backend.reserve(0, PAGE).unwrap();
        let memory = backend.create(0, PAGE, MemoryOptions::default()).unwrap();
        for _ in 0..2 {
            let mapped = backend.map(0, address, PAGE, memory);
            if let Err(error) = mapped.and_then(|()| backend.unmap(0, address, PAGE)) {
                answers.expect("map", error.code(), Some(LISTED_WITH_NO_GPU.0.into()));
            }
        }
        backend.release(0, memory).unwrap();
        backend.free(0, address, PAGE).unwrap();
    }
}
