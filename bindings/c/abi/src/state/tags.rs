//! Tags, by name. Each has a part on every device that was used under it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use pageloom::resource::{MemoryResource, ResourceId};
use pageloom::{Allocator, Contents, Error, Result, Tag};

use super::process::{check_process, lock};

/// The parts of one name, in order of device. A name stays known as long as the process lives.
#[derive(Default)]
pub(crate) struct Named(Mutex<Vec<(c_int, Tag)>>);

static TAGS: Mutex<BTreeMap<String, &'static Named>> = Mutex::new(BTreeMap::new());
/// Spares most programs a look at `CURRENT`.
static ANY: AtomicBool = AtomicBool::new(false);

thread_local! {
    static CURRENT: Cell<Option<&'static Named>> = const { Cell::new(None) };
}

#[inline]
pub(crate) fn current() -> Option<&'static Named> {
    if ANY.load(Ordering::Relaxed) { CURRENT.get() } else { None }
}

/// The tag that has the id `pool`.
pub(crate) fn with_id(pool: ResourceId) -> Option<Tag> {
    lock(&TAGS).values().flat_map(|named| named.parts()).find(|tag| tag.id() == pool)
}

impl Named {
    pub(crate) fn on(&self, number: c_int, allocator: &Allocator) -> Tag {
        let mut parts = lock(&self.0);
        let index = parts.binary_search_by_key(&number, |(device, _)| *device);
        if let Err(index) = index {
            parts.reserve_exact(1);
            parts.insert(index, (number, Tag::new(allocator)));
        }
        parts[index.unwrap_or_else(|index| index)].1.clone()
    }

    fn parts(&self) -> Vec<Tag> {
        lock(&self.0).iter().map(|(_, tag)| tag.clone()).collect()
    }

    /// Takes a step on every device. If one fails, it undoes those that changed another's state.
    fn everywhere(
        &self,
        step: impl Fn(&Tag) -> Result<()>,
        undo: impl Fn(&Tag) -> Result<()>,
    ) -> Result<()> {
        let (parts, mut changed) = (self.parts(), Vec::new());
        for tag in &parts {
            let was_asleep = tag.is_asleep();
            step(tag).inspect_err(|_| changed.drain(..).for_each(|tag| drop(undo(tag))))?;
            changed.extend((tag.is_asleep() != was_asleep).then_some(tag));
        }
        Ok(())
    }

    /// # Safety
    ///
    /// Nothing touches the tag's blocks until a wake has succeeded.
    pub(crate) unsafe fn sleep(&self, contents: Contents) -> Result<()> {
        // What one device has dropped cannot be brought back when the next refuses.
        self.parts().iter().try_for_each(Tag::check_can_sleep)?;
        // SAFETY: the caller's promise.
        self.everywhere(|tag| unsafe { tag.sleep(contents) }, Tag::wake)
    }

    pub(crate) fn wake(&self, frees_saved: bool) -> Result<()> {
        // SAFETY: that part was asleep, so its user keeps off it until a wake succeeds.
        self.everywhere(Tag::wake, |tag| unsafe { tag.sleep(Contents::Save) })?;
        self.parts().iter().filter(|_| frees_saved).try_for_each(Tag::drain)
    }
}

pub(crate) fn set_current(name: Option<&str>) -> Result<()> {
    check_process()?;
    let new = || &*Box::leak(Box::default());
    CURRENT.set(name.map(|name| *lock(&TAGS).entry(name.into()).or_insert_with(new)));
    ANY.store(true, Ordering::Relaxed);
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
