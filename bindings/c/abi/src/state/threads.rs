//! The threads that have allocated some memory, and so may be using it.
//!
//! Pageloom cannot stop another thread from using a page while the page moves. So a move first checks
//! that no such thread is running.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::process::lock;

/// How long to wait for a thread to exit. A thread that Python has joined can still be running briefly.
const TIME_TO_END: Duration = Duration::from_millis(100);

thread_local! {
    /// It is dropped when its thread ends.
    static THIS_THREAD: Arc<()> = Arc::new(());
}

#[derive(Default)]
pub(crate) struct Threads(Mutex<Vec<Weak<()>>>);

impl Threads {
    pub(crate) fn add_this_thread(&self) {
        let (this, mut all) = (this_thread(), lock(&self.0));
        if !all.iter().any(|known| known.ptr_eq(&this)) {
            all.retain(|known| known.strong_count() > 0);
            all.push(this);
        }
    }

    /// Whether any of these threads, other than the caller, is still running.
    pub(crate) fn have_another(&self) -> bool {
        let (this, start) = (this_thread(), Instant::now());
        while lock(&self.0).iter().any(|other| other.strong_count() > 0 && !other.ptr_eq(&this)) {
            if start.elapsed() > TIME_TO_END {
                return true;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        false
    }
}

fn this_thread() -> Weak<()> {
    THIS_THREAD.try_with(Arc::downgrade).unwrap_or_default()
}
