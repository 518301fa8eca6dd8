//! A second buffer that starts with the first one's bytes, and shares its pages where it can.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use pageloom_hal::{Access, CopyBackend, Error, ErrorKind, Result, Stream};

use super::{GrowableBuffer, SharedPages};
use crate::api::Users;
use crate::api::check_not_capturing;
use crate::base::{AllocatorBackend, say};
use crate::segment::runs;
use crate::stream::SyncPoint;

impl<B: AllocatorBackend + CopyBackend> GrowableBuffer<B> {
    /// A new buffer for work on `stream`. It starts with the first `len` bytes of this buffer, and has the
    /// same capacity and page size. Each of the two can grow, be forked or be dropped independently.
    ///
    /// The fork maps the pages that lie wholly within `len` read-only, and gets a copy of the remaining
    /// bytes. It sees the writes of all work that is already queued on this buffer's streams. A shared page
    /// counts once against the cap, and is freed with the last buffer that maps it.
    ///
    /// **A shared page is read-only in every buffer, this one included**, for as long as that buffer maps the
    /// page. The safe calls refuse to write it, and a kernel's write faults. So the fork that first shares a
    /// page waits, on the host, for the work that may still write the page. Later forks of the same pages
    /// wait only if one of the streams takes no fence, such as a [transient](Stream::from_raw_transient)
    /// stream.
    ///
    /// The fork is a copy of all `len` bytes if the device lacks
    /// [`aliasing`](crate::hal::Capabilities::aliasing) or
    /// [`enforced_read_only`](crate::hal::Capabilities::enforced_read_only), or if that wait is
    /// [forbidden](crate::AllocatorBuilder::waits). The first such copy is reported on standard error.
    ///
    /// ```
    /// let device = pageloom::open_device(0)?;
    /// let (allocator, stream) = (pageloom::Allocator::new(&device)?, device.create_stream()?);
    /// let mut prompt = pageloom::GrowableBuffer::new(&allocator, 1 << 30, &stream)?;
    /// prompt.resize(9 << 20)?;
    /// prompt.fill(0..9 << 20, 1)?;
    ///
    /// let mut request = prompt.fork(prompt.len(), &device.create_stream()?)?;
    /// request.resize(10 << 20)?;
    /// request.fill(9 << 20..10 << 20, 2)?;
    /// assert_eq!(request.read_to_vec((9 << 20) - 1..(9 << 20) + 1)?, [1, 2]);
    /// assert!([0, 8 << 20].contains(&request.shared_bytes())); // 0 where forks are copies
    /// # Ok::<(), pageloom::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `len` exceeds this buffer's length, `stream`
    /// is another device's, or one of the streams is capturing. A buffer that is filled by `commit` alone has no
    /// length, so there `len` must end in a committed page. Otherwise as for [`new`](Self::new) and
    /// [`commit`](Self::commit). This buffer is unchanged after an error.
    pub fn fork(&mut self, len: usize, stream: &Stream<B>) -> Result<Self> {
        if len > self.len && (self.len > 0 || self.readable(len - 1..len).is_err()) {
            let message = format!("cannot fork {len} bytes of a buffer that has {}", self.len);
            return Err(Error::invalid(message));
        }
        self.allocator.check_stream(stream)?;
        let own = self.users.own();
        check_not_capturing(own, "fork a buffer")?;
        check_not_capturing(stream, "fork a buffer")?;

        // Release the pages of dropped forks. Creating a page would do so, but a fork may create none.
        self.allocator.own_memory().release_uncached(false);
        let obstacle = self.prepare_to_share(len)?;
        let can_share = obstacle.is_none();
        let (to_share, to_copy): (Vec<_>, Vec<_>) = (self.segment.pages())
            .take_while(|page| page.start < len)
            .partition(|page| can_share && page.end <= len);
        let user_of = |offset| (offset, self.shared.get(&offset).cloned().unwrap_or_default());
        // Declared before `fork`, and so dropped after it: a failed fork must not be a page's last user.
        let shared: SharedPages = to_share.iter().map(|page| user_of(page.start)).collect();
        // The copies run on this buffer's stream, so a fork that fails is freed in that order.
        let mut fork =
            Self::with_page_bytes(&self.allocator, self.capacity, self.page_bytes(), own)?;
        let to_copy = runs(to_copy.into_iter().map(|page| page.start..page.end.min(len)));
        for run in &to_copy {
            fork.commit(run.clone())?;
        }
        fork.shared = shared.clone();
        for &offset in shared.keys() {
            self.map_into(&mut fork, offset)?;
        }
        self.copy_into(&fork, &to_copy, stream)?;

        self.make_read_only(
            shared.keys().filter(|offset| !self.shared.contains_key(offset)).copied().collect(),
        )?;

        if let Some(obstacle) = obstacle
            && len >= self.page_bytes()
        {
            self.say_that_forks_copy(obstacle);
        }
        (fork.users, fork.len) = (Users::new(stream), len);
        self.shared.extend(shared);
        Ok(fork)
    }

    /// Waits for the work that may still write the unshared pages within `len`. If pages cannot be shared,
    /// returns the reason.
    fn prepare_to_share(&self, len: usize) -> Result<Option<&'static str>> {
        let has = self.device().capabilities();
        if !has.aliasing {
            return Ok(Some("has no aliasing"));
        }
        if !has.enforced_read_only {
            return Ok(Some("cannot make a page read-only"));
        }
        let pages = self.segment.pages_within(0..len);
        if pages.iter().all(|page| self.shared.contains_key(&page.start)) {
            return Ok(None);
        }
        let streams = self.users.others().iter().chain([self.users.own()]);
        let points: Vec<_> = streams.map(SyncPoint::at_a_free).collect();
        if SyncPoint::wait_for_all(&points, &self.allocator.engine().guard)? {
            return Ok(None);
        }
        Ok(Some("may not be waited for, during a capture or with waits=false"))
    }

    /// Makes this buffer's pages at `offsets` read-only. After an error, they are made writable again.
    fn make_read_only(&mut self, offsets: Vec<usize>) -> Result<()> {
        for (index, &offset) in offsets.iter().enumerate() {
            if let Err(error) = self.segment.set_access(offset, Access::Read) {
                for &offset in &offsets[..=index] {
                    if self.segment.set_access(offset, Access::ReadWrite).is_err() {
                        // The page may still be read-only, so mark it as shared: safe calls must not write
                        // it.
                        self.shared.insert(offset, Default::default());
                    }
                }
                return Err(error);
            }
        }
        Ok(())
    }

    /// Maps this buffer's page at `offset` in `fork` too, for reading.
    fn map_into(&self, fork: &mut Self, offset: usize) -> Result<()> {
        let Some(page) = self.segment.page_at(offset) else { return Ok(()) };
        let mut mapping = fork.segment.reservation().map(offset, page, Access::Read)?;
        mapping.join(&self.allocator.engine().peers)?;
        fork.segment.put_back(mapping);
        Ok(())
    }

    /// Copies the offsets `runs` after the work on all of this buffer's streams. Later work on those streams,
    /// and on the fork's `stream`, comes after the copies.
    fn copy_into(&self, fork: &Self, runs: &[Range<usize>], stream: &Stream<B>) -> Result<()> {
        let own = self.users.own();
        let mut later = if stream == own { Vec::new() } else { vec![stream] };
        let mut has_unfenced = false;
        // A default stream takes no fence once several contexts use it.
        if let Err(error) = own.record() {
            if error.kind() != ErrorKind::Unsupported {
                return Err(error);
            }
            self.wait_on_host(&SyncPoint::of_device(self.device()))?;
            has_unfenced = true;
        }
        for other in self.users.others() {
            let point = SyncPoint::at_a_free(other);
            if let Some(fence) = point.fence() {
                own.wait(&fence)?;
                later.push(other);
            } else {
                self.wait_on_host(&point)?;
                has_unfenced = true;
            }
        }
        for run in runs {
            let (to, from) = (fork.address() + run.start, self.address() + run.start);
            // SAFETY: the run has separate pages in each buffer. Both buffers free them after the work on
            // `own`: the fork changes to its own stream only after that stream was made to wait below.
            unsafe { own.copy_on_device(to, from, run.len()) }?;
        }
        if has_unfenced {
            return self.wait_on_host(&SyncPoint::record(own));
        }
        let copied = own.record()?;
        later.into_iter().try_for_each(|later| later.wait(&copied))
    }

    /// Waits on the host. Nothing else can order the copies with a stream that takes no fence.
    fn wait_on_host(&self, point: &SyncPoint<B>) -> Result<()> {
        let refusal = "cannot fork a buffer: one of its streams takes no fence, and a capture or \
                       the setting `waits` forbids a wait for the device";
        let is_complete = point.wait(&self.allocator.engine().guard)?;
        if is_complete { Ok(()) } else { Err(Error::invalid(refusal)) }
    }

    fn say_that_forks_copy(&self, obstacle: &str) {
        static SAID: AtomicBool = AtomicBool::new(false);
        if !SAID.swap(true, Ordering::Relaxed) {
            say(format_args!(
                "{} {obstacle}, so each fork of a buffer is a full copy",
                self.device()
            ));
        }
    }
}
