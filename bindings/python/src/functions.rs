//! Thin wrappers of the C functions.

use std::collections::HashMap;
use std::ffi::{CStr, CString, OsString, c_char, c_void};

use pageloom_abi::*;
use pyo3::prelude::*;

use crate::error::{call, call_for};

fn static_text(text: *const c_char) -> String {
    // SAFETY: both callers pass a static C string.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

#[pyfunction]
pub fn version() -> String {
    static_text(pageloom_version())
}

#[pyfunction]
pub fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| pageloom_cli::run(arguments))
}

#[pyfunction]
pub fn configure(py: Python<'_>, settings: CString) -> PyResult<()> {
    // SAFETY: it is a C string.
    call(py, || unsafe { pageloom_configure(settings.as_ptr()) })
}

#[pyfunction]
pub fn require_backend(py: Python<'_>, name: CString) -> PyResult<()> {
    // SAFETY: it is a C string.
    call(py, || unsafe { pageloom_require_backend(name.as_ptr()) })
}

#[pyfunction]
pub fn backend(py: Python<'_>) -> PyResult<(String, i32)> {
    let mut device_count = 0;
    // SAFETY: both can be written.
    let name = call_for(py, |name| unsafe { pageloom_backend(name, &mut device_count) })?;
    Ok((static_text(name), device_count))
}

#[pyfunction]
pub fn set_cap(py: Python<'_>, device: i32, bytes: usize) -> PyResult<()> {
    call(py, || pageloom_set_cap(device, bytes))
}

#[pyfunction]
pub fn trim(py: Python<'_>, device: i32) -> PyResult<()> {
    call(py, || pageloom_trim(device))
}

#[pyfunction]
pub fn reset_peaks(py: Python<'_>, device: i32) -> PyResult<()> {
    call(py, || pageloom_reset_peaks(device))
}

#[pyfunction]
pub fn add_peer(py: Python<'_>, device: i32, peer: i32) -> PyResult<()> {
    call(py, || pageloom_add_peer(device, peer))
}

#[pyfunction]
pub fn synchronize(py: Python<'_>, device: i32) -> PyResult<()> {
    call(py, || pageloom_synchronize(device))
}

#[pyfunction]
pub fn order_streams(py: Python<'_>, device: i32, first: usize, then: usize) -> PyResult<()> {
    // SAFETY: the Python caller passes valid stream handles.
    call(py, || unsafe {
        pageloom_order_streams(device, first as *mut c_void, then as *mut c_void)
    })
}

#[pyfunction]
pub fn stats(py: Python<'_>, pool: u64, device: i32) -> PyResult<HashMap<&'static str, u64>> {
    // SAFETY: the whole struct can be written.
    let stats = call_for(py, |stats| unsafe {
        pageloom_get_stats(pool, device, stats, size_of::<pageloom_stats>())
    })?;
    macro_rules! by_name {
        ($($field:ident)*) => {{
            let pageloom_stats { $($field),* } = stats;
            HashMap::from([$((stringify!($field), $field)),*])
        }};
    }
    Ok(by_name!(
        live_bytes peak_live_bytes live_block_count deferred_bytes sleeping_bytes held_bytes
        peak_held_bytes cap_bytes device_bytes page_count created_count created_bytes reserved_bytes
        spare_mapping_count miss_count moved_page_count device_wait_count host_wait_count
        live_host_bytes spilled_bytes peak_spilled_bytes spill_count held_host_bytes
        held_small_bytes retry_count driver_nanoseconds
    ))
}

/// The device, the kind, the tag, and the live, held, sleeping and live host bytes.
type Usage = (i32, i32, Option<String>, [u64; 4]);

#[pyfunction]
pub fn usage(py: Python<'_>) -> PyResult<Vec<Usage>> {
    unsafe extern "C" fn add(all: *mut c_void, usage: *const pageloom_usage) {
        // SAFETY: `all` is the vector below, and `usage` and its tag's name are valid during this call.
        unsafe {
            let it = &*usage;
            let tag = if it.tag.is_null() {
                None
            } else {
                Some(CStr::from_ptr(it.tag).to_string_lossy().into_owned())
            };
            let bytes = [it.live_bytes, it.held_bytes, it.sleeping_bytes, it.live_host_bytes];
            (*all.cast::<Vec<Usage>>()).push((it.device, it.kind, tag, bytes));
        }
    }
    let mut all = Vec::<Usage>::new();
    let list = &mut all;
    // SAFETY: `add` takes this context.
    call(py, || unsafe {
        pageloom_walk_pools(PAGELOOM_OPEN_DEVICES, Some(add), std::ptr::from_mut(list).cast())
    })?;
    Ok(all)
}

/// The base, size, pool, device and kind.
#[pyfunction]
pub fn owner_of(py: Python<'_>, address: usize) -> PyResult<(usize, usize, u64, i32, i32)> {
    // SAFETY: the whole struct can be written.
    let owner = call_for(py, |owner| unsafe {
        pageloom_owner_of(address as *const c_void, owner, size_of::<pageloom_owner>())
    })?;
    Ok((owner.base as usize, owner.size, owner.pool, owner.device, owner.kind))
}

#[pyfunction]
pub fn pool_create(py: Python<'_>, kind: i32, device: i32) -> PyResult<u64> {
    // SAFETY: the result can be written.
    call_for(py, |pool| unsafe { pageloom_pool_create(kind, device, pool) })
}

#[pyfunction]
pub fn pool_create_over(
    py: Python<'_>,
    upstream: u64,
    initial_bytes: usize,
    max_bytes: usize,
    device: i32,
) -> PyResult<u64> {
    // SAFETY: the result can be written.
    call_for(py, |pool| unsafe {
        pageloom_pool_create_over(upstream, initial_bytes, max_bytes, device, pool)
    })
}

#[pyfunction]
pub fn pool_drain(py: Python<'_>, pool: u64) -> PyResult<()> {
    call(py, || pageloom_pool_drain(pool))
}

/// Raises nothing, since it runs in finalizers, even in a forked child.
#[pyfunction]
pub fn pool_destroy(py: Python<'_>, pool: u64) {
    py.detach(|| pageloom_pool_destroy(pool));
}

#[pyfunction]
pub fn growable_resize(py: Python<'_>, address: usize, size: usize) -> PyResult<()> {
    call(py, || pageloom_growable_resize(address as *mut c_void, size))
}

#[pyfunction]
pub fn growable_commit(py: Python<'_>, address: usize, offset: usize, size: usize) -> PyResult<()> {
    call(py, || pageloom_growable_commit(address as *mut c_void, offset, size))
}

#[pyfunction]
pub fn growable_decommit(
    py: Python<'_>,
    address: usize,
    offset: usize,
    size: usize,
) -> PyResult<()> {
    call(py, || pageloom_growable_decommit(address as *mut c_void, offset, size))
}

/// The size, the page size, the committed bytes and the shared bytes.
#[pyfunction]
pub fn growable_info(py: Python<'_>, address: usize) -> PyResult<(usize, usize, usize, usize)> {
    // SAFETY: the whole struct can be written.
    let info = call_for(py, |info| unsafe {
        pageloom_growable_get_info(
            address as *mut c_void,
            info,
            size_of::<pageloom_growable_info>(),
        )
    })?;
    Ok((info.size, info.page_size, info.committed_bytes, info.shared_bytes))
}

#[pyfunction]
pub fn require_device_order(py: Python<'_>) -> PyResult<()> {
    call(py, || pageloom_require_device_order())
}

#[pyfunction]
pub fn begin_capture(py: Python<'_>, device: i32) -> PyResult<()> {
    call(py, || pageloom_begin_capture(device))
}

#[pyfunction]
pub fn end_capture(py: Python<'_>, device: i32) -> PyResult<()> {
    call(py, || pageloom_end_capture(device))
}

#[pyfunction]
pub fn pool_for_stream(py: Python<'_>, device: i32, stream: usize) -> PyResult<u64> {
    // SAFETY: the Python caller passes a valid stream, and the result can be written.
    call_for(py, |pool| unsafe { pageloom_pool_for_stream(device, stream as *mut c_void, pool) })
}

#[pyfunction]
pub fn choose_tag(py: Python<'_>, name: Option<CString>, flags: u32) -> PyResult<()> {
    // SAFETY: it is null or a C string.
    call(py, || unsafe {
        pageloom_choose_tag(name.as_deref().map_or(std::ptr::null(), CStr::as_ptr), flags)
    })
}

#[pyfunction]
pub fn tag_bytes(py: Python<'_>, name: CString) -> PyResult<usize> {
    // SAFETY: it is a C string, and the result can be written.
    call_for(py, |bytes| unsafe { pageloom_tag_bytes(name.as_ptr(), bytes) })
}

#[pyfunction]
pub fn sleep(py: Python<'_>, name: CString, flags: u32, discarded: Vec<usize>) -> PyResult<()> {
    // SAFETY: the name is a C string, and an address has the layout of a pointer.
    call(py, || unsafe {
        pageloom_sleep_discarding(name.as_ptr(), flags, discarded.as_ptr().cast(), discarded.len())
    })
}

#[pyfunction]
pub fn wake(py: Python<'_>, name: CString, flags: u32) -> PyResult<()> {
    // SAFETY: it is a C string.
    call(py, || unsafe { pageloom_wake(name.as_ptr(), flags) })
}

#[pyfunction]
pub fn move_tag(py: Python<'_>, name: CString, flags: u32) -> PyResult<()> {
    // SAFETY: it is a C string, and the Python caller keeps work off the tag.
    call(py, || unsafe { pageloom_move_tag(name.as_ptr(), flags) })
}

#[pyfunction]
pub fn bring_home(py: Python<'_>, device: i32, flags: u32) -> PyResult<usize> {
    // SAFETY: the result can be written, and the Python caller keeps other threads off the device.
    call_for(py, |left| unsafe { pageloom_bring_home_with(device, flags, left) })
}

#[pyfunction]
pub fn try_turn(py: Python<'_>, task: u64, flags: u32) -> PyResult<bool> {
    // SAFETY: the result can be written, and the Python caller uses the device only within turns.
    call_for(py, |has_begun| unsafe { pageloom_begin_turn(task, flags, has_begun) })
        .map(|has_begun| has_begun != 0)
}

#[pyfunction]
pub fn end_turn(py: Python<'_>, task: u64) -> PyResult<()> {
    call(py, || pageloom_end_turn(task))
}

#[pyfunction]
pub fn free_saved(py: Python<'_>) -> PyResult<()> {
    call(py, || pageloom_free_saved())
}

#[pyfunction]
pub fn begin_no_spill(py: Python<'_>) -> PyResult<()> {
    call(py, || pageloom_begin_no_spill())
}

#[pyfunction]
pub fn end_no_spill(py: Python<'_>) -> PyResult<()> {
    call(py, || pageloom_end_no_spill())
}

/// Returns `None` if the ticket names no device.
#[pyfunction]
pub fn ticket_device(py: Python<'_>, ticket: CString) -> PyResult<Option<i32>> {
    // SAFETY: the ticket is a C string, and the result can be written.
    let device = call_for(py, |device| unsafe { pageloom_ticket_device(ticket.as_ptr(), device) })?;
    Ok((device >= 0).then_some(device))
}

#[pyfunction]
pub fn export(py: Python<'_>, address: usize, flags: u32) -> PyResult<String> {
    // SAFETY: a whole ticket can be written.
    let ticket = call_for::<[u8; PAGELOOM_TICKET_SIZE]>(py, |ticket| unsafe {
        pageloom_export(address as *mut c_void, flags, ticket.cast())
    })?;
    Ok(String::from_utf8_lossy(&ticket).trim_end_matches('\0').into())
}
