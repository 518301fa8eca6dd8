//! What the quirks do to this driver.

use std::sync::atomic::Ordering::Relaxed;

use stand_in_core::{Answer, Memory, Quirk};

use crate::Driver;
use crate::code::{self, NOT_SUPPORTED, UNKNOWN, require};

/// What `early-exhaustion` reports and cannot give, and `hidden-cache` can give and does not report.
pub const HIDDEN_BYTES: usize = 2 << 30;

impl Driver {
    /// Every other virtual memory call needs what one that passes this has made.
    pub fn require_virtual_memory(&self) -> Answer {
        require(self.quirk != Quirk::NoVirtualMemory, NOT_SUPPORTED)
    }

    pub fn require_grantable(&self, memory: &Memory) -> Answer {
        let is_refused = match self.quirk {
            Quirk::NoAccess => true,
            Quirk::FalseExport => memory.options.exportable,
            Quirk::FalseRdma => memory.flags.load(Relaxed) & crate::memory::RDMA != 0,
            Quirk::EarlyExhaustion => {
                let free = self.machine.devices[memory.device as usize].free_bytes();
                free.map_err(code::of)? < Some(HIDDEN_BYTES)
            }
            _ => false,
        };
        require(!is_refused, UNKNOWN)
    }
}
