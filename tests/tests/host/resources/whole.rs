//! Each change of state of a whole mapping and of its aliases.

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};

use pageloom::ErrorKind::{InvalidArgument, Other, OutOfMemory, Unsupported};
use pageloom::hal::Reservation;
use pageloom::resource::{MemoryResource, Resource, StatisticsAdaptor, WholeResource};
use pageloom::{Address, Allocator, Result, Stream, owner_of};
use pageloom_tests::{Call, Outstanding, Rig, Spy};

use super::{PAGE, assert_refused, free, host_waits};

/// A cap of 8 pages, a caller's reservation of 8, and a stream that is held back.
struct Setup {
    rig: Rig,
    allocator: Allocator<Spy>,
    whole: WholeResource<Spy>,
    addresses: Reservation<Spy>,
    stream: Stream<Spy>,
}

impl Setup {
    fn new(aliasing: bool) -> Result<Self> {
        let rig = Rig::new(aliasing);
        let (allocator, stream) = (rig.allocator(16).build()?, rig.held_stream());
        let addresses = Reservation::new(&rig.device, 8 * PAGE)?;
        Ok(Self { whole: WholeResource::under(&allocator), rig, allocator, addresses, stream })
    }

    fn allocate(&self, pages: usize) -> Result<Address> {
        self.whole.allocate_raw(pages * PAGE, 512, &self.stream)
    }

    fn place(&self, slot: usize, pages: usize) -> Result<Address> {
        self.whole.allocate_at(&self.addresses, slot * PAGE, pages * PAGE, &self.stream)
    }

    fn alias(&self, block: Address, slot: usize) -> Result<Address> {
        self.whole.add_alias(block, &self.addresses, slot * PAGE, &self.stream)
    }

    fn free(&self, block: Address, pages: usize) -> Result<()> {
        free(&self.whole, block, pages * PAGE, &self.stream)
    }

    /// Frees blocks of a page, each on a held stream of its own.
    fn pend<const N: usize>(&self) -> [(Address, Stream<Spy>); N] {
        let blocks = [(); N].map(|()| {
            let stream = self.rig.held_stream();
            (self.whole.allocate_raw(PAGE, 512, &stream).unwrap(), stream)
        });
        blocks.iter().for_each(|(block, stream)| free(&self.whole, *block, PAGE, stream).unwrap());
        blocks
    }

    fn is_mapped(&self, address: Address) -> bool {
        self.rig.spy.outstanding().mappings.contains_key(&address)
    }

    /// The live, the pending and the held pages.
    fn pages(&self) -> [usize; 3] {
        let stats = self.allocator.stats();
        assert_eq!(stats.deferred_bytes, self.whole.pending_bytes());
        [stats.live_bytes, stats.deferred_bytes, stats.held_bytes].map(|bytes| bytes / PAGE)
    }
}

#[test]
fn a_block_is_live_then_pending_then_given_back() -> Result<()> {
    let s = Setup::new(true)?;
    let before = s.rig.spy.outstanding();
    let (own, placed) = (s.allocate(2)?, s.place(3, 1)?);
    assert_eq!((placed, s.pages()), (s.addresses.address() + 3 * PAGE, [3, 0, 3]));
    assert_eq!(s.rig.spy.outstanding().mappings[&own].0, 2 * PAGE);

    // SAFETY: both blocks are freed behind this copy.
    unsafe { s.stream.copy_on_device(own, placed, PAGE) }?;
    s.rig.spy.take_calls();
    s.free(own, 2)?;
    s.free(placed, 1)?;
    assert!(s.rig.spy.take_calls().iter().all(|call| matches!(call, Call::Record { .. })));
    assert_eq!((s.pages(), s.is_mapped(own), s.is_mapped(placed)), ([0, 3, 3], true, true));
    assert!(s.whole.memory_of(own).is_none() && s.whole.reservation_of(placed).is_none());

    s.whole.drain()?;
    s.stream.synchronize()?;
    assert_eq!((s.pages(), s.rig.spy.outstanding()), ([0; 3], before));
    Ok(())
}

#[test]
fn a_pending_block_that_fits_is_revived_with_no_driver_call() -> Result<()> {
    let s = Setup::new(false)?;
    let (own, placed) = (s.allocate(2)?, s.place(0, 2)?);
    s.free(placed, 2)?;
    s.free(own, 2)?;
    s.rig.spy.take_calls();
    assert_eq!(s.whole.allocate_raw(PAGE + 1, 512, &s.stream)?, own);
    assert_eq!(s.place(0, 2)?, placed);
    assert_eq!((s.rig.spy.take_calls(), s.pages()), (vec![], [4, 0, 4]));
    assert_eq!(owner_of(own).unwrap().len, PAGE + 1);
    Ok(())
}

#[test]
fn another_size_or_the_callers_addresses_are_not_revived() -> Result<()> {
    let s = Setup::new(true)?;
    let (own, placed) = (s.allocate(2)?, s.place(0, 1)?);
    s.free(own, 2)?;
    s.free(placed, 1)?;
    assert!(![own, placed].contains(&s.allocate(1)?));
    assert_eq!(s.pages(), [1, 3, 4]);
    Ok(())
}

#[test]
fn a_block_is_revived_only_after_every_other_stream_has_passed() -> Result<()> {
    let s = Setup::new(true)?;
    let (other, block) = (s.rig.held_stream(), s.allocate(1)?);
    free(&s.whole, block, PAGE, &other)?;
    assert_ne!(s.allocate(1)?, block);
    s.rig.host.resume(other.handle());
    assert_ne!(s.whole.allocate_raw(PAGE, 512, &other)?, block);
    s.rig.host.resume(s.stream.handle());
    assert_eq!(s.whole.allocate_raw(PAGE, 512, &other)?, block);
    Ok(())
}

#[test]
fn an_alias_is_live_then_pending_then_unmapped() -> Result<()> {
    let s = Setup::new(true)?;
    let block = s.allocate(1)?;
    let alias = s.alias(block, 2)?;
    // SAFETY: both addresses are live.
    unsafe {
        s.stream.write(block + 9, b"weft")?;
        assert_eq!(s.stream.read_to_vec(alias + 9, 4)?, b"weft");
    }
    let memory = |address| s.whole.memory_of(address).map(|memory| memory.handle());
    let start = |address| s.whole.reservation_of(address).map(|around| around.address());
    assert_eq!(memory(alias + (PAGE - 1)), Some(s.rig.spy.outstanding().mappings[&block].1));
    assert_eq!((start(alias + 1), start(block + 1)), (Some(s.addresses.address()), Some(block)));
    assert_eq!((memory(alias + PAGE), s.pages()), (None, [1, 0, 1]));

    s.rig.spy.take_calls();
    s.whole.remove_alias(alias, PAGE, &s.stream)?;
    assert_eq!((host_waits(&s.rig), s.is_mapped(alias), memory(alias)), (0, true, None));
    s.whole.drain()?;
    assert_eq!((s.is_mapped(alias), s.is_mapped(block), s.pages()), (false, true, [1, 0, 1]));
    Ok(())
}

#[test]
fn a_dropped_allocation_is_freed_with_its_last_alias() -> Result<()> {
    for is_wrapped in [false, true] {
        let s = Setup::new(true)?;
        let resource = match is_wrapped {
            true => Resource::new(StatisticsAdaptor::new(s.whole.clone())),
            false => Resource::new(s.whole.clone()),
        };
        let mut block = resource.allocate(PAGE, &s.stream)?;
        block.write(0, b"weft")?;
        let [first, last] = [s.alias(block.address(), 0)?, s.alias(block.address(), 1)?];
        drop(block);
        s.whole.remove_alias(first, PAGE, &s.stream)?;
        resource.allocate(PAGE, &s.stream)?.write(0, b"warp")?;
        s.whole.drain()?;
        // SAFETY: the alias is live.
        assert_eq!(unsafe { s.stream.read_to_vec(last, 4) }?, b"weft");

        s.whole.remove_alias(last, PAGE, &s.stream)?;
        s.whole.drain()?;
        assert_eq!(s.pages(), [0; 3]);
    }
    Ok(())
}

#[test]
fn a_dropped_allocation_whose_alias_is_never_removed_ends_with_the_resource() -> Result<()> {
    let s = Setup::new(true)?;
    let block = Resource::new(s.whole.clone()).allocate(PAGE, &s.stream)?;
    let alias = s.alias(block.address(), 0)?;
    let (work, spy) = (s.stream.record()?, s.rig.spy.clone());
    drop((block, s.whole));
    assert!(work.has_passed()? && spy.outstanding().mappings.is_empty());
    assert_eq!((s.allocator.stats().live_bytes, s.allocator.stats().held_bytes), (0, 0));
    assert!(owner_of(alias).is_none() && s.addresses.is_vacant(0..PAGE));
    Ok(())
}

#[test]
fn a_repeated_step_with_an_alias_only_records_fences() -> Result<()> {
    let s = Setup::new(true)?;
    let step = || {
        let block = s.allocate(1)?;
        s.whole.remove_alias(s.alias(block, 0)?, PAGE, &s.stream)?;
        s.free(block, 1)
    };
    step()?;
    s.rig.spy.take_calls();
    (0..3).try_for_each(|_| step())?;
    assert!(s.rig.spy.take_calls().iter().all(|call| matches!(call, Call::Record { .. })));
    Ok(())
}

#[test]
fn what_is_pending_in_a_slice_is_waited_for_and_nothing_else() -> Result<()> {
    let s = Setup::new(true)?;
    let ([(elsewhere, _stream)], first) = (s.pend(), s.allocate(1)?);
    let (second, slot) = (s.allocate(1)?, s.alias(first, 1)?);
    let work = s.stream.record()?;
    s.whole.remove_alias(slot, PAGE, &s.stream)?;
    assert_eq!((s.alias(second, 1)?, work.has_passed()?), (slot, true));
    let mappings = s.rig.spy.outstanding().mappings;
    assert_eq!(mappings[&slot], mappings[&second]);

    let work = s.stream.record()?;
    s.whole.remove_alias(slot, PAGE, &s.stream)?;
    s.place(0, 2)?;
    assert!(work.has_passed()? && s.is_mapped(elsewhere));
    Ok(())
}

#[test]
fn without_aliasing_a_block_can_still_be_placed() -> Result<()> {
    let s = Setup::new(false)?;
    assert_refused(s.alias(s.allocate(1)?, 0), Unsupported, "aliasing");
    assert_eq!(s.place(0, 1)?, s.addresses.address());
    Ok(())
}

#[test]
fn over_the_budget_a_free_finishes_what_is_ready_and_never_waits() -> Result<()> {
    let s = Setup::new(true)?;
    s.whole.set_max_pending_bytes(2 * PAGE);
    let (last, [(waiting, _held), (ready, stream)]) = (s.allocate(2)?, s.pend());
    s.rig.host.resume(stream.handle());
    s.free(last, 2)?;
    assert_eq!([waiting, ready, last].map(|block| s.is_mapped(block)), [true, false, true]);
    assert_eq!((host_waits(&s.rig), s.pages()), (0, [0, 3, 3]));
    Ok(())
}

#[test]
fn over_the_budget_an_allocation_waits_for_just_enough() -> Result<()> {
    let s = Setup::new(true)?;
    s.whole.set_max_pending_bytes(2 * PAGE);
    let blocks = s.pend::<5>();
    s.rig.host.resume(blocks[3].1.handle());
    s.place(0, 1)?;
    assert_eq!(blocks.map(|(block, _)| s.is_mapped(block)), [false, false, true, false, true]);
    assert_eq!((host_waits(&s.rig), s.pages()), (2, [1, 2, 3]));
    Ok(())
}

#[test]
fn the_budget_releases_memory_that_a_removed_alias_held() -> Result<()> {
    let s = Setup::new(true)?;
    s.whole.set_max_pending_bytes(0);
    let block = s.allocate(2)?;
    s.whole.remove_alias(s.alias(block, 0)?, 2 * PAGE, &s.stream)?;
    s.free(block, 2)?;
    s.allocate(1)?;
    assert_eq!(s.pages(), [1, 0, 1]);
    Ok(())
}

#[test]
fn at_the_cap_it_finishes_what_is_ready_and_then_waits_for_just_enough() -> Result<()> {
    let s = Setup::new(true)?;
    let blocks = s.pend::<8>();
    s.rig.host.resume(blocks[7].1.handle());
    s.place(0, 1)?;
    assert_eq!((host_waits(&s.rig), s.pages()), (0, [1, 7, 8]));
    s.place(1, 2)?;
    assert_eq!((host_waits(&s.rig), s.pages()), (2, [3, 5, 8]));
    // No wait would make room for this.
    assert_refused(s.allocate(6), OutOfMemory, "cap of 16 MiB");
    assert_eq!((host_waits(&s.rig), s.pages()), (0, [3, 5, 8]));
    Ok(())
}

#[test]
fn other_threads_go_on_while_one_waits() -> Result<()> {
    type Wait = fn(&Setup) -> Result<()>;
    let at_the_cap: Wait = |s| s.allocate(6).map(drop);
    let over_the_budget: Wait = |s| {
        s.whole.set_max_pending_bytes(PAGE);
        s.allocate(3).map(drop)
    };
    let in_a_slice: Wait = |s| s.alias(s.allocate(3)?, 0).map(drop);
    for wait in [at_the_cap, over_the_budget, in_a_slice, |s| s.whole.drain()] {
        let s = Arc::new(Setup::new(true)?);
        let live = s.allocate(1)?;
        s.free(s.place(0, 2)?, 2)?;
        // Between them these take the table's, the queue's and the pool's lock.
        let (other, (sender, answers)) = (Mutex::new(Some(Arc::clone(&s))), channel());
        s.rig.spy.set_hook(move |call| {
            let other = (call == Call::WaitOnHost).then(|| other.lock().unwrap().take());
            if let Some(s) = other.flatten() {
                let ask = move || (s.whole.reservation_of(live).is_some(), s.pages());
                sender.send(std::thread::spawn(ask).join().unwrap()).unwrap();
            }
            Ok(())
        });
        wait(&s)?;
        let (is_live, [_, pending, _]) = answers.try_recv().expect("it did not wait");
        assert_eq!((is_live, pending), (true, 2));
    }
    Ok(())
}

#[test]
fn each_refusal_names_its_cause_and_changes_nothing() -> Result<()> {
    let s = Setup::new(true)?;
    let (block, placed, freed) = (s.allocate(2)?, s.place(0, 2)?, s.place(2, 1)?);
    let alias = s.alias(block, 4)?;
    s.free(freed, 1)?;
    let (whole, addresses, stream) = (&s.whole, &s.addresses, &s.stream);
    let foreign = Reservation::new(&Rig::new(true).device, PAGE)?;
    let before = (s.pages(), s.rig.spy.outstanding());
    s.rig.spy.take_calls();

    for (result, cause) in [
        (s.place(1, 2).map(drop), "overlaps a live mapping"),
        (s.place(2, 3).map(drop), "overlaps a live mapping"),
        (s.alias(placed, 5).map(drop), "overlaps a live mapping"),
        (s.place(7, 2).map(drop), "the reservation ends at 16 MiB"),
        (s.alias(block, 7).map(drop), "the reservation ends at 16 MiB"),
        (whole.allocate_at(addresses, 6 * PAGE + 1, 1, stream).map(drop), "granularity"),
        (whole.allocate_at(&foreign, 0, 1, stream).map(drop), "the reservation is not one of"),
        (s.alias(freed, 6).map(drop), "no live block"),
        (s.alias(alias, 6).map(drop), "no live block"),
        (s.free(block, 2), "it has a live alias"),
        (s.free(freed, 1), "no live block"),
        (s.free(alias, 2), "no live block"),
        (whole.remove_alias(alias, PAGE, stream), "has 4 MiB, not 2 MiB"),
        (whole.remove_alias(alias + PAGE, PAGE, stream), "no live alias"),
        (whole.remove_alias(placed, 2 * PAGE, stream), "no live alias"),
    ] {
        assert_refused(result, InvalidArgument, cause);
    }
    assert_eq!((s.rig.spy.take_calls(), (s.pages(), s.rig.spy.outstanding())), (vec![], before));

    whole.remove_alias(alias, 2 * PAGE, stream)?;
    assert_refused(whole.remove_alias(alias, 2 * PAGE, stream), InvalidArgument, "no live alias");
    s.free(block, 2)
}

#[test]
fn memory_that_a_caller_keeps_is_counted_and_not_given_to_another_block() -> Result<()> {
    let s = Setup::new(true)?;
    let block = s.allocate(1)?;
    let memory = s.whole.memory_of(block).unwrap();
    s.free(block, 1)?;
    assert_ne!(s.allocate(1)?, block);
    s.whole.drain()?;
    assert_eq!(s.pages(), [1, 0, 2]);
    drop(memory);
    s.whole.drain()?;
    assert_eq!(s.pages(), [1, 0, 1]);
    Ok(())
}

#[test]
fn a_failed_driver_call_leaves_nothing_behind() -> Result<()> {
    let s = Setup::new(true)?;
    let block = s.allocate(1)?;
    let requests: [(usize, &dyn Fn() -> Result<Address>); 3] =
        [(4, &|| s.allocate(1)), (3, &|| s.place(0, 1)), (2, &|| s.alias(block, 1))];
    for (call_count, request) in requests {
        for (failing, kind) in (0..call_count).flat_map(|n| [(n, Other), (n, OutOfMemory)]) {
            let before = (s.pages(), s.rig.spy.outstanding());
            s.rig.spy.fail_from(kind, failing);
            assert_refused(request(), kind, "injected");
            assert_eq!((s.pages(), s.rig.spy.outstanding()), before);
        }
        s.rig.spy.clear_hook();
        request()?;
    }
    Ok(())
}

#[test]
fn the_last_drop_waits_and_gives_everything_back() -> Result<()> {
    let s = Setup::new(true)?;
    let (block, work) = (s.allocate(1)?, s.stream.record()?);
    s.whole.remove_alias(s.alias(block, 0)?, PAGE, &s.stream)?;
    s.free(block, 1)?;
    let spy = s.rig.spy.clone();
    drop(s);
    assert!(work.has_passed()?);
    drop(work);
    assert_eq!(spy.outstanding(), Outstanding::default());
    Ok(())
}
