//! What a caller asked for, and where it was put.

use crate::fit::{Block, UNIT};
use crate::pool::ViewId;

/// Requests up to this size have pages of their own, so that they pin no large ones.
const LARGEST_SMALL: usize = 1 << 20;

/// Which of a lane's two arenas serves a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Small,
    Large,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    /// The bytes asked for.
    pub len: usize,
    /// A power of two, and at least `UNIT`.
    pub alignment: usize,
}

impl Request {
    /// The size of its block. An empty request has one too, so that addresses are unique.
    #[inline]
    pub(crate) fn size(self) -> usize {
        self.len.max(1).saturating_add(UNIT - 1) & !(UNIT - 1)
    }

    /// The size of a free block that holds it, wherever that block starts.
    #[inline]
    pub(crate) fn padded(self) -> usize {
        self.size().saturating_add(self.alignment - UNIT)
    }

    #[inline]
    pub(crate) fn class(self) -> Class {
        if self.padded() <= LARGEST_SMALL { Class::Small } else { Class::Large }
    }
}

/// What a lane needs in order to free a block.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Place {
    /// At its pages' home addresses.
    Home(Class, Block),
    /// In a view of pages whose homes are apart.
    View(ViewId),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Placed {
    pub place: Place,
    pub address: usize,
}
