//! A per-thread cache from stream handles to streams, and the fast paths that allocate and free with it.

use std::cell::RefCell;
use std::ffi::c_int;

use pageloom::{Address, Allocator, Stream};

/// What a caller promises about a stream handle.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StreamLifetime {
    /// The handle is valid now, but the driver may have reused it for a new stream.
    Current,
    /// The handle comes with a live block. A stale cache entry then costs only a fence, so it is not
    /// checked.
    WithBlock,
    /// The stream is never destroyed.
    Lasting,
    /// The handle is valid now, but the stream may be destroyed before the block is freed.
    Transient,
}

/// A device's number, and a handle.
pub(crate) type Key = (c_int, u64);

/// The cache is set-associative: a key's entry is one of the 4 in its set.
const WAYS: usize = 4;
const SET_BITS: u32 = 7;

struct Entry {
    key: Key,
    stream: Stream,
    /// The device's allocator, if the fast paths may call it directly. They may not while a trace is
    /// recorded.
    allocator: Option<Allocator>,
}

struct Cache {
    /// Empty until the first entry, so that it costs an idle thread nothing.
    entries: Vec<Option<Entry>>,
    /// The index of the entry that was used last. A free that names no stream tries that entry's device
    /// first.
    latest: usize,
}

thread_local! {
    static CACHE: RefCell<Cache> = const { RefCell::new(Cache { entries: Vec::new(), latest: 0 }) };
}

/// Returns `None` if the cache is unavailable. It is destroyed on an exiting thread, and already borrowed
/// if a user's upstream function has called back into the library.
#[inline(always)]
fn with<T>(action: impl FnOnce(&mut Cache) -> Option<T>) -> Option<T> {
    CACHE.try_with(|cache| action(&mut *cache.try_borrow_mut().ok()?)).ok().flatten()
}

#[inline]
fn set_of((device, handle): Key) -> std::ops::Range<usize> {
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
        let set = set_of(key);
        self.latest = set.start + self.entries.get(set)?.iter().position(has_key)?;
        self.entries[self.latest].as_ref().filter(|Entry { stream, .. }| match lifetime {
            StreamLifetime::WithBlock => true,
            StreamLifetime::Current => !stream.is_transient(),
            StreamLifetime::Lasting => stream.is_durable(),
            StreamLifetime::Transient => stream.is_transient() || stream.is_durable(),
        })
    }
}

/// The cached stream of `key`, unless it is stale or does not suit `lifetime`.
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
        let (first, set) = (set_of(key).start, &mut cache.entries[set_of(key)]);
        let same =
            set.iter().position(|entry| entry.as_ref().is_some_and(|entry| entry.key == key));
        // The newest entry comes first. If the key is new, the oldest entry is evicted.
        set[..=same.unwrap_or(WAYS - 1)].rotate_right(1);
        cache.latest = first;
        set[0].replace(Entry { key, stream: stream.clone(), allocator })
    });
    drop(replaced);
}

/// Allocates from the device's allocator, if the stream is cached and the request is a hit.
///
/// # Safety
///
/// The key's handle names a stream.
#[inline]
pub(crate) unsafe fn allocate(key: Key, lifetime: StreamLifetime, len: usize) -> Option<Address> {
    with(|cache| {
        let entry = cache.find(key, lifetime)?;
        // SAFETY: the caller's promise. The allocator itself checks whether the handle is stale.
        unsafe { entry.allocator.as_ref()?.try_allocate_raw(len, &entry.stream) }
    })
}

/// Frees the block on the stream of `key`, and returns its length. `len` is only a hint. Returns `None`
/// unless the stream is cached and the block is an ordinary block of the device's allocator.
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

/// Frees the block, if it is an ordinary block of the device that this thread used last. Returns the
/// block's length and device.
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
