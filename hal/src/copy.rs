//! Copies and fills on a stream.

use crate::{Address, CopyBackend, Result, Stream};

/// Evenly spaced rows of device memory, which one call can copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// Where the first row starts.
    pub address: Address,
    /// The length of each row.
    pub row_bytes: usize,
    /// The distance between the starts of two rows. At least `row_bytes`.
    pub stride: usize,
    /// How many rows there are.
    pub count: usize,
}

impl Rows {
    /// One row: `len` contiguous bytes.
    pub fn one(address: Address, len: usize) -> Self {
        Self { address, row_bytes: len, stride: len, count: 1 }
    }

    /// The length of all rows together.
    pub fn total_bytes(&self) -> usize {
        self.row_bytes * self.count
    }

    /// The start of each row.
    pub fn starts(self) -> impl Iterator<Item = Address> {
        (0..self.count).map(move |row| self.address + row * self.stride)
    }
}

/// A blocking copy goes through a buffer of at most this size.
const PIECE_BYTES: usize = 8 << 20;

/// The first bytes of a fill, for each value. They are static, so a copy may read them at any time.
static FILL_SEEDS: [[u8; 256]; 256] = {
    let (mut seeds, mut byte) = ([[0; 256]; 256], 0);
    while byte < seeds.len() {
        seeds[byte] = [byte as u8; 256];
        byte += 1;
    }
    seeds
};

impl<B: CopyBackend> Stream<B> {
    /// Queues a copy of packed bytes from the host into the rows `to`.
    ///
    /// # Safety
    ///
    /// Until the copy has run, the rows stay mapped and writable for this stream's device, and
    /// `to.total_bytes()` bytes at `from` stay readable and unchanged. The rows do not overlap.
    pub unsafe fn copy_to_device(&self, to: Rows, from: *const u8) -> Result<()> {
        if to.total_bytes() == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        self.call(|backend, index, stream| unsafe {
            backend.copy_to_device(index, stream, to, from)
        })
    }

    /// Queues a copy of the rows `from` to the host, packed.
    ///
    /// # Safety
    ///
    /// Until the copy has run, the rows stay mapped and readable for this stream's device, and
    /// `from.total_bytes()` bytes at `to` stay writable and otherwise unused. The rows do not overlap.
    pub unsafe fn copy_to_host(&self, to: *mut u8, from: Rows) -> Result<()> {
        if from.total_bytes() == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        self.call(|backend, index, stream| unsafe { backend.copy_to_host(index, stream, to, from) })
    }

    /// Queues a copy of `len` bytes between device addresses.
    ///
    /// # Safety
    ///
    /// The ranges share no physical byte. Until the copy has run, this stream's device may read
    /// the one and write the other.
    pub unsafe fn copy_on_device(&self, to: Address, from: Address, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        self.call(|backend, index, stream| unsafe {
            backend.copy_on_device(index, stream, to, from, len)
        })
    }

    /// Queues work that sets `len` bytes at `to` to `byte`. That is one small copy from the host,
    /// and copies on the device that each double what is filled.
    ///
    /// # Safety
    ///
    /// Until that work has run, the range stays mapped and writable for this stream's device. Part
    /// of the work may be queued after an error too.
    pub unsafe fn fill(&self, to: Address, len: usize, byte: u8) -> Result<()> {
        let seed = &FILL_SEEDS[usize::from(byte)];
        let mut filled = len.min(seed.len());
        // SAFETY: the caller answers for the range, and the seed is static.
        unsafe { self.copy_to_device(Rows::one(to, filled), seed.as_ptr()) }?;
        while filled < len {
            let more = filled.min(len - filled);
            // SAFETY: both sides lie in the caller's range, and the source ends before the target.
            unsafe { self.copy_on_device(to + filled, to, more) }?;
            filled += more;
        }
        Ok(())
    }

    /// Copies `bytes` to `to` after the work that is queued, and returns when it is done.
    ///
    /// # Safety
    ///
    /// During the call, the range is mapped and writable for this stream's device.
    pub unsafe fn write(&self, to: Address, bytes: &[u8]) -> Result<()> {
        self.check_not_capturing("make a blocking copy on")?;
        let mut buffer = Vec::new();
        for (index, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
            let rows = Rows::one(to + index * PIECE_BYTES, piece.len());
            piece.clone_into(&mut buffer);
            // SAFETY: the caller answers for the range, and `with_buffer` for the buffer.
            buffer =
                self.with_buffer(buffer, |buffer| unsafe { self.copy_to_device(rows, buffer) })?;
        }
        if bytes.is_empty() { self.synchronize() } else { Ok(()) }
    }

    /// Fills `bytes` from `from`, after the work that is queued. After an error, part of them may be filled.
    ///
    /// # Safety
    ///
    /// During the call, the range is mapped and readable for this stream's device.
    pub unsafe fn read(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        let mut buffer = vec![0; bytes.len().min(PIECE_BYTES)];
        for (index, piece) in bytes.chunks_mut(PIECE_BYTES).enumerate() {
            let rows = Rows::one(from + index * PIECE_BYTES, piece.len());
            // SAFETY: the caller answers for the range, and `with_buffer` for the buffer.
            buffer =
                self.with_buffer(buffer, |buffer| unsafe { self.copy_to_host(buffer, rows) })?;
            piece.copy_from_slice(&buffer[..piece.len()]);
        }
        Ok(())
    }

    /// Copies `len` bytes at `from` to the host, after the work that is queued.
    ///
    /// # Safety
    ///
    /// During the call, the range is mapped and readable for this stream's device.
    pub unsafe fn read_to_vec(&self, from: Address, len: usize) -> Result<Vec<u8>> {
        // SAFETY: the caller answers for the range, and `with_buffer` for the buffer.
        self.with_buffer(vec![0; len], |buffer| unsafe {
            self.copy_to_host(buffer, Rows::one(from, len))
        })
    }

    /// Queues a copy on `buffer`, and waits for it. If the wait fails the copy may yet run, so
    /// the buffer is leaked; that is why it cannot be the caller's.
    fn with_buffer(
        &self,
        mut buffer: Vec<u8>,
        queue: impl FnOnce(*mut u8) -> Result<()>,
    ) -> Result<Vec<u8>> {
        self.check_not_capturing("make a blocking copy on")?;
        queue(buffer.as_mut_ptr())?;
        match self.synchronize() {
            Ok(()) => Ok(buffer),
            Err(error) => {
                std::mem::forget(buffer);
                Err(error)
            }
        }
    }
}
