//! A file in which several processes count what each holds of the same devices.
//!
//! Each process locks one slot, and writes only its own counts. The kernel releases the lock of a process that has
//! ended, and the counts of an unlocked slot are ignored. No process ever waits for another.

use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use pageloom_hal::{Descriptor, Error, Result};
use rustix::fs::{Mode, OFlags};

const SLOT_COUNT: usize = 64;

pub(super) struct Tally {
    file: Descriptor,
    slot: usize,
}

impl Tally {
    pub(super) fn open(path: &Path, device_count: u32) -> Result<Self> {
        let failed = |cause: String| {
            Error::invalid(format!("cannot share devices through {}: {cause}", path.display()))
        };
        let open = || {
            rustix::fs::open(
                path,
                OFlags::RDWR | OFlags::CREATE | OFlags::CLOEXEC,
                Mode::RUSR | Mode::WUSR,
            )
        };
        let mut tally = Self {
            file: Descriptor::open(|| open().map_err(|errno| failed(errno.to_string())))?,
            slot: 0,
        };
        let vacant = (0..SLOT_COUNT).find(|&slot| tally.lock(libc::F_OFD_SETLK, slot).is_some());
        tally.slot =
            vacant.ok_or_else(|| failed(format!("{SLOT_COUNT} processes use it already")))?;
        for device in 0..device_count {
            tally.set(device, 0);
        }
        Ok(tally)
    }

    /// The same in every process that has the file.
    pub(super) fn identity(&self) -> u64 {
        rustix::fs::fstat(&self.file).map_or(0, |file| file.st_ino ^ file.st_dev.rotate_left(32))
    }

    pub(super) fn set(&self, device: u32, bytes: usize) {
        // If the file system is full, the other processes see an old count.
        let _ = rustix::io::pwrite(
            &self.file,
            &(bytes as u64).to_ne_bytes(),
            offset(device, self.slot),
        );
    }

    pub(super) fn held_by_others(&self, device: u32) -> usize {
        let mut counts = [[0; 8]; SLOT_COUNT];
        let _ = rustix::io::pread(&self.file, counts.as_flattened_mut(), offset(device, 0));
        let mut sum = 0;
        for (slot, count) in counts.map(u64::from_ne_bytes).into_iter().enumerate() {
            // This process's own lock is no obstacle to itself, and so its slot counts as unlocked.
            if count > 0 && self.lock(libc::F_OFD_GETLK, slot) == Some(libc::F_WRLCK as i16) {
                sum += count as usize;
            }
        }
        sum
    }

    /// Takes or tests the lock of `slot`, and returns the type of lock that the kernel reports.
    fn lock(&self, command: i32, slot: usize) -> Option<i16> {
        let mut lock = libc::flock {
            l_type: libc::F_WRLCK as i16,
            l_whence: 0,
            l_start: slot as i64,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: the file is open, and the kernel reads and writes only `lock`.
        (unsafe { libc::fcntl(self.file.as_fd().as_raw_fd(), command, &mut lock) } == 0)
            .then_some(lock.l_type)
    }
}

fn offset(device: u32, slot: usize) -> u64 {
    8 * (device as usize * SLOT_COUNT + slot) as u64
}
