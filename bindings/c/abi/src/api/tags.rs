//! Tags that sleep and wake, or live on the host.

use std::ffi::{c_char, c_void};

use pageloom::hal::Location;
use pageloom::{Address, Contents, Error};

use super::forward::forward;
use super::status::{guard, known_flags, pageloom_status, place, text};
use crate::state::process::check_process;
use crate::state::process::say;
use crate::state::tags::{self, Scope};

/// A flag of `pageloom_choose_tag`: sets the process's tag, which applies to each thread that has not
/// chosen a tag of its own.
pub const PAGELOOM_ALL_THREADS: u32 = 0x0000801;
/// A flag of `pageloom_choose_tag`: a fixed pool that is made under the tag sleeps with it.
pub const PAGELOOM_WITH_FIXED_POOLS: u32 = 0x0001002;
/// A flag of `pageloom_choose_tag` and `pageloom_move_tag`: the tag lives on the host. Its blocks have
/// device addresses, and are backed by host pages. Work on them gives the same results, but is many times
/// slower.
pub const PAGELOOM_ON_HOST: u32 = 0x0002004;
/// A flag of `pageloom_sleep`: the contents are not saved, and are unspecified after the wake.
pub const PAGELOOM_DROP_CONTENTS: u32 = 0x0004001;
/// A flag of `pageloom_sleep`: a tag that holds nothing is not reported on standard error.
pub const PAGELOOM_MAY_BE_EMPTY: u32 = 0x0008002;
/// A flag of `pageloom_wake`: frees the host memory that held the saved contents. By default that memory
/// is kept for the next sleep.
pub const PAGELOOM_FREE_SAVED: u32 = 0x0010001;
/// A flag of `pageloom_move_tag` and `pageloom_bring_home_with`: the caller has made sure that no other
/// thread uses the memory during the call.
pub const PAGELOOM_OTHER_THREADS_IDLE: u32 = 0x1000000;
/// A result of `pageloom_tag_flags`: a tag is in force.
pub const PAGELOOM_TAGGED: u32 = 0x2000000;

/// Sets this thread's tag. From now on, the blocks that the thread allocates from `PAGELOOM_ALLOCATOR`
/// are under the tag `name`. If `name` is null, the thread uses the process's tag, if there is one.
///
/// Blocks that the thread allocates from other pools are not under the tag. Unless such a pool is a
/// `PAGELOOM_POOL_FIXED` or `PAGELOOM_POOL_FIXED_AWAKE`, or has `PAGELOOM_OUTSIDE_TAGS`, a live block of
/// its device memory prevents the tag from sleeping.
///
/// # Safety
///
/// `name` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_set_tag(name: *const c_char) -> pageloom_status {
    forward!(pageloom_set_tag(name));
    guard(|| {
        // SAFETY: the caller's promise.
        let name = if name.is_null() { None } else { Some(unsafe { text(name, "name") }?) };
        tags::choose(name, false, false, Scope::Thread)
    })
}

/// As `pageloom_set_tag`, with the flags `PAGELOOM_ALL_THREADS`, `PAGELOOM_WITH_FIXED_POOLS` and
/// `PAGELOOM_ON_HOST`. Here a null `name` means no tag: the thread does not use the process's tag either.
///
/// With `PAGELOOM_ON_HOST`, a new tag lives on the host until it is moved. That flag is refused for a tag
/// that began on the device and currently lives there.
///
/// # Safety
///
/// `name` is null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_choose_tag(name: *const c_char, flags: u32) -> pageloom_status {
    forward!(pageloom_choose_tag(name, flags));
    guard(|| {
        known_flags(flags, PAGELOOM_ALL_THREADS | PAGELOOM_WITH_FIXED_POOLS | PAGELOOM_ON_HOST)?;
        // SAFETY: the caller's promise.
        let name = if name.is_null() { None } else { Some(unsafe { text(name, "name") }?) };
        let scope =
            if flags & PAGELOOM_ALL_THREADS == 0 { Scope::ThreadAlone } else { Scope::Process };
        tags::choose(
            name,
            flags & PAGELOOM_WITH_FIXED_POOLS != 0,
            flags & PAGELOOM_ON_HOST != 0,
            scope,
        )
    })
}

/// Sets a callback that runs before each use of this thread's tag. `choose` can then select the tag of
/// the task that is running on the thread. Null removes the callback.
///
/// # Safety
///
/// `choose` can be called on this thread until it is replaced. Of this library's functions it calls only
/// `pageloom_set_tag` and `pageloom_choose_tag`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_set_tag_chooser(choose: pageloom_choose_fn) -> pageloom_status {
    forward!(pageloom_set_tag_chooser(choose));
    guard(|| check_process().map(|()| tags::set_chooser(choose)))
}

/// Chooses the calling thread's tag.
pub type pageloom_choose_fn = Option<unsafe extern "C" fn()>;

/// Writes the flags that apply to this thread's next block or pool: `PAGELOOM_TAGGED` if a tag is in
/// force, and `PAGELOOM_WITH_FIXED_POOLS` if a new fixed pool would sleep with that tag.
///
/// # Safety
///
/// `flags` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_tag_flags(flags: *mut u32) -> pageloom_status {
    forward!(pageloom_tag_flags(flags));
    guard(|| {
        let in_force = match tags::current() {
            None => 0,
            Some(tag) if tag.takes_pools => PAGELOOM_TAGGED | PAGELOOM_WITH_FIXED_POOLS,
            Some(_) => PAGELOOM_TAGGED,
        };
        // SAFETY: the caller's promise.
        unsafe { place(flags, "flags") }?.write(in_force);
        Ok(())
    })
}

/// Writes the size of a tag's device pages, summed over all devices. For a tag that is awake, this is
/// what a sleep releases. For a tag that is asleep, this is the most that a wake allocates.
///
/// # Safety
///
/// `name` is a C string, and `bytes` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_tag_bytes(
    name: *const c_char,
    bytes: *mut usize,
) -> pageloom_status {
    forward!(pageloom_tag_bytes(name, bytes));
    guard(|| {
        // SAFETY: the caller's promise.
        let (name, bytes) = unsafe { (text(name, "name")?, place(bytes, "bytes")?) };
        tags::with_name(name, |tag| Ok(_ = bytes.write(tag.page_bytes())))
    })
}

/// Puts a tag to sleep: waits for the work on its devices, saves its contents to host memory, and
/// releases its pages to the driver. Its blocks keep their addresses and can be freed. The flags are
/// `PAGELOOM_DROP_CONTENTS` and `PAGELOOM_MAY_BE_EMPTY`.
///
/// # Safety
///
/// `name` is a C string. Nothing touches the tag's blocks until a wake has succeeded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_sleep(name: *const c_char, flags: u32) -> pageloom_status {
    forward!(pageloom_sleep(name, flags));
    // SAFETY: the caller's promise.
    unsafe { pageloom_sleep_discarding(name, flags, std::ptr::null(), 0) }
}

/// As `pageloom_sleep`, but does not save the blocks whose addresses are in `discarded`, an array of
/// `count` pointers. A pointer that is not the start of one of the tag's blocks is ignored.
///
/// # Safety
///
/// As for `pageloom_sleep`, and `count` pointers can be read at `discarded`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_sleep_discarding(
    name: *const c_char,
    flags: u32,
    discarded: *const *mut c_void,
    count: usize,
) -> pageloom_status {
    forward!(pageloom_sleep_discarding(name, flags, discarded, count));
    guard(|| {
        known_flags(flags, PAGELOOM_DROP_CONTENTS | PAGELOOM_MAY_BE_EMPTY)?;
        if discarded.is_null() && count > 0 {
            return Err(Error::invalid("the argument `discarded` is null"));
        }
        let contents =
            if flags & PAGELOOM_DROP_CONTENTS == 0 { Contents::Save } else { Contents::Drop };
        // SAFETY: the caller's promise.
        let (name, discarded): (_, Vec<_>) = unsafe {
            (text(name, "name")?, (0..count).map(|at| Address(*discarded.add(at) as u64)).collect())
        };
        tags::with_name(name, |tag| {
            if flags & PAGELOOM_MAY_BE_EMPTY == 0 && tag.page_bytes() == 0 {
                say(format_args!("the sleep of {name:?} frees nothing: the tag holds no memory"));
            }
            // SAFETY: the caller's promise.
            unsafe { tag.sleep(contents, &discarded) }
        })
    })
}

/// Wakes a tag: maps pages for its blocks again, and restores the saved contents. After a failure the tag
/// is still asleep, and keeps its saved contents. `flags` is 0 or `PAGELOOM_FREE_SAVED`.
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

/// Waits for the work on a tag's devices, and moves the tag to device memory or, with `PAGELOOM_ON_HOST`,
/// to host memory. Its blocks keep their addresses and contents, and its later blocks are allocated in
/// the new location. Its fixed pools stay on the device. If a device lacks room for all of the tag's
/// blocks on it, none of those blocks moves.
///
/// A write during the move would be lost. So the call fails while another thread that has allocated under
/// the tag is running, unless `flags` has `PAGELOOM_OTHER_THREADS_IDLE`.
///
/// A driver error loses no data, and the call can be repeated. If the error says that a page has no
/// mapping, the call must be repeated.
///
/// # Safety
///
/// `name` is a C string. During the call nothing allocates under the tag, or queues work on its blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pageloom_move_tag(name: *const c_char, flags: u32) -> pageloom_status {
    forward!(pageloom_move_tag(name, flags));
    guard(|| {
        known_flags(flags, PAGELOOM_ON_HOST | PAGELOOM_OTHER_THREADS_IDLE)?;
        let location =
            if flags & PAGELOOM_ON_HOST == 0 { Location::Device } else { Location::Host };
        // SAFETY: the caller's promise.
        tags::with_name(unsafe { text(name, "name") }?, |tag| {
            if flags & PAGELOOM_OTHER_THREADS_IDLE == 0 && tag.threads.have_another() {
                return Err(Error::invalid(
                    "cannot move: another thread has allocated under the tag, and may be using its \
                     blocks. End that thread, or keep it idle and pass other_threads_idle=True \
                     (C: PAGELOOM_OTHER_THREADS_IDLE)",
                ));
            }
            // SAFETY: the caller's promise.
            unsafe { tag.move_to(location) }
        })
    })
}

/// Frees the pinned host memory that the awake tags keep for their next sleep.
#[unsafe(no_mangle)]
pub extern "C" fn pageloom_free_saved() -> pageloom_status {
    forward!(pageloom_free_saved());
    guard(|| check_process().and_then(|()| tags::free_saved(|_| true)))
}
