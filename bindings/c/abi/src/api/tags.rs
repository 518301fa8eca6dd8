//! Tags that sleep and wake.

use std::ffi::c_char;

use pageloom::Contents;

use super::forward::forward;
use super::status::{guard, known_flags, pageloom_status, text};
use crate::state::tags;

/// A flag of `pageloom_sleep`: the contents are not saved, and are unspecified after the wake.
pub const PAGELOOM_DROP_CONTENTS: u32 = 1;
/// A flag of `pageloom_wake`: the host memory that was saved to is freed, not kept for next time.
pub const PAGELOOM_FREE_SAVED: u32 = 1;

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
        tags::set_current(name)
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
        // SAFETY: the caller's promise.
        unsafe { tags::with_name(text(name, "name")?, |tag| tag.sleep(contents)) }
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
        // SAFETY: the caller's promise.
        tags::with_name(unsafe { text(name, "name") }?, |tag| tag.wake(frees))
    })
}
