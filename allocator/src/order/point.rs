//! A point in a stream that can be waited for without holding a lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pageloom_hal::{Device, Error, Fence, Result, Stream, StreamBackend};

pub(crate) enum Marker<B: StreamBackend> {
    Fence(Arc<Fence<B>>),
    /// No fence could be recorded there, so it passes only when the device was synchronised.
    Unfenced(Arc<Unfenced<B>>),
}

pub(crate) struct Unfenced<B: StreamBackend> {
    device: Device<B>,
    passed: AtomicBool,
    /// The stream, if it refused the fence, and whether a capture that it had then may be under way.
    refused_by: Option<(Stream<B>, AtomicBool)>,
}

impl<B: StreamBackend> Marker<B> {
    /// Marks the end of `stream`, with `fence` if nobody else holds it. A free cannot fail, so
    /// neither can this.
    pub(crate) fn record(stream: &Stream<B>, mut fence: Option<Arc<Fence<B>>>) -> Self {
        let recorded = match fence.as_mut().and_then(Arc::get_mut) {
            Some(reused) => reused.record(stream).ok().and(fence),
            None => stream.record().ok().map(Arc::new),
        };
        let refusal = || Some((stream.clone(), stream.is_capturing().unwrap_or(false).into()));
        recorded.map_or_else(|| Self::without_fence(stream.device(), refusal()), Self::Fence)
    }

    /// Marks the end of all work on `device`.
    pub(crate) fn unfenced(device: &Device<B>) -> Self {
        Self::without_fence(device, None)
    }

    fn without_fence(device: &Device<B>, refused_by: Option<(Stream<B>, AtomicBool)>) -> Self {
        let (device, passed) = (device.clone(), AtomicBool::new(false));
        Self::Unfenced(Arc::new(Unfenced { device, passed, refused_by }))
    }

    /// Asks a stream that refused the fence once more, if it is durable or is the one `in_use`.
    pub(crate) fn retry(&mut self, in_use: Option<&Stream<B>>) {
        if let Self::Unfenced(unfenced) = self
            && !unfenced.passed.load(Ordering::Acquire)
            && let Some((stream, _)) = &unfenced.refused_by
            && (stream.is_durable() || in_use == Some(stream))
            && stream.is_capturing().is_ok_and(|is| !is)
            && let Ok(fence) = stream.record()
        {
            *self = Self::Fence(Arc::new(fence));
        }
    }

    pub(crate) fn fence(&self) -> Option<&Fence<B>> {
        match self {
            Self::Fence(fence) => Some(fence),
            Self::Unfenced(_) => None,
        }
    }

    /// Whether it met a capture that is not known to have ended. To synchronise the device would
    /// break that capture.
    pub(crate) fn may_be_in_a_capture(&self) -> bool {
        let Self::Unfenced(unfenced) = self else { return false };
        unfenced.refused_by.as_ref().is_some_and(|(stream, was_capturing)| {
            if stream.is_durable() {
                stream.is_capturing().unwrap_or(false)
            } else {
                was_capturing.load(Ordering::Relaxed)
            }
        })
    }

    /// Takes the application's word that the capture which it met is over.
    pub(crate) fn forget_capture(&self) {
        if let Self::Unfenced(unfenced) = self
            && let Some((_, was_capturing)) = &unfenced.refused_by
        {
            was_capturing.store(false, Ordering::Relaxed);
        }
    }

    pub(crate) fn has_passed(&self) -> Result<bool> {
        match self {
            Self::Fence(fence) => fence.has_passed(),
            Self::Unfenced(unfenced) => Ok(unfenced.passed.load(Ordering::Acquire)),
        }
    }

    /// Blocks until it has passed.
    pub(crate) fn wait(&self) -> Result<()> {
        match self {
            Self::Fence(fence) => fence.wait(),
            Self::Unfenced(_) if self.may_be_in_a_capture() => {
                Err(Error::invalid("cannot wait for a stream that is capturing a graph"))
            }
            Self::Unfenced(unfenced) => {
                unfenced.device.synchronize()?;
                unfenced.passed.store(true, Ordering::Release);
                Ok(())
            }
        }
    }
}

impl<B: StreamBackend> Clone for Marker<B> {
    fn clone(&self) -> Self {
        match self {
            Self::Fence(fence) => Self::Fence(Arc::clone(fence)),
            Self::Unfenced(unfenced) => Self::Unfenced(Arc::clone(unfenced)),
        }
    }
}
