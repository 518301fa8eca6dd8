//! Tags, by name. A named tag has one part, a `Tag`, for each device that it was used on.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError, RwLock};

use pageloom::hal::Location;
use pageloom::resource::{MemoryResource, ResourceId};
use pageloom::{Address, Allocator, Contents, Error, Result, Tag};

use super::process::{check_process, lock};
use super::threads::Threads;

/// The parts of one name, in order of device. A name stays known as long as the process lives.
#[derive(Default)]
pub(crate) struct Named {
    parts: Mutex<Parts>,
    /// The threads that have allocated under the name.
    pub threads: Threads,
}

#[derive(Default)]
struct Parts {
    tags: Vec<(c_int, Tag)>,
    /// Where a new part lives.
    location: Location,
    began_on_host: bool,
}

static TAGS: Mutex<BTreeMap<String, &'static Named>> = Mutex::new(BTreeMap::new());
/// The tag of the threads that have chosen none.
static OF_THE_PROCESS: RwLock<Option<InForce>> = RwLock::new(None);
/// These two flags let most programs skip reading `OF_THIS_THREAD` and `OF_THE_PROCESS`.
static ANY: AtomicBool = AtomicBool::new(false);
static PROCESS_HAS_ONE: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// `Some(None)` on a thread that has chosen to do without the process's tag.
    static OF_THIS_THREAD: Cell<Option<Option<InForce>>> = const { Cell::new(None) };
    /// Called before each use of this thread's tag. It may change the tag.
    static CHOOSER: Cell<Option<unsafe extern "C" fn()>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
pub(crate) struct InForce {
    pub named: &'static Named,
    /// New fixed pools sleep with the tag.
    pub takes_pools: bool,
}

/// Which threads a choice of tag applies to.
#[derive(Clone, Copy)]
pub(crate) enum Scope {
    /// This thread. If it chooses no tag, it uses the process's tag.
    Thread,
    /// This thread. If it chooses no tag, it has none.
    ThreadAlone,
    /// Every thread that has made no choice of its own.
    Process,
}

pub(crate) fn set_chooser(choose: Option<unsafe extern "C" fn()>) {
    ANY.fetch_or(choose.is_some(), Ordering::Relaxed);
    CHOOSER.set(choose);
}

#[inline]
pub(crate) fn current() -> Option<InForce> {
    if !ANY.load(Ordering::Relaxed) {
        return None;
    }
    if let Some(choose) = CHOOSER.get() {
        // SAFETY: the promise that came with the function.
        unsafe { choose() };
    }
    OF_THIS_THREAD.get().unwrap_or_else(|| {
        if !PROCESS_HAS_ONE.load(Ordering::Acquire) {
            return None;
        }
        *OF_THE_PROCESS.read().unwrap_or_else(PoisonError::into_inner)
    })
}

/// The tag that a new fixed pool of this thread sleeps with, if any.
pub(crate) fn for_a_new_pool(number: c_int, allocator: &Allocator) -> Result<Option<Tag>> {
    match current() {
        Some(tag) if tag.takes_pools => tag.named.on(number, allocator).map(Some),
        _ => Ok(None),
    }
}

/// The tag that has the id `pool`.
pub(crate) fn with_id(pool: ResourceId) -> Option<Tag> {
    lock(&TAGS).values().flat_map(|named| named.parts()).find(|tag| tag.id() == pool)
}

/// Frees the host memory that each `wanted` tag keeps for its next sleep.
pub(crate) fn free_saved(wanted: impl Fn(&Tag) -> bool) -> Result<()> {
    let all: Vec<_> = lock(&TAGS).values().flat_map(|named| named.parts()).collect();
    all.iter().filter(|tag| wanted(tag)).try_for_each(Tag::drain)
}

pub(crate) fn name_of(id: ResourceId) -> Option<String> {
    let has_it = |named: &Named| named.parts().iter().any(|tag| tag.id() == id);
    lock(&TAGS).iter().find(|(_, named)| has_it(named)).map(|(name, _)| name.clone())
}

impl Named {
    pub(crate) fn on(&self, number: c_int, allocator: &Allocator) -> Result<Tag> {
        let Parts { tags, location, .. } = &mut *lock(&self.parts);
        let index = tags.binary_search_by_key(&number, |(device, _)| *device);
        if let Err(index) = index {
            let tag = match location {
                Location::Host => Tag::on_host(allocator)?,
                _ => Tag::new(allocator),
            };
            tags.reserve_exact(1);
            tags.insert(index, (number, tag));
        }
        Ok(tags[index.unwrap_or_else(|index| index)].1.clone())
    }

    fn parts(&self) -> Vec<Tag> {
        lock(&self.parts).tags.iter().map(|(_, tag)| tag.clone()).collect()
    }

    fn begin_on_host(&self, name: &str) -> Result<()> {
        let mut parts = lock(&self.parts);
        // If the tag has moved to the device since it began, it stays there.
        if parts.began_on_host {
            return Ok(());
        }
        if parts.location != Location::Host && !parts.tags.is_empty() {
            return Err(Error::invalid(format!(
                "the tag {name:?} lives on the device: move it to the host, or use another name"
            )));
        }
        (parts.location, parts.began_on_host) = (Location::Host, true);
        Ok(())
    }

    /// # Safety
    ///
    /// As for `Tag::move_to`, on each device.
    pub(crate) unsafe fn move_to(&self, location: Location) -> Result<()> {
        // SAFETY: the caller's promise.
        self.parts().iter().try_for_each(|tag| unsafe { tag.move_to(location) })?;
        lock(&self.parts).location = location;
        Ok(())
    }

    pub(crate) fn page_bytes(&self) -> usize {
        self.parts().iter().map(Tag::page_bytes).sum()
    }

    /// Runs `step` on each device's part. If a step fails, runs `undo` on the parts whose sleep state has
    /// changed.
    fn everywhere(
        &self,
        step: impl Fn(&Tag) -> Result<()>,
        undo: impl Fn(&Tag) -> Result<()>,
    ) -> Result<()> {
        let (parts, mut changed) = (self.parts(), Vec::new());
        for tag in &parts {
            let was_asleep = tag.is_asleep();
            if let Err(error) = step(tag) {
                for tag in changed {
                    let _ = undo(tag);
                }
                return Err(error);
            }
            if tag.is_asleep() != was_asleep {
                changed.push(tag);
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// Nothing touches the tag's blocks until a wake has succeeded.
    pub(crate) unsafe fn sleep(&self, contents: Contents, discarded: &[Address]) -> Result<()> {
        // Check all devices first: contents that one device has dropped cannot be restored if the next
        // fails.
        self.parts().iter().try_for_each(Tag::check_can_sleep)?;
        // This sleep may pin more memory, so the copies of deleted models go first.
        free_saved(Tag::has_only_a_saved_copy)?;
        // SAFETY: the caller's promise.
        self.everywhere(|tag| unsafe { tag.sleep_discarding(contents, discarded) }, Tag::wake)
    }

    pub(crate) fn wake(&self, frees_saved: bool) -> Result<()> {
        // SAFETY: the part was asleep, so the caller does not touch it until a wake succeeds.
        self.everywhere(Tag::wake, |tag| unsafe { tag.sleep(Contents::Save) })?;
        if frees_saved {
            self.parts().iter().try_for_each(Tag::drain)?;
        }
        Ok(())
    }
}

pub(crate) fn choose(
    name: Option<&str>,
    takes_pools: bool,
    on_host: bool,
    scope: Scope,
) -> Result<()> {
    check_process()?;
    let new = || &*Box::leak(Box::default());
    let named = name.map(|name| *lock(&TAGS).entry(name.into()).or_insert_with(new));
    match name.zip(named) {
        Some((name, named)) if on_host => named.begin_on_host(name)?,
        None if on_host => return Err(Error::invalid("a tag that lives on the host needs a name")),
        _ => {}
    }
    let tag = named.map(|named| InForce { named, takes_pools });
    ANY.store(true, Ordering::Relaxed);
    match scope {
        Scope::Thread => OF_THIS_THREAD.set(tag.map(Some)),
        Scope::ThreadAlone => OF_THIS_THREAD.set(Some(tag)),
        Scope::Process => {
            let mut of_the_process = OF_THE_PROCESS.write().unwrap_or_else(PoisonError::into_inner);
            *of_the_process = tag;
            PROCESS_HAS_ONE.store(tag.is_some(), Ordering::Release);
        }
    }
    Ok(())
}

pub(crate) fn with_name(name: &str, action: impl FnOnce(&Named) -> Result<()>) -> Result<()> {
    check_process()?;
    let tags = lock(&TAGS);
    let unknown = || format!("there is no tag {name:?}: the known ones are {:?}", tags.keys());
    let named = *tags.get(name).ok_or_else(|| Error::invalid(unknown()))?;
    drop(tags);
    action(named).map_err(|error| error.context(format_args!("tag {name:?}")))
}
