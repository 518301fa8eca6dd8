//! Turns the application's stream handles into `Stream` values.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, OnceLock};

use pageloom::backends::BackendKind;
use pageloom::hal::StreamHandle;
use pageloom::{Device, Result, Stream};

use super::cache::{self, Key, StreamLifetime};
use super::process::lock;

/// The streams that are never destroyed. Each is wrapped only once, so it keeps one id even if it was
/// first seen during a capture, when CUDA cannot identify a stream.
static LASTING: Mutex<BTreeMap<Key, Stream>> = Mutex::new(BTreeMap::new());

/// The streams of one device.
pub(crate) struct Streams {
    number: c_int,
    pub kind: BackendKind,
    /// The stream that the null handle names. Intel's drivers have no default stream, so there this is a
    /// private stream with no work.
    pub default: Stream,
    /// A stream that owns a handle, and a transient wrapper of that handle, which `unknown()` returns.
    unknown: OnceLock<(Stream, Stream)>,
    idle: OnceLock<Stream>,
}

impl Streams {
    pub(super) fn new(number: c_int, kind: BackendKind, device: &Device) -> Result<Self> {
        let default = match device.default_stream_handles().first() {
            // SAFETY: the driver's default stream is never destroyed.
            Some(&handle) => unsafe { Stream::from_raw_static(device, handle) },
            None => device.create_stream(),
        }?;
        Ok(Self { number, kind, default, unknown: OnceLock::new(), idle: OnceLock::new() })
    }

    /// The stream that `handle` names.
    ///
    /// # Safety
    ///
    /// `handle` is null or a stream of this device. Unless `lifetime` says otherwise, the stream lives
    /// until the blocks that were allocated or recorded on it are freed.
    pub(crate) unsafe fn get(
        &self,
        handle: *mut c_void,
        lifetime: StreamLifetime,
    ) -> Result<Stream> {
        let key = (self.number, handle as u64);
        if handle.is_null()
            || self.default.device().default_stream_handles().contains(&StreamHandle(key.1))
        {
            return Ok(self.default.clone());
        }
        // SAFETY: the caller's promise.
        if let Some(stream) = unsafe { cache::stream(key, lifetime) } {
            return Ok(stream);
        }
        // SAFETY: the caller's promise.
        unsafe { self.wrap(key, lifetime) }.inspect(|stream| cache::put(key, stream, None))
    }

    /// A stream of the library's own, on which nobody queues work.
    pub(crate) fn idle(&self) -> Result<&Stream> {
        match self.idle.get() {
            Some(idle) => Ok(idle),
            None => {
                self.default.device().create_stream().map(|made| self.idle.get_or_init(|| made))
            }
        }
    }

    /// A placeholder for any stream of the device. It is transient and no call passes it in, so a block
    /// that is recorded on it is reused only after all work on the device.
    pub(crate) fn unknown(&self) -> Result<Stream> {
        if let Some((_, unknown)) = self.unknown.get() {
            return Ok(unknown.clone());
        }
        let owner = self.default.device().create_stream()?;
        // SAFETY: `owner` is stored with the wrapper, and is never dropped.
        let unknown = unsafe { Stream::from_raw_transient(self.default.device(), owner.handle()) }?;
        Ok(self.unknown.get_or_init(|| (owner, unknown)).1.clone())
    }

    /// # Safety
    ///
    /// As for `get`.
    #[cold]
    unsafe fn wrap(&self, key: Key, lifetime: StreamLifetime) -> Result<Stream> {
        let (mut lasting, handle) = (lock(&LASTING), StreamHandle(key.1));
        if let Some(stream) = lasting.get(&key) {
            return Ok(stream.clone());
        }
        if lifetime == StreamLifetime::Transient {
            // SAFETY: the caller's promise.
            return unsafe { Stream::from_raw_transient(self.default.device(), handle) };
        }
        // On the host backend every handle counts as a stream that is never destroyed.
        if lifetime != StreamLifetime::Lasting && self.kind != BackendKind::Host {
            // SAFETY: the caller's promise.
            return unsafe { Stream::from_raw(self.default.device(), handle) };
        }
        // SAFETY: the caller's promise.
        let stream = unsafe { Stream::from_raw_static(self.default.device(), handle) }?;
        if stream.is_durable() && lifetime == StreamLifetime::Lasting {
            lasting.insert(key, stream.clone());
        }
        Ok(stream)
    }
}
