//! Finds a stream's lane without a shared lock.

use std::any::Any;
use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::Lane;
use crate::AllocatorBackend;

const SLOT_BITS: u32 = 8;

/// An allocator's serial number, and a stream's id.
pub(crate) type Key = (u64, u64);

/// A thread-local cannot be generic. The reference is weak, so a thread keeps no memory alive.
type Slot = Option<(Key, Box<dyn Any>)>;

thread_local! {
    static SLOTS: RefCell<[Slot; 1 << SLOT_BITS]> = const { RefCell::new([const { None }; 1 << SLOT_BITS]) };
}

#[inline]
fn slot_of((allocator, stream): Key) -> usize {
    // Multiplying by 2^64 over the golden ratio spreads counters and pointers alike.
    (stream.wrapping_add(allocator << 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS))
        as usize
}

#[inline]
pub(crate) fn get<B: AllocatorBackend>(key: Key) -> Option<Arc<Lane<B>>> {
    let find = |slots: &RefCell<[Slot; 1 << SLOT_BITS]>| match &slots.borrow()[slot_of(key)] {
        Some((found, lane)) if *found == key => lane.downcast_ref::<Weak<Lane<B>>>()?.upgrade(),
        _ => None,
    };
    SLOTS.try_with(find).ok().flatten()
}

pub(crate) fn put<B: AllocatorBackend>(key: Key, lane: &Arc<Lane<B>>) {
    // A thread that is ending has no cache, and takes the slow path each time.
    let _ = SLOTS.try_with(|slots| {
        slots.borrow_mut()[slot_of(key)] = Some((key, Box::new(Arc::downgrade(lane))))
    });
}
