//! Finds a stream's lane without a shared lock.

use std::any::Any;
use std::cell::RefCell;
use std::sync::{Arc, Weak};

use crate::base::AllocatorBackend;
use crate::lane::Lane;

const SLOT_BITS: u32 = 8;

/// See `PoolId::lane_key`.
pub(crate) type Key = (u64, u64);

struct Cache {
    /// A thread-local cannot be generic. The references are weak, so a thread keeps no memory alive.
    slots: [Option<(Key, Box<dyn Any>)>; 1 << SLOT_BITS],
    latest: usize,
}

thread_local! {
    static CACHE: RefCell<Cache> =
        const { RefCell::new(Cache { slots: [const { None }; 1 << SLOT_BITS], latest: 0 }) };
}

#[inline]
fn slot_of((pool, stream): Key) -> usize {
    // Multiplying by 2^64 over the golden ratio spreads counters and pointers alike.
    (stream.wrapping_add(pool << 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS))
        as usize
}

#[inline]
fn upgrade<B: AllocatorBackend>(lane: &dyn Any) -> Option<Arc<Lane<B>>> {
    lane.downcast_ref::<Weak<Lane<B>>>()?.upgrade()
}

#[inline]
pub(crate) fn get<B: AllocatorBackend>(key: Key) -> Option<Arc<Lane<B>>> {
    let find = |cache: &RefCell<Cache>| {
        let cache = &mut *cache.borrow_mut();
        cache.latest = slot_of(key);
        let (_, lane) = cache.slots[cache.latest].as_ref().filter(|(found, _)| *found == key)?;
        upgrade(&**lane)
    };
    CACHE.try_with(find).ok().flatten()
}

/// The lane that this thread asked for last.
#[inline]
pub(crate) fn latest<B: AllocatorBackend>() -> Option<Arc<Lane<B>>> {
    let find = |cache: &RefCell<Cache>| {
        let cache = cache.borrow();
        upgrade(&*cache.slots[cache.latest].as_ref()?.1)
    };
    CACHE.try_with(find).ok().flatten()
}

pub(crate) fn put<B: AllocatorBackend>(key: Key, lane: &Arc<Lane<B>>) {
    // A thread that is ending has no cache, and takes the slow path each time.
    let _ = CACHE.try_with(|cache| {
        cache.borrow_mut().slots[slot_of(key)] = Some((key, Box::new(Arc::downgrade(lane))))
    });
}
