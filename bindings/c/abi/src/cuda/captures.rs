//! Announces the program's captures. A miss on another stream could otherwise break one.

use std::sync::Mutex;
use std::thread::{self, ThreadId};

use pageloom::Capture;

use super::Pass;
use super::contexts::{self, Context, PER_THREAD};
use super::driver::{Code, SUCCESS};
use crate::state::process::lock;

/// A stream's handle and, for a per-thread stream, its thread.
type Key = (usize, Option<ThreadId>);

static CAPTURES: Mutex<Vec<(Key, Capture)>> = Mutex::new(Vec::new());

fn key(stream: usize) -> Key {
    (stream, (stream == PER_THREAD).then(|| thread::current().id()))
}

/// # Safety
///
/// `stream` is a default stream, or one that is alive.
pub(super) unsafe fn begin(pass: Pass, stream: usize) -> Code {
    // The device is opened now, since another thread could make its first request during the capture.
    // SAFETY: the caller's promise.
    let state = unsafe { Context::of(stream) }.and_then(|context| match context.obstacle() {
        None => context.open().ok(),
        Some(_) => contexts::in_service(context.device),
    });
    // A device that fails here serves no request either, and the request then tells why.
    let announced = state.and_then(|state| state.allocator.announce_capture().ok());
    let code = pass();
    if code == SUCCESS {
        lock(&CAPTURES).extend(announced.map(|capture| (key(stream), capture)));
    }
    code
}

/// # Safety
///
/// `stream` is a default stream, or one that is alive.
pub(super) unsafe fn end(pass: Pass, stream: usize) -> Code {
    let code = pass();
    // Some failures end the capture, and others do not.
    // SAFETY: the caller's promise.
    if code == SUCCESS || !unsafe { contexts::is_capturing(stream) } {
        drop(take(stream));
    }
    code
}

/// Destroying a stream ends its capture.
pub(super) fn destroy_stream(pass: Pass, stream: usize) -> Code {
    // Taken first: as soon as the stream is gone, another thread can get its handle.
    let _announced = take(stream);
    pass()
}

fn take(stream: usize) -> Option<Capture> {
    let mut captures = lock(&CAPTURES);
    let index = captures.iter().position(|(known, _)| *known == key(stream))?;
    Some(captures.swap_remove(index).1)
}
