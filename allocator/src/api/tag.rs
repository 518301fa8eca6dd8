//! Blocks that can be put to sleep, or moved to the host.

mod saved;

use std::fmt;
use std::sync::Arc;

use pageloom_backends::AnyBackend;
use pageloom_hal::{
    Address, CopyBackend, Device, Error, ErrorKind, Location, MemoryKind, Result, Stream,
};
use rangemap::RangeSet;

use super::pool::OpenPool;
use super::{Allocation, Allocator};
use crate::base::{
    AllocatorBackend, MemoryResource, Mutex, MutexGuard, PoolId, PoolKind, ResourceId, UNIT,
    block_size, lock,
};
use crate::engine::{Engine, Phase, TagPages};
use crate::owners::owner_of;
use crate::stream::Wait;
use saved::{Mark, Saved};

/// A set of an allocator's blocks that sleep and wake together. Clones share it.
///
/// A tag's pages hold only its own blocks. A sleep gives those pages back to the driver. The blocks keep
/// their addresses, so pointers and captured graphs are valid again after the wake. A sleeping block can be
/// freed, but work that touches it faults.
///
/// ```
/// use pageloom::{Allocator, Contents, Tag};
///
/// let device = pageloom::open_device(0)?;
/// let allocator = Allocator::new(&device)?;
/// let weights = Tag::new(&allocator);
/// let mut block = weights.allocate(8 << 20, &device.create_stream()?)?;
/// block.write(0, b"weft")?;
///
/// // SAFETY: nothing uses the block until the wake.
/// unsafe { weights.sleep(Contents::Save) }?;
/// assert_eq!(allocator.stats().held_bytes, 0);
/// weights.wake()?;
/// assert_eq!(block.read_to_vec(0..4)?, b"weft");
/// # Ok::<(), pageloom::Error>(())
/// ```
pub struct Tag<B: AllocatorBackend = AnyBackend>(Arc<Inner<B>>);

struct Inner<B: AllocatorBackend> {
    open: OpenPool<B>,
    /// A sleep or a wake holds this lock throughout, and the engine's locks only for its steps.
    state: Mutex<State<B>>,
}

impl<B: AllocatorBackend> Drop for Inner<B> {
    fn drop(&mut self) {
        let Ok(state) = self.state.get_mut() else { return };
        let saved = std::mem::replace(&mut state.saved, Saved::new());
        // The driver's free of the host's buffer may wait for the device.
        if saved.has_a_buffer() && self.open.pool.device().process().check().is_ok() {
            match self.open.pool.engine.guard.enter_to_wait(Wait::WholeDevice) {
                Some(_permit) => drop(saved),
                None => self.open.allocator.drop_behind_all_work(saved, None),
            }
        }
    }
}

struct State<B: AllocatorBackend> {
    is_asleep: bool,
    saved: Saved<B>,
}

/// What becomes of a sleeping tag's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// They are copied to pinned host memory, and back at the wake.
    Save,
    /// They are unspecified after the wake.
    Drop,
}

/// While this lives, its tag refuses to sleep.
#[derive(Debug)]
#[must_use = "the tag is kept awake only until this is dropped"]
pub struct KeepAwake(#[expect(dead_code, reason = "the tag only checks that it exists")] Arc<str>);

impl<B: AllocatorBackend> Tag<B> {
    /// An empty tag that takes its pages from `allocator`.
    pub fn new(allocator: &Allocator<B>) -> Self {
        let state = State { is_asleep: false, saved: Saved::new() };
        let open = OpenPool::new(allocator, PoolId::new(PoolKind::Tag));
        Self(Arc::new(Inner { open, state: Mutex::new(state) }))
    }

    /// An empty tag whose blocks are backed by host pages, at device addresses. Work on them gives the same
    /// results but is many times slower, so this suits data that each step touches once.
    ///
    /// The host pages count against neither the cap nor the setting `spill`, and a sleep leaves them mapped.
    /// The tag's [fixed pools](crate::FixedPool::under) stay on the device.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] if the device has no host pages.
    pub fn on_host(allocator: &Allocator<B>) -> Result<Self> {
        let tag = Self::new(allocator);
        tag.check_host_pages()?;
        tag.pages().set_on_host(true).map(|()| tag)
    }

    /// Where the tag's new blocks are placed.
    pub fn location(&self) -> Location {
        if self.pages().are_on_host().unwrap_or(false) { Location::Host } else { Location::Device }
    }

    /// As [`Allocator::allocate`]. This fails while the tag is asleep.
    pub fn allocate(&self, len: usize, stream: &Stream<B>) -> Result<Allocation<B>> {
        self.0.open.pool.allocate(len, UNIT, stream)
    }

    /// Whether it was put to sleep, and not woken since.
    pub fn is_asleep(&self) -> bool {
        self.state().is_ok_and(|state| state.is_asleep)
    }

    /// The bytes of the device pages of the tag and its [fixed pools](crate::FixedPool::under). A sleep
    /// releases this much. While the tag is asleep, this is the most that a wake needs.
    pub fn page_bytes(&self) -> usize {
        self.pages().bytes().unwrap_or(0)
    }

    /// Whether it has host memory for saved bytes, but no block to save. This never waits for a sleep. Not a stable
    /// interface.
    #[doc(hidden)]
    pub fn has_only_a_saved_copy(&self) -> bool {
        self.0.state.try_lock().is_ok_and(|state| state.saved.has_a_buffer()) && self.is_empty()
    }

    /// Whether it has no page that a block lies in, or that a graph may use.
    fn is_empty(&self) -> bool {
        self.pages().in_use().is_ok_and(|in_use| in_use.is_empty())
    }

    pub(super) fn allocator(&self) -> &Allocator<B> {
        &self.0.open.allocator
    }

    /// Forbids a sleep or a move while the result lives, and makes [`Allocator::bring_home`] skip the tag.
    /// Use this while something depends on the tag's physical pages, such as a network card that has
    /// registered them. The error of a refused call quotes `reason`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidArgument`] if it is asleep.
    pub fn keep_awake(&self, reason: &str) -> Result<KeepAwake> {
        let (state, reason) = (self.state()?, Arc::from(reason));
        if state.is_asleep {
            return Err(Error::invalid("the tag is asleep: wake it first"));
        }
        self.pages().keep_awake(&reason).map(|()| KeepAwake(reason))
    }

    fn state(&self) -> Result<MutexGuard<'_, State<B>>> {
        self.device().process().check()?;
        lock(&self.0.state)
    }

    /// Returns the error that would refuse a sleep at present, if any. Not a stable interface.
    #[doc(hidden)]
    pub fn check_can_sleep(&self) -> Result<()> {
        self.state().and_then(|_state| self.refusal("sleep"))
    }

    fn refusal(&self, verb: &str) -> Result<()> {
        let device = self.device();
        if !device.capabilities().virtual_memory {
            let message = format!("{device} lacks the capability `virtual_memory`, to {verb}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.pages().check_can_change(verb)?;
        self.check_no_capture(verb)
    }

    /// Freezes the tag, waits for the device, and runs `change`. A frozen tag serves no request, and only
    /// `change` adds or removes its pages. The tag stays frozen on success, and is awake again after an
    /// error.
    fn freeze(&self, verb: &str, change: impl FnOnce() -> Result<()>) -> Result<()> {
        let pages = self.pages();
        pages.set_phase(Phase::Frozen)?;
        // Check again, since an importer may have mapped a block just before the freeze.
        let result = pages
            .check_can_change(verb)
            .and_then(|()| self.allocator().synchronize())
            .and_then(|()| change());
        if result.is_err() {
            pages.set_phase(Phase::Awake)?;
        }
        result
    }

    fn check_host_pages(&self) -> Result<()> {
        self.engine().settings.check_host_pages(self.device(), "a host tag")
    }

    fn engine(&self) -> &Engine<B> {
        &self.0.open.pool.engine
    }

    fn check_no_capture(&self, verb: &str) -> Result<()> {
        let refusal = || Error::invalid(format!("cannot {verb} while a graph is being captured"));
        self.engine().guard.enter_outside_captures().map(drop).ok_or_else(refusal)
    }

    fn pages(&self) -> TagPages<'_, B> {
        self.engine().pages_of(self.id())
    }
}

impl<B: AllocatorBackend + CopyBackend> Tag<B> {
    /// Waits for all work on the device, and gives the tag's pages back to the driver. A second
    /// sleep keeps what the first saved.
    ///
    /// The host memory for the saved bytes is kept after the wake, since pinning is slow. A later sleep that
    /// saves fewer bytes frees the surplus. A [drain](MemoryResource::drain) of the tag frees all of it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] if the device has no virtual memory. [`ErrorKind::InvalidArgument`] during
    /// a capture, while the tag is [kept awake](Self::keep_awake), or while another process maps one of its
    /// blocks.
    ///
    /// The tag stays awake after an error, with one exception. If the driver fails once pages have begun to go, the
    /// tag is asleep, and another sleep releases the rest.
    ///
    /// # Safety
    ///
    /// From this call until a wake has succeeded, nothing reads or writes the tag's blocks, or blocks that a
    /// pool has cut from them. The call itself waits for the work that was queued earlier.
    pub unsafe fn sleep(&self, contents: Contents) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.sleep_discarding(contents, &[]) }
    }

    /// As [`sleep`](Self::sleep), but the blocks that start at `discarded` are not saved, such as
    /// weights that will be loaded anew. An address that starts no block of the tag has no effect.
    ///
    /// # Safety
    ///
    /// As for [`sleep`](Self::sleep).
    pub unsafe fn sleep_discarding(&self, contents: Contents, discarded: &[Address]) -> Result<()> {
        let mut state = self.state()?;
        self.refusal("sleep")?;
        let pages = self.pages();
        let _transit = pages.begin_transit();
        if !state.is_asleep {
            let mut marks = Vec::new();
            self.freeze("sleep", || {
                let saved = self.save(&mut state.saved, contents, discarded);
                // After an error the tag is awake again, so no copy may be left to read its pages.
                if !saved.as_ref().is_ok_and(|marks| !marks.is_empty()) {
                    state.saved.finish()?;
                }
                saved.map(|saved| marks = saved)
            })?;
            state.is_asleep = true;
            // Pages go while later ones are being copied. After an error, the release below tries them again.
            let _ = self.release_the_copied(marks);
        }
        state.saved.finish()?;
        pages.set_phase(Phase::Asleep)?;
        // SAFETY: the caller's promise, and the freeze has waited for the device.
        unsafe { self.pages().release() }
    }

    fn release_the_copied(&self, marks: Vec<Mark<B>>) -> Result<()> {
        let all = if marks.is_empty() { Vec::new() } else { self.pages().on_the_device()? };
        let mut rest = &all[..];
        for (end, fence) in marks {
            fence.wait()?;
            let copied = rest.split_off(..rest.partition_point(|page| page.end <= end));
            // SAFETY: the tag is frozen, and the only work on these pages was their copy.
            unsafe { self.pages().release_some(copied.unwrap_or_default()) }?;
        }
        Ok(())
    }

    fn save(
        &self,
        saved: &mut Saved<B>,
        contents: Contents,
        discarded: &[Address],
    ) -> Result<Vec<Mark<B>>> {
        let in_use = self.pages().in_use()?;
        let mut runs = match contents {
            Contents::Save => in_use.clone(),
            Contents::Drop => RangeSet::new(),
        };
        for &address in discarded {
            if let Some(block) = owner_of(address).filter(|block| block.base == address) {
                runs.remove(address.0 as usize..address.0 as usize + block_size(block.len));
            }
        }
        runs.extend(self.pages().sent_blocks()?.intersection(&in_use));
        // SAFETY: the pages of a frozen tag stay mapped.
        unsafe { saved.save(self.device(), runs.into_iter().collect()) }
    }

    /// Maps pages for the tag's blocks again, and restores the saved bytes. Any stream can use the blocks
    /// once this returns. A wake of a tag that is awake does nothing.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::OutOfMemory`] if there is no room. After any error the whole tag is asleep and keeps its
    /// saved bytes, so the wake can be tried again.
    pub fn wake(&self) -> Result<()> {
        let mut state = self.state()?;
        if !state.is_asleep {
            return Ok(());
        }
        self.check_no_capture("wake")?;
        let pages = self.pages();
        // A sleep or a wake that has failed may have left copies queued, and the tag frozen.
        state.saved.finish()?;
        pages.set_phase(Phase::Asleep)?;
        state.saved.begin(self.device())?;
        let saved = &state.saved;
        // SAFETY: the runs were just mapped, and stay so while the tag is frozen.
        let restore = |runs: &[std::ops::Range<usize>]| unsafe { saved.restore(runs) };
        let settle = || saved.wait().or_else(|_| self.device().synchronize());
        pages.refill(restore, settle)?;
        if let Err(error) = state.saved.finish() {
            // A copy may still be queued, so release the pages only after the device has finished.
            if self.allocator().synchronize().is_ok() {
                pages.set_phase(Phase::Asleep)?;
                // SAFETY: the device was synchronised, and the user keeps work off a sleeping tag.
                let _ = unsafe { pages.release() };
            }
            return Err(error);
        }
        state.is_asleep = false;
        pages.set_phase(Phase::Awake)
    }

    /// Waits for all work on the device, and moves the tag to the [host](Self::on_host) or back. The blocks
    /// keep their addresses and contents. Later blocks are placed at `location` too.
    ///
    /// # Errors
    ///
    /// The errors of a [sleep](Self::sleep), and [`ErrorKind::InvalidArgument`] while the tag is asleep.
    /// [`ErrorKind::OutOfMemory`] if not all blocks fit, in which case none has moved. After a driver's error
    /// no byte is lost, and the call can be repeated. If the error says that a page has no mapping, you must
    /// repeat the call.
    ///
    /// # Safety
    ///
    /// During the call, nothing allocates under the tag, and no work is queued on its blocks or on blocks
    /// that a pool has cut from them.
    pub unsafe fn move_to(&self, location: Location) -> Result<()> {
        let (state, pages) = (self.state()?, self.pages());
        let to_host = location != Location::Device;
        if to_host {
            self.check_host_pages()?;
        }
        if state.is_asleep {
            return Err(Error::invalid("the tag cannot move while it is asleep: wake it first"));
        }
        self.refusal("move")?;
        let _transit = if to_host { Some(pages.begin_transit()) } else { None };
        // SAFETY: the caller's promise, and the freeze has waited for the device.
        self.freeze("move", || unsafe { pages.move_to(to_host) })?;
        pages.set_phase(Phase::Awake)
    }
}

// SAFETY: as for the allocator, whose engine the tag uses. The caller of `sleep` keeps work off its blocks.
unsafe impl<B: AllocatorBackend> MemoryResource<B> for Tag<B> {
    fn id(&self) -> ResourceId {
        self.0.open.pool.id.id
    }

    fn device(&self) -> &Device<B> {
        self.0.open.allocator.device()
    }

    fn kind(&self) -> MemoryKind {
        self.0.open.allocator.kind()
    }

    fn allocate_raw(&self, len: usize, alignment: usize, stream: &Stream<B>) -> Result<Address> {
        self.0.open.pool.allocate_raw(len, alignment, stream)
    }

    unsafe fn deallocate_raw(
        &self,
        address: Address,
        len: usize,
        _alignment: usize,
        stream: &Stream<B>,
    ) -> Result<()> {
        self.0.open.pool.deallocate_raw(address, len, stream)
    }

    /// Frees the host buffer for the saved bytes, unless the tag is asleep and has a block. The tag's idle pages are released
    /// by a trim of the allocator.
    fn drain(&self) -> Result<()> {
        let mut state = self.state()?;
        let guard = self.engine().guard.with_waits(Some(true));
        if state.saved.has_a_buffer()
            && (!state.is_asleep || self.is_empty())
            && let Some(_permit) = guard.enter_to_wait(Wait::WholeDevice)
        {
            state.saved = Saved::new();
        }
        Ok(())
    }
}

impl<B: AllocatorBackend> Clone for Tag<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B: AllocatorBackend> fmt::Debug for Tag<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tag({:?} on {})", self.id(), self.device())
    }
}
