//! Cases for the driver's ordinary allocations.

use super::{Checked, Conforming, Outcome, list_cases, pattern, refused, same};
use crate::{Device, ErrorKind, MemoryKind, PlainMemory};

list_cases![
    plain_device_memory_holds_bytes,
    pinned_memory_is_the_hosts_too,
    shared_memory_is_the_hosts_too,
    plain_sizes_out_of_range_are_refused,
];

const LEN: usize = 5000;

fn written<B: Conforming>(device: &Device<B>, kind: MemoryKind) -> Checked<PlainMemory<B>> {
    let memory = match PlainMemory::new(device, kind, LEN) {
        Err(error) if error.kind() == ErrorKind::Unsupported && kind == MemoryKind::Shared => {
            return Err(Outcome::Skipped(error.to_string()));
        }
        memory => memory?,
    };
    same(memory.address().0 % 256, 0)?;
    let stream = device.create_stream()?;
    // SAFETY: the memory has `LEN` bytes, and outlives both calls.
    unsafe {
        stream.write(memory.address(), &pattern(5, LEN))?;
        same(stream.read_to_vec(memory.address(), LEN)?, pattern(5, LEN))?;
    }
    Ok(memory)
}

fn is_the_hosts_too<B: Conforming>(memory: PlainMemory<B>) -> Checked {
    let start = std::ptr::with_exposed_provenance(memory.address().0 as usize);
    // SAFETY: the host can read this kind, all `LEN` bytes were written, and no work is queued.
    same(unsafe { std::slice::from_raw_parts(start, LEN) }, &pattern(5, LEN)[..])?;
    Ok(memory.free()?)
}

fn plain_device_memory_holds_bytes<B: Conforming>(device: &Device<B>) -> Checked {
    Ok(written(device, MemoryKind::Device)?.free()?)
}

fn pinned_memory_is_the_hosts_too<B: Conforming>(device: &Device<B>) -> Checked {
    is_the_hosts_too(written(device, MemoryKind::Host)?)
}

fn shared_memory_is_the_hosts_too<B: Conforming>(device: &Device<B>) -> Checked {
    is_the_hosts_too(written(device, MemoryKind::Shared)?)
}

fn plain_sizes_out_of_range_are_refused<B: Conforming>(device: &Device<B>) -> Checked {
    for kind in [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared] {
        refused(PlainMemory::new(device, kind, 0), ErrorKind::InvalidArgument)?;
        refused(PlainMemory::new(device, kind, usize::MAX), ErrorKind::OutOfMemory)?;
    }
    Ok(())
}
