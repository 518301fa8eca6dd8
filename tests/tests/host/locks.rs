//! What goes on while one thread stands still inside the driver.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use pageloom::hal::Stream;
use pageloom::resource::{MemoryResource, Resource, WholeResource};
use pageloom::{Contents, ErrorKind, FixedPool, GrowableBuffer, Tag};
use pageloom_tests::{Call, MIB, Rig, scatter, sleep};

/// Each memory call returns only when a new thread has made a hit and a free, on another stream and
/// on the caller's own. If either needed a lock that the caller holds, this test would never end.
#[test]
fn hits_and_frees_finish_during_every_memory_call() {
    for aliasing in [true, false] {
        let rig = Rig::new(aliasing);
        let allocator = rig.allocator(48).build().unwrap();
        let streams = [(); 2].map(|()| rig.device.create_stream().unwrap());
        // Each keeps a small page in its lane, so that the requests below are hits.
        let _pins = streams.each_ref().map(|stream| allocator.allocate(1, stream).unwrap());
        let whole = Resource::new(WholeResource::under(&allocator));
        let to_free = Mutex::new(vec![whole.allocate(MIB, &streams[1]).unwrap()]);
        let (served, count) = (allocator.clone(), Arc::new(AtomicUsize::new(0)));
        let (others, counted) = (streams.clone(), Arc::clone(&count));
        rig.spy.set_hook(move |call| {
            if matches!(call, Call::Record { .. } | Call::Query) {
                return Ok(());
            }
            let hit_and_free = || {
                for stream in &others {
                    drop(served.allocate(100, stream).unwrap());
                    let raw = served.allocate_raw(100, 512, stream).unwrap();
                    // SAFETY: the block is this thread's, and has no work.
                    unsafe { served.free_raw(raw) }.unwrap();
                }
                if let Call::Unmap { .. } = call {
                    to_free.lock().unwrap().clear();
                }
            };
            thread::scope(|scope| scope.spawn(hit_and_free).join().unwrap());
            counted.fetch_add(1, Ordering::Relaxed);
            Ok(())
        });

        let (stream, misses) = (&streams[0], allocator.stats().miss_count);
        let kept = scatter(&allocator, stream, 8, 4 * MIB);
        drop((allocator.allocate(20 * MIB, stream).unwrap(), kept));
        let tag = Tag::new(&allocator);
        let _block = tag.allocate(4 * MIB, stream).unwrap();
        sleep(&tag, Contents::Drop).and_then(|()| tag.wake()).unwrap();
        GrowableBuffer::new(&allocator, 8 * MIB, stream).unwrap().resize(8 * MIB).unwrap();
        allocator.trim().unwrap();
        rig.spy.clear_hook();
        assert_eq!(allocator.stats().miss_count - misses, 10, "a hit has missed");
        assert!(count.load(Ordering::Relaxed) > 100);
        allocator.audit().unwrap();
    }
}

#[test]
fn a_fixed_pool_keeps_no_page_of_a_request_that_the_driver_has_refused() {
    let rig = Rig::new(true);
    let (allocator, stream) =
        (rig.allocator(64).build().unwrap(), rig.device.create_stream().unwrap());
    drop(allocator.allocate(8 * MIB, &stream).unwrap());
    let pool = FixedPool::new(&allocator);
    rig.spy.fail(ErrorKind::OutOfMemory, |_, call| matches!(call, Call::Create { .. }));
    pool.allocate(16 * MIB, &stream).unwrap_err();
    assert_eq!(allocator.allocate(8 * MIB, &stream).unwrap().len(), 8 * MIB);
}

#[test]
fn a_stream_that_keeps_freeing_starves_no_request_of_its_idle_pages() {
    for is_transient in [false, true] {
        let rig = Rig::new(true);
        let (allocator, owner) = (rig.allocator(16).build().unwrap(), rig.held_stream());
        // SAFETY: the owner outlives every use.
        let transient = unsafe { Stream::from_raw_transient(&rig.device, owner.handle()) }.unwrap();
        let (busy, other) =
            (if is_transient { transient } else { owner.clone() }, allocator.clone());
        drop([100, 14 * MIB].map(|len| allocator.allocate(len, &busy).unwrap()));
        rig.spy.set_hook(move |call| {
            if matches!(call, Call::WaitOnHost | Call::SynchronizeDevice) {
                drop(other.allocate(100, &busy));
            }
            Ok(())
        });
        let whole = Resource::new(WholeResource::under(&allocator));
        assert_eq!(whole.allocate(14 * MIB, &rig.held_stream()).unwrap().len(), 14 * MIB);
        rig.spy.clear_hook();
    }
}
