//! The other copies of this crate in the process.
//!
//! A Rust program, each Rust extension of Python and `libpageloom.so` have a copy each, and Rust has no stable
//! interface through which they could use one allocator. So their shared allocators of a device act as one: they
//! have one cap, they release idle pages for each other, and `owner_of` knows the blocks of all.
//!
//! A program exports no symbols, so each copy marks its `Directory` with an ELF note instead. The `repr(C)` types
//! here are an interface between releases. To change one, change the note's type.

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::{iter, ptr, slice};

use pageloom_hal::{Backend, Device};

use crate::base::{PerProcess, lock_anyway};

/// The sizes of the note's name and of its value, its type, and its name with padding. The value follows: the
/// distance from that value to the directory.
const NOTE_HEAD: [[u8; 4]; 6] =
    [9u32.to_ne_bytes(), 8u32.to_ne_bytes(), 1u32.to_ne_bytes(), *b"Page", *b"loom", [0; 4]];

std::arch::global_asm!(
    ".pushsection .note.pageloom, \"a\", %note",
    ".balign 4",
    ".long 9, 8, 1",
    ".asciz \"Pageloom\"",
    ".balign 4",
    ".hidden {directory}",
    ".quad {directory} - .",
    ".popsection",
    directory = sym DIRECTORY,
);

/// The latest member of this copy. Members are never removed.
#[repr(transparent)]
struct Directory(AtomicPtr<Member>);

static DIRECTORY: Directory = Directory(AtomicPtr::new(ptr::null_mut()));

/// Names a device in every copy: the backend's name, and the device's UUID or else its number.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(crate) struct DeviceKey([u8; 16], [u8; 16]);

/// One copy's shared allocator of one device. It lives as long as the process.
#[repr(C)]
pub(crate) struct Member {
    pub device: DeviceKey,
    /// The device's number in its backend.
    pub index: u32,
    /// A forked child has the members of its parent, which are of no use there.
    pub process: u32,
    pub held_bytes: *const AtomicUsize,
    pub cap_bytes: *const AtomicUsize,
    /// What the two functions take as their first argument.
    pub allocator: *const c_void,
    /// Releases idle pages until that many bytes have gone, or none is left. Returns their bytes.
    pub release: unsafe extern "C" fn(*const c_void, usize) -> usize,
    /// Writes the base and the length of the device's block around an address, if there is one.
    pub find_block: unsafe extern "C" fn(*const c_void, u64, &mut [u64; 2]) -> bool,
    pub next: *const Member,
}

impl DeviceKey {
    pub(crate) fn of<B: Backend>(device: &Device<B>) -> Self {
        let mut name = [0; 16];
        for (place, letter) in name.iter_mut().zip(device.backend().name().bytes()) {
            *place = letter;
        }
        Self(name, device.uuid().unwrap_or(device.index().into()).to_be_bytes())
    }

    pub(crate) fn backend_name(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default().trim_end_matches('\0')
    }
}

/// Lets the other copies find `member`.
///
/// # Safety
///
/// Its pointers stay valid for the rest of the process, and any thread can call its functions.
pub(crate) unsafe fn join(member: Member) {
    // Another copy may call this one at any time from now on, so its object must not be unloaded.
    // SAFETY: the loader fills the description, and opening a loaded object runs no code.
    unsafe {
        let mut object = std::mem::zeroed();
        if libc::dladdr((&raw const DIRECTORY).cast(), &mut object) != 0 {
            libc::dlopen(
                object.dli_fname,
                libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE,
            );
        }
    }
    let member = Box::into_raw(Box::new(member));
    let _ = DIRECTORY.0.fetch_update(Release, Acquire, |latest| {
        // SAFETY: no other thread has the new member until this update succeeds.
        unsafe { (*member).next = latest };
        Some(member)
    });
}

/// The members of the other copies.
pub(crate) fn members() -> impl Iterator<Item = &'static Member> {
    let of_a_copy = |directory: &'static Directory| {
        // SAFETY: a member is complete before it is listed, and is never changed or freed.
        let first = unsafe { directory.0.load(Acquire).as_ref() };
        // SAFETY: as above.
        iter::successors(first, |member| unsafe { member.next.as_ref() })
    };
    other_directories()
        .into_iter()
        .flat_map(of_a_copy)
        .filter(|member| member.process == std::process::id())
}

fn members_on(device: DeviceKey) -> impl Iterator<Item = &'static Member> {
    members().filter(move |member| member.device == device)
}

/// What is left for this copy of the lowest cap on `device`, where its own cap is `own_cap`.
pub(crate) fn cap_left(device: DeviceKey, own_cap: usize) -> usize {
    let (mut cap, mut held) = (own_cap, 0);
    for member in members_on(device) {
        // SAFETY: the promise of `join`.
        unsafe {
            cap = cap.min((*member.cap_bytes).load(Relaxed));
            held += (*member.held_bytes).load(SeqCst);
        }
    }
    cap.saturating_sub(held)
}

/// Asks the other copies to release `bytes` of idle pages on `device`, and says whether they have released any.
/// The caller holds no lock.
pub(crate) fn release(device: DeviceKey, bytes: usize) -> bool {
    // SAFETY: the promise of `join`.
    members_on(device)
        .map(|member| unsafe { (member.release)(member.allocator, bytes) })
        .sum::<usize>()
        > 0
}

/// The directories that were found, and how many objects the process had ever loaded by then.
#[derive(Default)]
struct Found {
    load_count: u64,
    directories: Vec<&'static Directory>,
}

fn other_directories() -> Vec<&'static Directory> {
    static FOUND: PerProcess<Mutex<Found>> = PerProcess::new();
    let found = || lock_anyway(FOUND.get());
    // No lock of this module is held during the walk, which takes the loader's.
    let mut walk = Walk { known_load_count: found().load_count, found: None };
    // SAFETY: `visit` takes a `Walk` as its last argument.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut walk).cast()) };
    let mut known = found();
    if let Some(new) = walk.found {
        *known = new;
    }
    known.directories.clone()
}

struct Walk {
    known_load_count: u64,
    found: Option<Found>,
}

/// Looks at one loaded object. It ends the walk at once if no object was loaded or unloaded since the last one.
unsafe extern "C" fn visit(
    object: *mut libc::dl_phdr_info,
    _size: usize,
    walk: *mut c_void,
) -> c_int {
    // SAFETY: the loader passes an object's description, and the argument of `other_directories`.
    let (object, walk) = unsafe { (&*object, &mut *walk.cast::<Walk>()) };
    let load_count = object.dlpi_adds + object.dlpi_subs;
    if load_count == walk.known_load_count {
        return 1;
    }
    let found = walk.found.get_or_insert(Found { load_count, directories: Vec::new() });
    // SAFETY: the object has that many program headers.
    let headers = unsafe { slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
    for header in headers.iter().filter(|header| header.p_type == libc::PT_NOTE) {
        let start =
            ptr::with_exposed_provenance::<u8>((object.dlpi_addr + header.p_vaddr) as usize);
        // SAFETY: a segment of notes lies in a loaded, readable one.
        let notes = unsafe { slice::from_raw_parts(start, header.p_memsz as usize) };
        let head = NOTE_HEAD.as_flattened();
        for note in notes.windows(head.len() + 8).step_by(4).filter(|note| note.starts_with(head)) {
            let value = note[head.len()..].as_ptr();
            // SAFETY: the note is one that the assembly above has written, in some copy.
            let directory: &Directory = unsafe {
                let distance = value.cast::<isize>().read_unaligned();
                &*ptr::with_exposed_provenance(value.addr().wrapping_add_signed(distance))
            };
            if !ptr::eq(directory, &DIRECTORY) {
                found.directories.push(directory);
            }
        }
    }
    0
}
