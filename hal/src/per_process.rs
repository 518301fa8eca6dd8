//! Globals that a forked child does not share with its parent.

use std::sync::OnceLock;

use crate::ProcessGuard;

/// Gives each forked process a value of its own. The parent's value is useless in a child: it describes the
/// parent's devices, and may be locked by a thread that the child lacks.
pub struct PerProcess<T>(OnceLock<Box<Generation<T>>>);

struct Generation<T> {
    process: ProcessGuard,
    value: T,
    child: PerProcess<T>,
}

impl<T: Default> PerProcess<T> {
    /// The value is made at its first use in each process.
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// This process's value.
    #[inline]
    pub fn get(&self) -> &T {
        let this = self.0.get_or_init(|| {
            let process = ProcessGuard::current();
            Box::new(Generation { process, value: T::default(), child: Self::new() })
        });
        if this.process.is_inherited() { this.child.get() } else { &this.value }
    }
}
