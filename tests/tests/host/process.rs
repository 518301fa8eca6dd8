//! A forked child, and a process that exits.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use pageloom::{Allocation, ErrorKind};
use pageloom_tests::{MIB, Rig, Spy, assert_signed, sign};

#[test]
fn a_forked_child_neither_hangs_nor_touches_its_parents_memory() {
    let rig = Rig::new(true);
    let (allocator, stream) =
        (rig.allocator(64).build().unwrap(), rig.device.create_stream().unwrap());
    let (mut block, stop) = (allocator.allocate(4 * MIB, &stream).unwrap(), AtomicBool::new(false));
    sign(&mut block, 1);
    let statuses: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                drop(allocator.allocate(8 * MIB, &stream).unwrap());
                allocator.trim().unwrap();
            }
        });
        let fork = |_| {
            let mut status = -1;
            // SAFETY: the child has its own copies of what it drops, and leaves through `_exit`.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::alarm(60);
                    let refused = allocator.allocate(1, &stream).is_err_and(|error| {
                        error.kind() == ErrorKind::DeviceLost && error.to_string().contains("fork")
                    });
                    drop(std::ptr::read(&block));
                    let quiet = allocator.trim().is_err() && allocator.stats().held_bytes == 0;
                    drop(std::ptr::read(&allocator));
                    libc::_exit(i32::from(!(refused && quiet)));
                }
                libc::waitpid(child, &mut status, 0);
            }
            status
        };
        let statuses = (0..20).map(fork).collect();
        stop.store(true, Ordering::Relaxed);
        statuses
    });
    assert_eq!(statuses, [0; 20]);
    assert_signed(&block, 1);
}

#[test]
fn no_driver_call_is_made_once_the_process_exits() {
    const ROLE: &str = "PAGELOOM_TEST_EXITING_CHILD";
    static LEFT: Mutex<Option<(Spy, Allocation<Spy>)>> = Mutex::new(None);

    /// Stands for a global's destructor that runs after the driver's own.
    extern "C" fn late_destructor() {
        let (spy, block) = LEFT.lock().unwrap().take().unwrap();
        spy.take_calls();
        drop(block);
        // SAFETY: it ends the process.
        unsafe { libc::_exit(if spy.take_calls().is_empty() { 42 } else { 1 }) }
    }

    if std::env::var_os(ROLE).is_some() {
        // SAFETY: the handler is an ordinary function.
        unsafe { libc::atexit(late_destructor) };
        let rig = Rig::new(true);
        let block = rig.allocator(8).build().unwrap().allocate(MIB, &rig.held_stream()).unwrap();
        *LEFT.lock().unwrap() = Some((rig.spy, block));
        std::process::exit(0);
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    let output = child.arg("no_driver_call_is_made_once").env(ROLE, "1").output().unwrap();
    assert_eq!(output.status.code(), Some(42));
}
