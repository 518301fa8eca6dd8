//! Memory use by pool and by tag.

use std::ffi::{CString, c_char, c_int, c_void};

use pageloom::{Error, PoolUsage};

use super::forward::forward;
use super::pools::{PAGELOOM_ALLOCATOR, PAGELOOM_POOL_FIXED, pageloom_pool, pageloom_pool_kind};
use super::setup::devices_named;
use super::status::{guard, pageloom_status};
use crate::state::tags;

/// In a `pageloom_usage`: a pool from `pageloom_pool_create_custom`.
pub const PAGELOOM_POOL_CUSTOM: pageloom_pool_kind = 7;

/// The bytes of one pool or tag on one device. Later releases may add fields at the end.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct pageloom_usage {
    /// The pool's number, or `PAGELOOM_ALLOCATOR` for the ordinary blocks.
    pub pool: pageloom_pool,
    /// The name of the tag, or of the tag that the pool sleeps with, or null.
    pub tag: *const c_char,
    /// Its device.
    pub device: c_int,
    /// `PAGELOOM_POOL_FIXED`, `PAGELOOM_POOL_CUSTOM`, or 0 for the ordinary blocks and for a tag's.
    pub kind: pageloom_pool_kind,
    /// The requested bytes of its live blocks.
    pub live_bytes: u64,
    /// Its physical memory on the device. Idle pages of a tag or of the ordinary blocks count here,
    /// though any pool may take them.
    pub held_bytes: u64,
    /// The part of `live_bytes` that is asleep.
    pub sleeping_bytes: u64,
    /// The part of `live_bytes` that is on host pages.
    pub live_host_bytes: u64,
}

/// The callback of `pageloom_walk_pools`. `usage` is valid until the callback returns.
pub type pageloom_usage_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, usage: *const pageloom_usage)>;

/// Calls `visit`, with no lock held, for the ordinary blocks of `device`, and for each tag, fixed pool
/// and custom pool that has memory there. `device` can be `PAGELOOM_OPEN_DEVICES`.
///
/// # Safety
///
/// `visit` can be called with `context`, and does not unwind.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_walk_pools(
    device: c_int,
    visit: pageloom_usage_fn,
    context: *mut c_void,
) -> pageloom_status {
    forward!(pageloom_walk_pools(device, visit, context));
    guard(|| {
        let visit = visit.ok_or_else(|| Error::invalid("the argument `visit` is null"))?;
        for state in devices_named(device)? {
            let ordinary = pageloom_usage {
                pool: PAGELOOM_ALLOCATOR,
                tag: std::ptr::null(),
                device: state.number,
                kind: 0,
                live_bytes: 0,
                held_bytes: 0,
                sleeping_bytes: 0,
                live_host_bytes: 0,
            };
            let show = |usage: PoolUsage, kind| {
                let name = usage.tag.and_then(tags::name_of).and_then(|it| CString::new(it).ok());
                let shown = pageloom_usage {
                    pool: state.pool_number(usage.pool.number()),
                    tag: name.as_deref().map_or(std::ptr::null(), |name| name.as_ptr()),
                    kind,
                    live_bytes: usage.live_bytes as u64,
                    held_bytes: usage.held_bytes as u64,
                    sleeping_bytes: usage.sleeping_bytes as u64,
                    live_host_bytes: usage.live_host_bytes as u64,
                    ..ordinary
                };
                // SAFETY: the caller's promise.
                unsafe { visit(context, &shown) };
            };
            let has_memory = |usage: &PoolUsage| usage.live_bytes + usage.held_bytes > 0;
            let own: Vec<_> = state.allocator.usage()?.into_iter().filter(has_memory).collect();
            if own.iter().all(|it| state.pool_number(it.pool.number()) != PAGELOOM_ALLOCATOR) {
                // SAFETY: the caller's promise.
                unsafe { visit(context, &ordinary) };
            }
            for usage in own {
                show(usage, if usage.is_fixed { PAGELOOM_POOL_FIXED } else { 0 });
            }
            for chunks in state.custom_chunks() {
                for usage in chunks.usage()?.into_iter().filter(has_memory) {
                    show(usage, PAGELOOM_POOL_CUSTOM);
                }
            }
        }
        Ok(())
    })
}
