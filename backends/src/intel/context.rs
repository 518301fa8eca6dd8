//! A context that is created when one of its devices is first opened.

use std::sync::{Mutex, OnceLock};

use pageloom_hal::Result;

use super::lock;

/// A runtime's handle of a driver, device or context, which any thread may use.
pub(crate) struct Handle<T>(pub(crate) *mut T);

// SAFETY: both runtimes' calls on such handles are thread-safe.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

pub(crate) struct LazyContext<T> {
    handle: OnceLock<Handle<T>>,
    creating: Mutex<()>,
}

impl<T> LazyContext<T> {
    /// Starts with the application's context, or with none.
    pub(crate) fn new(adopted: Option<*mut T>) -> Self {
        let handle = adopted.map_or_else(OnceLock::new, |context| Handle(context).into());
        Self { handle, creating: Mutex::new(()) }
    }

    /// A failure is not kept: the next call tries again.
    pub(crate) fn get(&self, create: impl FnOnce() -> Result<*mut T>) -> Result<*mut T> {
        if let Some(context) = self.handle.get() {
            return Ok(context.0);
        }
        let _alone = lock(&self.creating);
        let context = self.handle.get().map_or_else(create, |context| Ok(context.0))?;
        Ok(self.handle.get_or_init(|| Handle(context)).0)
    }
}
