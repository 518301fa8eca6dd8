//! Which requests may spill.

use std::cell::Cell;

thread_local! {
    static MAY_SPILL: Cell<bool> = const { Cell::new(true) };
}

/// Runs `action`, in which this thread's requests run out of memory rather than
/// [spill](crate::AllocatorBuilder::spill_bytes). That suits a search for the largest size that fits.
pub fn without_spill<T>(action: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            MAY_SPILL.set(self.0);
        }
    }
    let _restore = Restore(MAY_SPILL.replace(false));
    action()
}

pub(crate) fn this_thread_may_spill() -> bool {
    MAY_SPILL.get()
}
