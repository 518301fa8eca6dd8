//! The wait for a fence, as a future that any executor can poll.
//!
//! No driver waits for the first of several fences, and CUDA's wait for one spins. So one thread asks about all
//! awaited fences in turn, and sleeps between its rounds. It ends when no fence is left.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::{Error, ErrorKind, Fence, PerProcess, ProcessGuard, Result, StreamBackend};

/// The sleep doubles from the first to the longest while no fence is added.
const FIRST_SLEEP: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// What `fence.await` polls. It is ready when the fence has passed, or with the driver's error.
///
/// One thread watches all fences that have not passed at their first poll. It wakes a task within about a
/// millisecond of its fence. Dropping the future destroys the fence, and waits for no work.
#[must_use = "a future does nothing until it is polled"]
pub struct FenceFuture<B: StreamBackend> {
    process: ProcessGuard,
    is_watched: bool,
    progress: Arc<Mutex<Progress<B>>>,
}

enum Progress<B: StreamBackend> {
    /// With the waker of the latest poll.
    Waiting(Fence<B>, Waker),
    Ended(Result<()>),
}

/// A future's progress, whatever its backend.
trait Watched: Send + Sync {
    /// Asks the driver, wakes the task if the wait is over, and says whether it is.
    fn is_over(&self) -> bool;
}

impl<B: StreamBackend> Watched for Mutex<Progress<B>> {
    fn is_over(&self) -> bool {
        let mut progress = lock(self);
        let Progress::Waiting(fence, waker) = &*progress else { return true };
        // SAFETY: the future owns the fence.
        let result = match fence
            .device()
            .call(|b, index| unsafe { b.poll_awaited_fence(index, fence.handle()) })
        {
            Ok(false) => return false,
            result => result.map(drop),
        };
        let waker = waker.clone();
        *progress = Progress::Ended(result);
        // A waker may poll at once. Its panic must not end the thread that serves the other tasks.
        drop(progress);
        let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
        true
    }
}

#[derive(Default)]
struct Watcher {
    /// The fences that the thread has not taken over yet. It is `None` while there is no thread.
    added: Mutex<Option<Vec<Arc<dyn Watched>>>>,
    has_news: Condvar,
}

impl Watcher {
    fn add(fence: Arc<dyn Watched>) -> Result<()> {
        static WATCHER: PerProcess<Watcher> = PerProcess::new();
        let watcher = WATCHER.get();
        let mut added = lock(&watcher.added);
        if added.is_none() {
            let started =
                std::thread::Builder::new().name("pageloom-fence".into()).spawn(|| watcher.run());
            started.map_err(|error| {
                Error::new(
                    ErrorKind::Other,
                    format!("cannot start a thread to await a fence: {error}"),
                )
            })?;
        }
        added.get_or_insert_default().push(fence);
        watcher.has_news.notify_one();
        Ok(())
    }

    fn run(&self) {
        let (mut watched, mut sleep) = (Vec::<Arc<dyn Watched>>::new(), FIRST_SLEEP);
        loop {
            let has_no_news =
                |added: &mut Option<Vec<_>>| added.as_ref().is_some_and(Vec::is_empty);
            let waited = self.has_news.wait_timeout_while(lock(&self.added), sleep, has_no_news);
            let mut added = waited.unwrap_or_else(PoisonError::into_inner).0;
            let news = added.replace(Vec::new()).unwrap_or_default();
            sleep = if news.is_empty() { LONGEST_SLEEP.min(2 * sleep) } else { FIRST_SLEEP };
            watched.extend(news);
            if watched.is_empty() {
                *added = None;
                return;
            }
            drop(added);
            watched.retain(|fence| !fence.is_over());
        }
    }
}

impl<B: StreamBackend> IntoFuture for Fence<B> {
    type Output = Result<()>;
    type IntoFuture = FenceFuture<B>;

    fn into_future(self) -> FenceFuture<B> {
        let process = self.device().process();
        let progress = Arc::new(Mutex::new(Progress::Waiting(self, Waker::noop().clone())));
        FenceFuture { process, is_watched: false, progress }
    }
}

impl<B: StreamBackend> Future for FenceFuture<B> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        // A forked child does not have the thread, and would never be woken.
        self.process.check()?;
        if !self.is_watched && !self.progress.is_over() {
            Watcher::add(self.progress.clone())?;
            self.is_watched = true;
        }
        match &mut *lock(&self.progress) {
            Progress::Waiting(_, waker) => {
                waker.clone_from(context.waker());
                Poll::Pending
            }
            Progress::Ended(result) => Poll::Ready(result.clone()),
        }
    }
}

impl<B: StreamBackend> Drop for FenceFuture<B> {
    fn drop(&mut self) {
        // In a forked child, the thread that is not there may hold the lock.
        if !self.process.is_inherited() {
            *lock(&self.progress) = Progress::Ended(Ok(()));
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<B: StreamBackend> fmt::Debug for FenceFuture<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FenceFuture").finish_non_exhaustive()
    }
}
