//! The driver's rules, asked of the bare driver. NVIDIA's and the stand-in must answer alike.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use super::{
    INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, SUCCESS, cu,
    made, must, read,
};
use crate::raw::{Answers, probes};

probes![
    sizes_must_be_whole,
    a_handle_and_a_mapping_cannot_be_split,
    a_mapping_starts_without_access,
    holes_pass_in_silence,
    a_handle_can_have_two_addresses_and_be_released_early,
    paging_needs_no_context_and_streams_do,
    export_is_asked_for_at_create,
    rows_in_several_mappings_are_copied_or_refused,
    streams_and_events_have_identities,
];

const PAGE: u64 = 2 << 20;
const RESERVED: u64 = 16 * PAGE;

/// `CUmemLocation`: device 0.
const DEVICE: [i32; 2] = [1, 0];
/// `CUmemAccessDesc`: that device may read and write.
const READ_WRITE: [i32; 3] = [1, 0, 3];
/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
const DESCRIPTOR: u32 = 1;

/// `CUmemAllocationProp`: pinned memory of device 0.
#[repr(C, align(8))]
struct Properties([u32; 8]);
const PLAIN: &Properties = &Properties([1, 0, 1, 0, 0, 0, 0, 0]);
const EXPORTABLE: &Properties = &Properties([1, DESCRIPTOR, 1, 0, 0, 0, 0, 0]);

/// A reservation, and the handles that go with it. The primary context is current meanwhile.
struct Bench {
    start: u64,
    memories: Vec<u64>,
}

impl Bench {
    fn new() -> Self {
        must!(cuCtxSetCurrent(made!(cuDevicePrimaryCtxRetain(0i32))));
        Self { start: made!(cuMemAddressReserve(RESERVED, 0usize, 0u64, 0u64)), memories: vec![] }
    }

    fn page(&self, index: u64) -> u64 {
        self.start + index * PAGE
    }

    fn create(&mut self, pages: u64, properties: &Properties) -> u64 {
        let memory = made!(cuMemCreate(pages * PAGE, &raw const *properties, 0u64));
        self.memories.push(memory);
        memory
    }

    fn map(&self, index: u64, pages: u64, memory: u64) -> u32 {
        cu!(cuMemMap(self.page(index), pages * PAGE, 0usize, memory, 0u64))
    }

    fn grant(&self, index: u64, pages: u64) -> u32 {
        cu!(cuMemSetAccess(self.page(index), pages * PAGE, READ_WRITE.as_ptr(), 1usize))
    }

    fn unmap(&self, index: u64, pages: u64) -> u32 {
        cu!(cuMemUnmap(self.page(index), pages * PAGE))
    }

    fn access(&self, index: u64) -> u64 {
        made!(cuMemGetAccess(DEVICE.as_ptr(), self.page(index)))
    }

    /// Maps one page of `memory`, for reading and writing.
    fn place(&self, index: u64, memory: u64) {
        assert_eq!([self.map(index, 1, memory), self.grant(index, 1)], [SUCCESS; 2]);
    }

    fn fill(&self, index: u64, byte: u8) -> u32 {
        cu!(cuMemsetD8_v2(self.page(index), byte, 16usize))
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        cu!(cuCtxSynchronize());
        self.unmap(0, RESERVED / PAGE);
        self.memories.iter().for_each(|&memory| _ = cu!(cuMemRelease(memory)));
        cu!(cuMemAddressFree(self.start, RESERVED));
    }
}

fn sizes_must_be_whole(answers: &mut Answers) {
    let (bench, mut memory) = (Bench::new(), 0u64);
    for kind in [0u32, 1] {
        let granularity = made!(cuMemGetAllocationGranularity(&raw const *PLAIN, kind));
        answers.expect("the granularity", granularity, PAGE);
    }
    answers.expect("a reservation's misalignment", bench.start % PAGE, 0);
    let mut create = |size: u64| cu!(cuMemCreate(&raw mut memory, size, &raw const *PLAIN, 0u64));
    answers.expect("create 1 MiB", create(1 << 20), INVALID_VALUE);
    answers.expect("create 1 TiB", create(1 << 40), OUT_OF_MEMORY);
    let half = cu!(cuMemAddressFree(bench.page(8), 8 * PAGE));
    answers.expect("free part of a reservation", half, INVALID_VALUE);
}

fn a_handle_and_a_mapping_cannot_be_split(answers: &mut Answers) {
    let mut bench = Bench::new();
    let (large, small) = (bench.create(4, PLAIN), bench.create(1, PLAIN));
    let at_an_offset = cu!(cuMemMap(bench.page(8), PAGE, PAGE, large, 0u64));
    answers.expect("map at an offset into a handle", at_an_offset, NOT_SUPPORTED);
    answers.expect("map part of a handle", bench.map(9, 1, large), NOT_SUPPORTED);
    answers.expect("map a whole handle", bench.map(0, 4, large), SUCCESS);
    answers.expect("set access on part of a mapping", bench.grant(0, 1), INVALID_VALUE);
    answers.expect("unmap part of a mapping", bench.unmap(0, 1), INVALID_VALUE);
    answers.expect("map over a mapping", bench.map(0, 1, small), INVALID_VALUE);
    let freed = cu!(cuMemAddressFree(bench.start, RESERVED));
    answers.expect("free a reservation that has a mapping", freed, INVALID_VALUE);
}

fn a_mapping_starts_without_access(answers: &mut Answers) {
    let mut bench = Bench::new();
    let memory = bench.create(1, PLAIN);
    for byte in [7, 8] {
        answers.expect("map", bench.map(0, 1, memory), SUCCESS);
        answers.expect("the access of a new mapping", bench.access(0), 0);
        answers.expect("write before set-access", bench.fill(0, byte), INVALID_VALUE);
        answers.expect("set access", (bench.grant(0, 1), bench.access(0)), (SUCCESS, 3));
        answers.expect("write", (bench.fill(0, byte), read(bench.start)), (SUCCESS, [byte; 4]));
        answers.expect("unmap", bench.unmap(0, 1), SUCCESS);
    }
}

fn holes_pass_in_silence(answers: &mut Answers) {
    let mut bench = Bench::new();
    for index in [0, 2] {
        let memory = bench.create(1, PLAIN);
        assert_eq!(bench.map(index, 1, memory), SUCCESS);
    }
    answers.expect("set access across a hole", bench.grant(0, 3), SUCCESS);
    answers.expect("unmap across a hole", bench.unmap(0, 3), SUCCESS);
    answers.expect("unmap of nothing", bench.unmap(8, 1), SUCCESS);
}

fn a_handle_can_have_two_addresses_and_be_released_early(answers: &mut Answers) {
    let bench = Bench::new();
    let memory = made!(cuMemCreate(PAGE, &raw const *PLAIN, 0u64));
    bench.place(0, memory);
    bench.place(5, memory);
    answers.expect("release a mapped handle", cu!(cuMemRelease(memory)), SUCCESS);
    answers.expect("write", bench.fill(0, 7), SUCCESS);
    answers.expect("read through the other address", read(bench.page(5)), [7; 4]);
}

fn paging_needs_no_context_and_streams_do(answers: &mut Answers) {
    let mut bench = Bench::new();
    let (context, mut out) = (made!(cuCtxPopCurrent_v2()), 0u64);
    answers.expect("the current context", made!(cuCtxGetCurrent()), 0);
    let memory = bench.create(1, PLAIN);
    let paging = [bench.map(0, 1, memory), bench.grant(0, 1), bench.unmap(0, 1)];
    answers.expect("map, set access and unmap", paging, [SUCCESS; 3]);
    let needy = [
        ("create a stream", cu!(cuStreamCreate(&raw mut out, 1u32))),
        ("create an event", cu!(cuEventCreate(&raw mut out, 2u32))),
        ("allocate", cu!(cuMemAlloc_v2(&raw mut out, 256usize))),
        ("synchronise the context", cu!(cuCtxSynchronize())),
        ("pop a context", cu!(cuCtxPopCurrent_v2(&raw mut out))),
    ];
    needy.into_iter().for_each(|(question, code)| answers.expect(question, code, INVALID_CONTEXT));
    must!(cuCtxPushCurrent_v2(context));
}

fn export_is_asked_for_at_create(answers: &mut Answers) {
    let (mut bench, mut number) = (Bench::new(), -1i32);
    let (plain, exportable) = (bench.create(1, PLAIN), bench.create(1, EXPORTABLE));
    let mut export =
        |memory: u64| cu!(cuMemExportToShareableHandle(&raw mut number, memory, DESCRIPTOR, 0u64));
    answers.expect("export other memory", export(plain), INVALID_VALUE);
    assert_eq!(export(exportable), SUCCESS);
    // SAFETY: the driver has just opened it for us.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
    let imported = made!(cuMemImportFromShareableHandle(descriptor.as_raw_fd() as u64, DESCRIPTOR));
    drop(descriptor);
    bench.memories.push(imported);
    bench.place(0, exportable);
    bench.place(1, imported);
    answers.expect("write", bench.fill(0, 7), SUCCESS);
    answers.expect("read through the import", read(bench.page(1)), [7; 4]);
}

/// The header allows both, and the backend relies on there being no third way.
fn rows_in_several_mappings_are_copied_or_refused(answers: &mut Answers) {
    let mut bench = Bench::new();
    for index in 0..2 {
        let memory = bench.create(1, PLAIN);
        bench.place(index, memory);
        assert_eq!(bench.fill(index, 0), SUCCESS);
    }
    let upload = |pitch: u64| {
        // `CUDA_MEMCPY2D`: the source, the destination, and two rows of four bytes.
        let (from, to) = (b"warpweft".as_ptr() as u64, bench.start);
        let copy = [0, 0, 1, from, 0, 0, 4, 0, 0, 2, 0, to, 0, pitch, 4, 2];
        let code = cu!(cuMemcpy2DAsync_v2(copy.as_ptr(), 0u64));
        (code, read(to), read(to + pitch))
    };
    let copied = (SUCCESS, *b"warp", *b"weft");
    match upload(PAGE) {
        (INVALID_VALUE, [0, 0, 0, 0], [0, 0, 0, 0]) => {}
        other => answers.expect("rows in two mappings", other, copied),
    }
    answers.expect("rows in one mapping", upload(8), copied);
}

fn streams_and_events_have_identities(answers: &mut Answers) {
    let _bench = Bench::new();
    let id = |stream: u64| {
        let mut id = 0u64;
        must!(cuStreamGetId(stream, &raw mut id));
        id
    };
    answers.expect("null is the legacy stream", (id(0) == id(1), id(0) == id(2)), (true, false));
    let first = made!(cuStreamCreate(1u32));
    let first_id = id(first);
    must!(cuStreamDestroy_v2(first));
    let (stream, event) = (made!(cuStreamCreate(1u32)), made!(cuEventCreate(2u32)));
    answers.expect("a stream's id is reused", id(stream) == first_id, false);
    answers.expect("query an event that was never recorded", cu!(cuEventQuery(event)), SUCCESS);

    let context = made!(cuCtxCreate_v2(0u32, 0i32));
    let foreign = made!(cuStreamCreate(1u32));
    let recorded = cu!(cuEventRecord(event, foreign));
    answers.expect("record on another context's stream", recorded, INVALID_HANDLE);
    must!(cuStreamDestroy_v2(foreign));
    must!(cuCtxDestroy_v2(context));
    must!(cuEventDestroy_v2(event));
    must!(cuStreamDestroy_v2(stream));
}
