//! A second call that comes at one exact moment of a first: between its locks, or during its wait.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use pageloom::backends::HostBackend;
use pageloom::hal::{Address, Device, MemoryKind, Stream, StreamHandle};
use pageloom::resource::{MemoryResource, PoolResource, ResourceId};
use pageloom::{Allocator, Contents, FixedPool, Tag, without_spill};
use pageloom_tests::{Call, MIB, Rig, Spy, scatter, sleep};

fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Runs `work` on another thread, at the first call that is `wanted`.
fn once_at(
    rig: &Rig,
    wanted: impl Fn(Call) -> bool + Send + Sync + 'static,
    work: impl FnOnce() + Send + 'static,
) {
    let work = Mutex::new(Some(work));
    rig.spy.set_hook(move |call| {
        let work = if wanted(call) { work.lock().unwrap().take() } else { None };
        if let Some(work) = work {
            on_another_thread(work);
        }
        Ok(())
    });
}

#[test]
fn two_spills_stay_within_the_setting() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(16).spill_bytes(16 * MIB).spill_quietly().build().unwrap();
    let (a, b) = (rig.held_stream(), rig.held_stream());
    let _live = allocator.allocate(8 * MIB, &a).unwrap();
    drop(allocator.allocate(8 * MIB, &a).unwrap());
    let (other, kept) = (allocator.clone(), Arc::new(Mutex::new(None)));
    let slot = Arc::clone(&kept);
    once_at(
        &rig,
        |call| call == Call::WaitOnHost,
        move || {
            *slot.lock().unwrap() = Some(other.allocate(16 * MIB, &b).unwrap());
        },
    );
    let _first = allocator.allocate(24 * MIB, &a);
    rig.spy.clear_hook();
    assert!(allocator.allocate(12 * MIB, &a).is_err());
    assert!(allocator.stats().spilled_bytes <= 16 * MIB);
}

#[test]
fn a_pool_waits_for_two_deferred_blocks_and_their_own_streams() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(256).build().unwrap();
    let pool = PoolResource::builder(allocator).max_bytes(16 * MIB).build().unwrap();
    let streams = [(); 5].map(|()| rig.held_stream());
    let blocks = [0, 1].map(|i| pool.allocate(8 * MIB, &streams[i]).unwrap());
    for (i, block) in blocks.into_iter().enumerate() {
        block.free_on(&streams[2 + i]).unwrap();
    }
    pool.allocate(16 * MIB, &streams[4]).unwrap();
}

type Hook = Arc<Mutex<Option<Box<dyn FnOnce() + Send>>>>;

/// An upstream that runs its hook before its next allocation.
struct Hooked(Allocator<Spy>, Hook);

// SAFETY: every call is the allocator's.
unsafe impl MemoryResource<Spy> for Hooked {
    fn id(&self) -> ResourceId {
        self.0.id()
    }
    fn device(&self) -> &Device<Spy> {
        self.0.device()
    }
    fn kind(&self) -> MemoryKind {
        self.0.kind()
    }
    fn allocate_raw(
        &self,
        len: usize,
        alignment: usize,
        stream: &Stream<Spy>,
    ) -> pageloom::Result<Address> {
        let work = self.1.lock().unwrap().take();
        if let Some(work) = work {
            on_another_thread(work)
        }
        self.0.allocate_raw(len, alignment, stream)
    }
    unsafe fn deallocate_raw(
        &self,
        address: Address,
        len: usize,
        alignment: usize,
        stream: &Stream<Spy>,
    ) -> pageloom::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.deallocate_raw(address, len, alignment, stream) }
    }
    fn drain(&self) -> pageloom::Result<()> {
        self.0.drain()
    }
}

#[test]
fn a_pool_asks_again_after_giving_back_another_threads_chunk() {
    let rig = Rig::new(true);
    let (allocator, hook) = (rig.allocator(16).build().unwrap(), Arc::new(Mutex::new(None)));
    let pool = PoolResource::new(Hooked(allocator.clone(), Arc::clone(&hook))).unwrap();
    let [a, b] = [(); 2].map(|()| rig.device.create_stream().unwrap());
    let other = pool.clone();
    *hook.lock().unwrap() = Some(Box::new(move || drop(other.allocate(8 * MIB, &b).unwrap())));
    pool.allocate(12 * MIB, &a).unwrap();
}

#[test]
fn a_request_during_a_sleep_gets_the_tags_idle_pages() {
    let rig = Rig::new(true);
    let (allocator, stream) =
        (rig.allocator(16).build().unwrap(), rig.device.create_stream().unwrap());
    let tag = Tag::new(&allocator);
    drop(tag.allocate(16 * MIB, &stream).unwrap());
    let (other, (send, answer)) = (allocator.clone(), mpsc::channel());
    once_at(
        &rig,
        |call| call == Call::SynchronizeDevice,
        move || {
            thread::spawn(move || send.send(other.allocate(2 * MIB, &stream).map(drop)));
            thread::sleep(Duration::from_millis(300));
        },
    );
    sleep(&tag, Contents::Drop).unwrap();
    answer.recv().unwrap().unwrap();
}

#[test]
fn pages_that_become_releasable_during_the_sweep_are_not_overlooked() {
    let rig = Rig::new(true);
    let allocator = rig.allocator(16).spill_bytes(64 * MIB).spill_quietly().build().unwrap();
    let (own, [a, b]) =
        (rig.device.create_stream().unwrap(), [rig.held_stream(), rig.held_stream()]);
    let filler = allocator.allocate(8 * MIB, &own).unwrap();
    let first = allocator.allocate(10 * MIB, &a).unwrap();
    drop(filler);
    let second = allocator.allocate(10 * MIB, &b).unwrap();
    assert_eq!(allocator.stats().spilled_bytes, 4 * MIB);
    drop((first, second));
    let (other, host) = (allocator.clone(), rig.host.clone());
    once_at(
        &rig,
        |call| matches!(call, Call::Unmap { .. }),
        move || {
            host.resume(a.handle());
            host.resume(b.handle());
            // Any miss of another thread polls like this before it takes the driver lock.
            other.reclaim().unwrap();
        },
    );
    let result = without_spill(|| allocator.allocate(16 * MIB, &own).map(drop));
    rig.spy.clear_hook();
    result.unwrap();
}

#[test]
fn a_request_sleeps_while_it_waits_for_a_transit() {
    let rig = Rig::new(false);
    let allocator = rig.allocator(18).build().unwrap();
    let (a, b, busy) = (rig.held_stream(), rig.held_stream(), rig.held_stream());
    let _kept = scatter(&allocator, &a, 4, 4 * MIB);
    // An arena with an incomplete fence and no page that can go makes each round visible as a query.
    let keeper = FixedPool::new(&allocator);
    let [raw, _] = [(); 2].map(|()| allocator.allocate_raw(512, 512, &busy).unwrap());
    // SAFETY: the block is ours.
    unsafe { keeper.free_raw(raw) }.unwrap();
    let (other, spy, rounds) = (allocator.clone(), rig.spy.clone(), Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&rounds);
    once_at(
        &rig,
        |call| call == Call::WaitOnHost,
        move || {
            spy.take_calls();
            thread::spawn(move || drop(other.allocate(4 * MIB, &b)));
            thread::sleep(Duration::from_millis(300));
            counted.store(spy.take_calls().len(), SeqCst);
        },
    );
    drop(allocator.allocate(8 * MIB, &a).unwrap());
    assert!(rounds.load(SeqCst) < 100, "{} driver calls in 300 ms", rounds.load(SeqCst));
}

#[test]
fn the_chores_of_a_capturing_request_record_no_device_fence() {
    let rig = Rig::with(HostBackend::builder().device_bytes(64 * MIB));
    let allocator =
        rig.allocator(64).soft_headroom_bytes(16 * MIB).device_order(true).build().unwrap();
    let (busy, capturing) = (rig.held_stream(), rig.device.create_stream().unwrap());
    let small = allocator.allocate(512, &busy).unwrap();
    drop(allocator.allocate(60 * MIB, &busy).unwrap());
    drop(small);
    rig.host.resume(busy.handle());
    let (pool, seen) = (FixedPool::new(&allocator), Arc::new(AtomicBool::new(false)));
    let noted = Arc::clone(&seen);
    rig.spy.fail(pageloom::ErrorKind::Other, move |_, call| {
        let is_device_fence = matches!(call, Call::RecordDevice { .. });
        noted.fetch_or(is_device_fence, SeqCst);
        is_device_fence
    });
    rig.spy.set_capturing(capturing.handle(), true);
    let _block = pool.allocate(MIB, &capturing).unwrap();
    rig.spy.set_capturing(capturing.handle(), false);
    rig.spy.clear_hook();
    assert!(!seen.load(SeqCst), "a device fence was recorded during the capture");
}

#[test]
fn a_streams_owner_is_not_dropped_under_the_state_lock() {
    let (send, done) = mpsc::channel();
    thread::spawn(move || {
        let rig = Rig::new(true);
        let (allocator, own) =
            (rig.allocator(64).build().unwrap(), rig.device.create_stream().unwrap());
        let workspace = allocator.allocate(MIB, &own).unwrap();
        // SAFETY: any handle is a stream of the host backend.
        let side =
            unsafe { Stream::from_raw_owned(&rig.device, StreamHandle(77), workspace) }.unwrap();
        let block = allocator.allocate(4 * MIB, &own).unwrap();
        rig.spy.set_capturing(side.handle(), true);
        block.free_on(&side).unwrap();
        rig.spy.set_capturing(side.handle(), false);
        drop(side);
        allocator.synchronize().unwrap();
        send.send("before").unwrap();
        drop(allocator.allocate(8 * MIB, &own).unwrap());
        send.send("after").unwrap();
    });
    assert_eq!(done.recv_timeout(Duration::from_secs(60)), Ok("before"));
    assert_eq!(done.recv_timeout(Duration::from_secs(60)), Ok("after"));
}

#[test]
fn a_later_fence_stands_in_for_a_sync_point_that_has_none() {
    let rig = Rig::new(true);
    let (allocator, other) = (rig.allocator(10).build().unwrap(), rig.held_stream());
    // SAFETY: any handle is a stream of the host backend.
    let borrowed = unsafe { Stream::from_raw(&rig.device, StreamHandle(77)) }.unwrap();
    rig.host.hold(borrowed.handle());
    let blocks = [512, 8 * MIB].map(|len| allocator.allocate(len, &borrowed).unwrap());
    rig.spy.set_capturing(borrowed.handle(), true);
    drop(blocks);
    rig.spy.set_capturing(borrowed.handle(), false);
    // This free records a fence on the stream, behind the earlier frees too.
    drop(allocator.allocate(512, &borrowed).unwrap());
    allocator.allocate(8 * MIB, &other).map(drop).unwrap();
}

#[test]
fn a_tags_fixed_pool_refuses_the_address_of_an_old_alias() {
    let rig = Rig::new(true);
    let (allocator, stream) =
        (rig.allocator(16).build().unwrap(), rig.device.create_stream().unwrap());
    let kept = scatter(&allocator, &stream, 4, 4 * MIB);
    let alias = allocator.allocate(8 * MIB, &stream).unwrap().address();
    drop(kept);
    let tag = Tag::new(&allocator);
    let pool = FixedPool::under(&tag);
    drop(pool.allocate(16 * MIB, &stream).unwrap());
    assert!(pool.allocate_raw_at(alias, 8 * MIB, &stream).is_err());
}

#[test]
fn a_huge_length_at_an_alias_is_refused() {
    let rig = Rig::new(true);
    let (allocator, stream) =
        (rig.allocator(16).build().unwrap(), rig.device.create_stream().unwrap());
    let pool = FixedPool::new(&allocator);
    let blocks: Vec<_> = (0..4).map(|_| pool.allocate(4 * MIB, &stream).unwrap()).collect();
    let _kept: Vec<_> = blocks.into_iter().step_by(2).collect();
    let alias = pool.allocate(8 * MIB, &stream).unwrap().address();
    assert!(pool.allocate_raw_at(alias, usize::MAX, &stream).is_err());
}
