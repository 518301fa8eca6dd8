//! Tags, by name. Each has a part on every device that was used under it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use pageloom::resource::{MemoryResource, ResourceId};
use pageloom::{Contents, Error, Result, Tag};

use crate::api::forward::forward;
use crate::api::status::{guard, known_flags, pageloom_status, text};
use crate::state::devices::{Slot, check_process, lock};

/// A flag of `pageloom_sleep`: the contents are not saved, and are unspecified after the wake.
pub const PAGELOOM_DROP_CONTENTS: u32 = 1;
/// A flag of `pageloom_wake`: the host memory that was saved to is freed, not kept for next time.
pub const PAGELOOM_FREE_SAVED: u32 = 1;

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
    pub(crate) fn on(&self, slot: &Slot) -> Tag {
        let mut parts = lock(&self.0);
        let index = parts.binary_search_by_key(&slot.number, |(device, _)| *device);
        if let Err(index) = index {
            parts.reserve_exact(1);
            parts.insert(index, (slot.number, Tag::new(&slot.allocator)));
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
}

/// # Safety
///
/// `name` is null or a C string.
unsafe fn with_tag(name: *const c_char, action: impl FnOnce(&Named) -> Result<()>) -> Result<()> {
    // SAFETY: the caller's promise.
    let name = unsafe { text(name, "name") }?;
    check_process()?;
    let tags = lock(&TAGS);
    let Some(&named) = tags.get(name) else {
        let known: Vec<_> = tags.keys().collect();
        return Err(Error::invalid(format!(
            "there is no tag {name:?}: the known ones are {known:?}"
        )));
    };
    drop(tags);
    action(named).map_err(|error| error.context(format_args!("tag {name:?}")))
}

/// From now on, what this thread allocates from a device's own allocator is under the tag `name`,
/// or under none if that is null. A block of any other pool but a fixed one keeps the tag awake.
///
/// # Safety
///
/// `name` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_set_tag(name: *const c_char) -> pageloom_status {
    forward!(pageloom_set_tag(name));
    guard(|| {
        // SAFETY: the caller's promise.
        let name = (!name.is_null()).then(|| unsafe { text(name, "name") }).transpose()?;
        check_process()?;
        let new = || &*Box::leak(Box::default());
        CURRENT.set(name.map(|name| *lock(&TAGS).entry(name.into()).or_insert_with(new)));
        ANY.store(true, Ordering::Relaxed);
        Ok(())
    })
}

/// Waits for the devices' work, and gives the pages of a tag back to the driver. Its blocks keep
/// their addresses and can be freed. `flags` is 0, which
/// saves the contents to host memory, or `PAGELOOM_DROP_CONTENTS`.
///
/// # Safety
///
/// `name` is a C string. Nothing touches the tag's blocks until a wake has succeeded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_sleep(name: *const c_char, flags: u32) -> pageloom_status {
    forward!(pageloom_sleep(name, flags));
    guard(|| {
        let drops = known_flags(flags, PAGELOOM_DROP_CONTENTS)? != 0;
        let contents = if drops { Contents::Drop } else { Contents::Save };
        let sleep = |named: &Named| {
            // What one device has dropped cannot be brought back when the next refuses.
            named.parts().iter().try_for_each(Tag::check_can_sleep)?;
            // SAFETY: the caller's promise.
            named.everywhere(|tag| unsafe { tag.sleep(contents) }, Tag::wake)
        };
        // SAFETY: the caller's promise.
        unsafe { with_tag(name, sleep) }
    })
}

/// Puts pages behind the blocks of a tag again, and restores what was saved. If it fails, the tag
/// is asleep and has what it saved. `flags` is 0 or `PAGELOOM_FREE_SAVED`.
///
/// # Safety
///
/// `name` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_wake(name: *const c_char, flags: u32) -> pageloom_status {
    forward!(pageloom_wake(name, flags));
    guard(|| {
        let frees = known_flags(flags, PAGELOOM_FREE_SAVED)? != 0;
        let wake = |named: &Named| {
            // SAFETY: that part was asleep, and the caller keeps off it until a wake succeeds.
            named.everywhere(Tag::wake, |tag| unsafe { tag.sleep(Contents::Save) })?;
            named.parts().iter().filter(|_| frees).try_for_each(Tag::drain)
        };
        // SAFETY: the caller's promise.
        unsafe { with_tag(name, wake) }
    })
}
