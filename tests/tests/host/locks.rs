//! What goes on while one thread stands still inside the driver.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use pageloom::resource::{MemoryResource, Resource, WholeResource};
use pageloom::{Contents, GrowableBuffer, Tag};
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
