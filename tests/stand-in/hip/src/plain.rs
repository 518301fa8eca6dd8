//! Ordinary allocations, and copies.

use pageloom_hip_sys::*;
use stand_in_core::{Answer, Code, Counted, Out, put};

use crate::behind::cu;
use crate::{enter, state};

fn allocate(call: &str, out: Out<u64>, make: impl FnOnce(*mut u64) -> Answer) -> Code {
    enter(call, || {
        let mut start = 0;
        make(&raw mut start)?;
        state().allocations.insert(start, Counted::new("allocations"));
        put(out, start);
        Ok(())
    })
}

/// A free waits for the whole device.
fn free(call: &str, start: u64, free: impl FnOnce() -> Answer) -> Code {
    enter(call, || {
        cu!(cuCtxSynchronize())?;
        let mut state = state();
        free().map(|()| drop(state.allocations.remove(&start)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMalloc(out: Out<u64>, size: usize) -> Code {
    allocate("hipMalloc", out, |start| cu!(cuMemAlloc_v2(start, size)))
}

#[unsafe(no_mangle)]
extern "C" fn hipHostMalloc(out: Out<u64>, size: usize, flags: u32) -> Code {
    allocate("hipHostMalloc", out, |start| cu!(cuMemHostAlloc(start, size, flags)))
}

#[unsafe(no_mangle)]
extern "C" fn hipMallocManaged(out: Out<u64>, size: usize, flags: u32) -> Code {
    allocate("hipMallocManaged", out, |start| cu!(cuMemAllocManaged(start, size, flags)))
}

#[unsafe(no_mangle)]
extern "C" fn hipFree(start: u64) -> Code {
    free("hipFree", start, || cu!(cuMemFree_v2(start)))
}

#[unsafe(no_mangle)]
extern "C" fn hipHostFree(start: u64) -> Code {
    free("hipHostFree", start, || cu!(cuMemFreeHost(start)))
}

#[unsafe(no_mangle)]
#[expect(non_upper_case_globals, reason = "the names are the runtime's")]
extern "C" fn hipMemcpyAsync(
    to: u64,
    from: u64,
    len: usize,
    kind: hipMemcpyKind,
    stream: u64,
) -> Code {
    enter("hipMemcpyAsync", || match kind {
        _ if state().paging.loses_a_write(to) => Ok(()),
        hipMemcpyHostToDevice => cu!(cuMemcpyHtoDAsync_v2(to, from, len, stream)),
        hipMemcpyDeviceToHost => cu!(cuMemcpyDtoHAsync_v2(to, from, len, stream)),
        hipMemcpyDeviceToDevice => cu!(cuMemcpyDtoDAsync_v2(to, from, len, stream)),
        _ => Err(hipErrorInvalidValue.0),
    })
}
