//! The events of one context, which the driver creates only in pools of a fixed size.

use std::ptr::null_mut;

use level_zero_sys::*;
use pageloom_hal::Result;

use crate::call::{call, made};
use crate::intel::Handle;

const EVENTS_PER_POOL: usize = 256;

#[derive(Default)]
pub(super) struct EventPools {
    pools: Vec<Handle<_ze_event_pool_handle_t>>,
    /// Event *n* has the index *n* modulo the pools' size, in pool *n* divided by that size.
    all: Vec<Handle<_ze_event_handle_t>>,
    /// None of these is signalled.
    unused: Vec<Handle<_ze_event_handle_t>>,
}

impl EventPools {
    /// An event that is not signalled, and that the host and every device can see.
    ///
    /// # Safety
    ///
    /// `context` is live, and the same in every call.
    pub(super) unsafe fn take(
        &mut self,
        api: &LevelZero,
        context: ze_context_handle_t,
    ) -> Result<ze_event_handle_t> {
        if let Some(event) = self.unused.pop() {
            return Ok(event.0);
        }
        let (pool, index) = (self.all.len() / EVENTS_PER_POOL, self.all.len() % EVENTS_PER_POOL);
        if pool == self.pools.len() {
            let description = ze_event_pool_desc_t {
                stype: ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
                flags: ZE_EVENT_POOL_FLAG_HOST_VISIBLE.0,
                count: EVENTS_PER_POOL as u32,
                ..Default::default()
            };
            // SAFETY: the context is live. No list of devices means all of them.
            self.pools.push(Handle(made(|out| unsafe {
                call!(api, zeEventPoolCreate(context, &description, 0, null_mut(), out))
            })?));
        }
        let description = ze_event_desc_t {
            stype: ZE_STRUCTURE_TYPE_EVENT_DESC,
            index: index as u32,
            // Caches are flushed and invalidated around it, so that what it orders can be seen.
            signal: ZE_EVENT_SCOPE_FLAG_HOST.0,
            wait: ZE_EVENT_SCOPE_FLAG_HOST.0,
            ..Default::default()
        };
        let pool = self.pools[pool].0;
        // SAFETY: the pool is live, and no other event has that index in it.
        let event = made(|out| unsafe { call!(api, zeEventCreate(pool, &description, out)) })?;
        self.all.push(Handle(event));
        Ok(event)
    }

    /// Takes back an event that is not signalled.
    pub(super) fn give_back(&mut self, event: ze_event_handle_t) {
        self.unused.push(Handle(event));
    }

    /// # Safety
    ///
    /// Nothing uses an event of these pools any more.
    pub(super) unsafe fn destroy(self, api: &LevelZero) {
        // SAFETY: the caller's promise. A pool goes only after its events; a failure leaks the rest.
        let _: Result<()> = unsafe {
            (self.all.iter().try_for_each(|event| call!(api, zeEventDestroy(event.0)))).and_then(
                |()| self.pools.iter().try_for_each(|pool| call!(api, zeEventPoolDestroy(pool.0))),
            )
        };
    }
}
