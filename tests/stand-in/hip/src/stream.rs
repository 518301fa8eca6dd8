//! Streams and events. A capture here is only a stream's state: it records no work.

use std::collections::HashMap;

use pageloom_hip_sys::*;
use stand_in_core::{Answer, Code, Counted, Out, misuse, put};

use crate::behind::cu;
use crate::{enter, require, state};

/// `hipStreamPerThread`, the last handle of a default stream.
const PER_THREAD: u64 = 2;
/// What an event has for its stream once that was destroyed, since a later stream can have the same handle.
const DESTROYED: u64 = u64::MAX;

#[derive(Default)]
pub struct Streams {
    /// Each with the status of its capture.
    created: HashMap<u64, (hipStreamCaptureStatus, Counted)>,
    /// Each with the stream that it was last recorded on.
    events: HashMap<u64, (u64, Counted)>,
}

/// Asking about an event breaks a capture that its stream has begun since.
fn disturb_the_capture_of(event: u64) -> Answer {
    let streams = &mut state().streams;
    let (stream, _) = streams.events.get(&event).ok_or(hipErrorInvalidHandle.0)?;
    match streams.created.get_mut(stream) {
        Some((status, _)) if *status == hipStreamCaptureStatusActive => {
            *status = hipStreamCaptureStatusInvalidated;
            Err(hipErrorCapturedEvent.0)
        }
        _ => Ok(()),
    }
}

/// Gives a created stream the status `new`, and returns the old one.
fn swap_status(stream: u64, new: hipStreamCaptureStatus) -> Answer<hipStreamCaptureStatus> {
    let mut state = state();
    let (status, _) = state.streams.created.get_mut(&stream).ok_or(hipErrorInvalidHandle.0)?;
    Ok(std::mem::replace(status, new))
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamCreateWithFlags(out: Out<u64>, flags: u32) -> Code {
    enter("hipStreamCreateWithFlags", || {
        let mut stream = 0u64;
        cu!(cuStreamCreate(&raw mut stream, flags))?;
        state()
            .streams
            .created
            .insert(stream, (hipStreamCaptureStatusNone, Counted::new("streams")));
        put(out, stream);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamDestroy(stream: u64) -> Code {
    enter("hipStreamDestroy", || {
        require(state().streams.created.remove(&stream).is_some(), hipErrorContextIsDestroyed)?;
        let waited = cu!(cuStreamSynchronize(stream));
        for (source, _) in state().streams.events.values_mut() {
            if *source == stream {
                *source = DESTROYED;
            }
        }
        cu!(cuStreamDestroy_v2(stream)).and(waited)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamGetId(stream: u64, out: *mut u64) -> Code {
    enter("hipStreamGetId", || {
        let exists = stream <= PER_THREAD || state().streams.created.contains_key(&stream);
        require(exists, hipErrorInvalidHandle)?;
        cu!(cuStreamGetId(stream, out))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamBeginCapture(stream: u64, _mode: u32) -> Code {
    enter("hipStreamBeginCapture", || swap_status(stream, hipStreamCaptureStatusActive).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamEndCapture(stream: u64, _graph: usize) -> Code {
    enter("hipStreamEndCapture", || {
        let status = swap_status(stream, hipStreamCaptureStatusNone)?;
        require(status == hipStreamCaptureStatusActive, hipErrorStreamCaptureInvalidated)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamIsCapturing(stream: u64, out: Out<hipStreamCaptureStatus>) -> Code {
    enter("hipStreamIsCapturing", || {
        match state().streams.created.get(&stream) {
            Some(&(status, _)) => put(out, status),
            None if stream <= PER_THREAD => put(out, hipStreamCaptureStatusNone),
            None => misuse("a question about a destroyed stream, which reads freed memory"),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamSynchronize(stream: u64) -> Code {
    enter("hipStreamSynchronize", || cu!(cuStreamSynchronize(stream)))
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamWaitEvent(stream: u64, event: u64, flags: u32) -> Code {
    enter("hipStreamWaitEvent", || cu!(cuStreamWaitEvent(stream, event, flags)))
}

#[unsafe(no_mangle)]
extern "C" fn hipEventCreateWithFlags(out: Out<u64>, flags: u32) -> Code {
    enter("hipEventCreateWithFlags", || {
        let mut event = 0u64;
        cu!(cuEventCreate(&raw mut event, flags))?;
        state().streams.events.insert(event, (0, Counted::new("events")));
        put(out, event);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipEventDestroy(event: u64) -> Code {
    enter("hipEventDestroy", || {
        require(state().streams.events.remove(&event).is_some(), hipErrorInvalidHandle)?;
        cu!(cuEventDestroy_v2(event))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipEventRecord(event: u64, stream: u64) -> Code {
    enter("hipEventRecord", || {
        state().streams.events.get_mut(&event).ok_or(hipErrorInvalidHandle.0)?.0 = stream;
        cu!(cuEventRecord(event, stream))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipEventQuery(event: u64) -> Code {
    enter("hipEventQuery", || disturb_the_capture_of(event).and_then(|()| cu!(cuEventQuery(event))))
}

#[unsafe(no_mangle)]
extern "C" fn hipEventSynchronize(event: u64) -> Code {
    enter("hipEventSynchronize", || {
        disturb_the_capture_of(event).and_then(|()| cu!(cuEventSynchronize(event)))
    })
}
