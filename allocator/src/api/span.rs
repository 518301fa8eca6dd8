//! The fills and copies that safe code queues on blocks and growable buffers.

use pageloom_hal::{Address, CopyBackend, Error, Result, Stream};

use crate::base::AllocatorBackend;

/// A range of mapped bytes. Their owner stays borrowed, and frees them only after the work on `stream`.
pub(crate) struct Span<'a, B: AllocatorBackend> {
    pub stream: &'a Stream<B>,
    pub address: Address,
    pub len: usize,
}

impl<B: AllocatorBackend + CopyBackend> Span<'_, B> {
    /// Queues a fill.
    ///
    /// # Safety
    ///
    /// The span is writable.
    pub(crate) unsafe fn fill(&self, byte: u8) -> Result<()> {
        check_not_capturing(self.stream, "fill")?;
        // SAFETY: the caller's promise, and the bytes are freed only after this work.
        unsafe { self.stream.fill(self.address, self.len, byte) }
    }

    /// Queues a copy of `source`, which has the same length. The copy is ordered on both streams.
    ///
    /// # Safety
    ///
    /// This span is writable, and shares no physical byte with `source`.
    pub(crate) unsafe fn copy_from(&self, source: &Self) -> Result<()> {
        let (ours, theirs) = (self.stream.device(), source.stream.device());
        if ours != theirs {
            let message = format!("cannot copy to {ours} from a block of another device, {theirs}");
            return Err(Error::invalid(message));
        }
        check_not_capturing(self.stream, "copy")?;
        // SAFETY: the caller's promise, and both spans are freed on streams that wait for this copy.
        let copy = || unsafe { self.stream.copy_on_device(self.address, source.address, self.len) };
        if self.stream == source.stream {
            return copy();
        }
        self.stream.wait(&source.stream.record()?)?;
        copy()?;
        let ordered = self.stream.record().and_then(|copied| source.stream.wait(&copied));
        // The copy must finish before the source is freed. If the streams cannot be ordered, the host waits.
        ordered.or_else(|_| self.stream.synchronize())
    }
}

/// Fails during a capture. A graph could replay the work after the memory has gone to another block.
pub(crate) fn check_not_capturing<B: AllocatorBackend>(
    stream: &Stream<B>,
    verb: &str,
) -> Result<()> {
    if stream.is_capturing()? {
        return Err(Error::invalid(format!("cannot {verb} on a stream that is capturing a graph")));
    }
    Ok(())
}
