//! What a caller asked for.

use pageloom_hal::{Error, Result};

/// The unit of every block's address and size.
pub(crate) const UNIT: usize = 512;

/// No device has pages over 1 GiB, so a larger alignment would be of no use.
const LARGEST_ALIGNMENT: usize = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    /// The bytes asked for.
    pub len: usize,
    /// A power of two, and at least `UNIT`.
    pub alignment: usize,
    /// The caller gets only an address, and frees the block by it.
    pub raw: bool,
}

impl Request {
    #[inline]
    pub(crate) fn new(len: usize, alignment: usize, raw: bool) -> Result<Self> {
        if !alignment.is_power_of_two() || alignment > LARGEST_ALIGNMENT {
            return Err(Error::invalid(format!(
                "an alignment of {alignment} is not a power of two up to 1 GiB"
            )));
        }
        Ok(Self { len, alignment: alignment.max(UNIT), raw })
    }

    /// The size of its block.
    #[inline]
    pub(crate) fn size(self) -> usize {
        block_size(self.len)
    }

    /// The size that a free block needs to hold the aligned request, wherever the free block starts.
    #[inline]
    pub(crate) fn padded(self) -> usize {
        self.size().saturating_add(self.alignment - UNIT)
    }
}

/// The size of the block for `len` bytes. An empty block takes 512 bytes, so that its address is unique.
#[inline]
pub(crate) fn block_size(len: usize) -> usize {
    len.max(1).saturating_add(UNIT - 1) & !(UNIT - 1)
}
