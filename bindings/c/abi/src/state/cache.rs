//! Each thread's table of the stream handles that it has passed, and the hit path through it.

use std::cell::RefCell;
use std::ffi::c_int;

use pageloom::{Address, Allocator, Stream};

/// What a caller knows of a handle.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StreamLifetime {
    /// The handle names a stream now, which need not be the one that it named before.
    Current,
    /// The handle is passed with a live block. If it has named another stream, that costs only a fence.
    WithBlock,
    /// The stream is never destroyed.
    Lasting,
    /// The handle names a stream now, which may be gone by the free.
    Transient,
}

/// A device's number, and a handle.
pub(crate) type Key = (c_int, u64);

/// A key has one of so many neighbouring places.
const WAYS: usize = 4;
const SET_BITS: u32 = 7;

struct Entry {
    key: Key,
    stream: Stream,
    /// The device's allocator, if a request needs nothing else, such as a line in a recording.
    allocator: Option<Allocator>,
}

struct Cache {
    /// Empty until the first entry, so that it costs an idle thread nothing.
    entries: Vec<Option<Entry>>,
    /// The place of the last hit, which is the best guess for a free that names no stream.
    latest: usize,
}

thread_local! {
    static CACHE: RefCell<Cache> = const { RefCell::new(Cache { entries: Vec::new(), latest: 0 }) };
}

/// The cache is gone on a thread that is ending, and busy if a user's upstream has called us.
#[inline(always)]
fn with<T>(action: impl FnOnce(&mut Cache) -> Option<T>) -> Option<T> {
    CACHE.try_with(|cache| action(&mut *cache.try_borrow_mut().ok()?)).ok().flatten()
}

#[inline]
fn places((device, handle): Key) -> std::ops::Range<usize> {
    // Multiplying by 2^64 over the golden ratio spreads counters and pointers alike.
    let spread = handle.wrapping_add(device as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let first = (spread >> (64 - SET_BITS)) as usize * WAYS;
    first..first + WAYS
}

impl Cache {
    /// The entry of `key`, if its stream was wrapped as `lifetime` needs. The handle may be stale.
    #[inline(always)]
    fn find(&mut self, key: Key, lifetime: StreamLifetime) -> Option<&Entry> {
        let has_key = |entry: &Option<Entry>| entry.as_ref().is_some_and(|entry| entry.key == key);
        let places = places(key);
        self.latest = places.start + self.entries.get(places)?.iter().position(has_key)?;
        self.entries[self.latest].as_ref().filter(|Entry { stream, .. }| match lifetime {
            StreamLifetime::WithBlock => true,
            StreamLifetime::Current => !stream.is_transient(),
            StreamLifetime::Lasting => stream.is_durable(),
            StreamLifetime::Transient => stream.is_transient() || stream.is_durable(),
        })
    }
}

/// The stream that `key` was last known to name, if that is good enough for `lifetime`.
///
/// # Safety
///
/// The key's handle names a stream.
pub(crate) unsafe fn stream(key: Key, lifetime: StreamLifetime) -> Option<Stream> {
    with(|cache| Some(cache.find(key, lifetime)?.stream.clone())).filter(|stream| {
        // SAFETY: the caller's promise.
        lifetime == StreamLifetime::WithBlock
            || stream.is_durable()
            || !unsafe { stream.is_stale() }
    })
}

pub(crate) fn put(key: Key, stream: &Stream, allocator: Option<Allocator>) {
    let replaced = with(|cache| {
        cache.entries.resize_with(WAYS << SET_BITS, || None);
        let (first, set) = (places(key).start, &mut cache.entries[places(key)]);
        let same =
            set.iter().position(|entry| entry.as_ref().is_some_and(|entry| entry.key == key));
        // The newest comes first, and the oldest makes way.
        set[..=same.unwrap_or(WAYS - 1)].rotate_right(1);
        cache.latest = first;
        set[0].replace(Entry { key, stream: stream.clone(), allocator })
    });
    drop(replaced);
}

/// A block of the device's own allocator, if that takes no more than a hit.
///
/// # Safety
///
/// The key's handle names a stream.
#[inline]
pub(crate) unsafe fn allocate(key: Key, lifetime: StreamLifetime, len: usize) -> Option<Address> {
    with(|cache| {
        let entry = cache.find(key, lifetime)?;
        // SAFETY: the caller's promise. The allocator asks by itself whether the handle is stale.
        unsafe { entry.allocator.as_ref()?.try_allocate_raw(len, &entry.stream) }
    })
}

/// Frees an ordinary block of the device's allocator behind the stream `key`, if it is one. `len` is a guess.
///
/// # Safety
///
/// The key's handle names a stream, and no work on the block is queued afterwards.
#[inline]
pub(crate) unsafe fn free(key: Key, address: Address, len: usize) -> Option<usize> {
    with(|cache| {
        let entry = cache.find(key, StreamLifetime::WithBlock)?;
        // SAFETY: the caller's promise.
        unsafe { entry.allocator.as_ref()?.try_free_raw(address, Some((&entry.stream, len))) }
    })
}

/// Frees an ordinary block of the device that was used last, if it is one. Returns its length and its device.
///
/// # Safety
///
/// No work on the block is queued afterwards.
#[inline]
pub(crate) unsafe fn free_on_latest(address: Address) -> Option<(usize, c_int)> {
    with(|cache| {
        let entry = cache.entries.get(cache.latest)?.as_ref()?;
        // SAFETY: the caller's promise.
        Some((unsafe { entry.allocator.as_ref()?.try_free_raw(address, None) }?, entry.key.0))
    })
}
