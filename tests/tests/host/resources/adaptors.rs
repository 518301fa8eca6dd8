//! What each adaptor adds. The `pageloom` command's tests replay a log.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use pageloom::hal::Reservation;
use pageloom::resource::{
    CallbackAdaptor, LimitAdaptor, LogAdaptor, MemoryResource, Resource, StatisticsAdaptor,
    TraceWriter, TrackingAdaptor, Usage, WholeResource,
};
use pageloom::{Address, ErrorKind, Result};
use pageloom_tests::{MIB, Rig};

use super::{PAGE, assert_refused, free, in_a_child};

#[derive(Clone, Default)]
struct Output(Arc<Mutex<Vec<u8>>>);

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Output {
    /// Without the thread and the time.
    fn rows(&self) -> Vec<String> {
        let text = String::from_utf8(self.0.lock().unwrap().clone()).unwrap();
        text.lines().map(|row| row.splitn(3, ',').nth(2).unwrap().into()).collect()
    }
}

#[test]
fn a_limit_counts_live_bytes_and_no_failure() -> Result<()> {
    let rig = Rig::new(true);
    let (limit, stream) =
        (LimitAdaptor::new(rig.allocator(4).build()?, 8 * MIB), rig.held_stream());
    let resource = Resource::new(limit.clone());
    assert_refused(resource.allocate(8 * MIB, &stream), ErrorKind::OutOfMemory, "cap of 4 MiB");
    assert_eq!((limit.live_bytes(), limit.limit_bytes()), (0, 8 * MIB));

    let resource = Resource::new(LimitAdaptor::new(resource, 1000));
    let (first, _second) = (resource.allocate(600, &stream)?, resource.allocate(400, &stream)?);
    let cause = "cannot allocate 1 B: 1000 B is live under a limit of 1000 B";
    assert_refused(resource.allocate(1, &stream), ErrorKind::OutOfMemory, cause);
    drop(first);
    let _third = resource.allocate(600, &stream)?;
    assert_eq!(limit.live_bytes(), 1000);
    Ok(())
}

#[test]
fn a_scope_counts_the_blocks_that_are_allocated_while_it_is_open() -> Result<()> {
    let rig = Rig::new(true);
    let (all, stream) = (StatisticsAdaptor::new(rig.allocator(8).build()?), rig.held_stream());
    let resource = Resource::new(all.clone());
    let bytes = |it: Usage| (it.live_bytes, it.peak_live_bytes, it.total_bytes);
    let blocks = |it: Usage| (it.live_block_count, it.peak_live_block_count, it.total_block_count);

    let (oldest, outer) = (resource.allocate(1000, &stream)?, all.scope());
    let (older, inner) = (resource.allocate(200, &stream)?, all.scope());
    drop(resource.allocate(30, &stream)?);
    let newest = resource.allocate(4, &stream)?;
    drop((oldest, older));
    assert!(resource.allocate(9 * MIB, &stream).is_err());
    let usages = [inner.usage(), outer.usage(), all.usage()];
    assert_eq!(usages.map(bytes), [(4, 30, 34), (4, 230, 234), (4, 1230, 1234)]);
    assert_eq!(usages.map(blocks), [(1, 1, 2), (1, 2, 3), (1, 3, 4)]);

    drop(outer);
    let later = all.scope();
    drop(newest);
    assert_eq!((bytes(inner.usage()), later.usage()), ((0, 30, 34), Usage::default()));
    Ok(())
}

#[test]
fn tracking_lists_what_was_not_freed_and_where_it_came_from() -> Result<()> {
    if in_a_child(&[("RUST_LIB_BACKTRACE", "1")]).is_some() {
        return Ok(());
    }
    let rig = Rig::new(true);
    let (tracking, stream) = (TrackingAdaptor::new(rig.allocator(8).build()?), rig.held_stream());
    let [freed, leaked] = [100, 2048].map(|len| tracking.allocate_raw(len, 512, &stream).unwrap());
    free(&tracking, freed, 100, &stream)?;
    let [leak] = &tracking.live_blocks()[..] else { panic!("{:?}", tracking.live_blocks()) };
    assert_eq!((leak.address, leak.len, leak.stream), (leaked, 2048, stream.id()));
    let text = leak.to_string();
    assert!(text.starts_with(&format!("2 KiB at {leaked}")) && text.contains("tracking_lists"));
    Ok(())
}

#[test]
fn a_log_has_a_row_for_each_request() -> Result<()> {
    let (rig, output) = (Rig::new(true), Output::default());
    let log = Resource::new(LogAdaptor::new(rig.allocator(8).build()?, output.clone()));
    let streams = [rig.held_stream(), rig.held_stream()];
    let block = log.allocate(100, &streams[0])?;
    let address = block.address();
    assert!(log.allocate(9 * MIB, &streams[0]).is_err());
    block.free_on(&streams[1])?;
    assert!(free(&log, address, 100, &streams[0]).is_err());
    drop(log);
    let [first, second] = streams.map(|stream| stream.id() + 0x100);
    let rows = [
        "Action,Pointer,Size,Stream".into(),
        format!("allocate,{address},100,{first:#x}"),
        format!("allocate failure,0x0,9437184,{first:#x}"),
        format!("free,{address},100,{second:#x}"),
    ];
    assert_eq!(output.rows(), rows);
    Ok(())
}

#[test]
fn a_failure_to_write_is_kept_and_fails_no_request() -> Result<()> {
    let rig = Rig::new(true);
    let full = File::options().write(true).open("/dev/full").unwrap();
    let (log, stream) = (LogAdaptor::new(rig.allocator(8).build()?, full), rig.held_stream());
    for _ in 0..2 {
        (0..2000).try_for_each(|_| Resource::new(log.clone()).allocate(1, &stream).map(drop))?;
        assert_eq!(log.flush().unwrap_err().kind(), io::ErrorKind::StorageFull);
    }
    Ok(())
}

#[test]
fn an_output_that_panics_is_a_failure_to_write() {
    struct Panics;
    impl Write for Panics {
        fn write(&mut self, _: &[u8]) -> io::Result<usize> {
            panic!("as the test wants")
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let trace = TraceWriter::new(Panics);
    trace.allocated(Address(512), 1, 0);
    assert!(trace.flush().unwrap_err().to_string().contains("panicked"));
}

#[test]
fn a_callback_can_free_memory_and_ask_for_a_retry() -> Result<()> {
    let rig = Rig::new(true);
    let (cache, seen) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(Vec::new())));
    let (its_cache, its_seen) = (Arc::clone(&cache), Arc::clone(&seen));
    let evicting = CallbackAdaptor::new(rig.allocator(8).build()?, move |failure| {
        its_seen.lock().unwrap().push((failure.len / MIB, failure.retry_count));
        // The block is freed through the adaptor that is calling.
        its_cache.lock().unwrap().pop().is_some()
    });
    let (resource, stream) = (Resource::new(StatisticsAdaptor::new(evicting)), rig.held_stream());
    *cache.lock().unwrap() = (0..4).map(|_| resource.allocate(2 * MIB, &stream).unwrap()).collect();

    assert_refused(resource.allocate_aligned(1, 3, &stream), ErrorKind::InvalidArgument, "of 3");
    let _block = resource.allocate(6 * MIB, &stream)?;
    assert_refused(resource.allocate(4 * MIB, &stream), ErrorKind::OutOfMemory, "6 MiB is live");
    assert_eq!(*seen.lock().unwrap(), [(6, 0), (6, 1), (6, 2), (4, 0), (4, 1)]);
    Ok(())
}

#[test]
fn a_free_that_the_upstream_refuses_leaves_the_block_live_in_the_whole_stack() -> Result<()> {
    let (rig, output) = (Rig::new(true), Output::default());
    let (whole, stream) = (WholeResource::under(&rig.allocator(8).build()?), rig.held_stream());
    let limit = LimitAdaptor::new(whole.clone(), MIB);
    let statistics = StatisticsAdaptor::new(limit.clone());
    let tracking = TrackingAdaptor::new(statistics.clone());
    let log = LogAdaptor::new(tracking.clone(), output.clone());
    assert_eq!(log.upstream().id(), tracking.id());
    let live = || (limit.live_bytes(), statistics.usage().live_bytes, tracking.live_blocks().len());

    let block = log.allocate_raw(100, 512, &stream)?;
    let alias = whole.add_alias(block, &Reservation::new(&rig.device, PAGE)?, 0, &stream)?;
    assert_refused(free(&log, block, 100, &stream), ErrorKind::InvalidArgument, "live alias");
    log.flush().unwrap();
    assert_eq!((live(), output.rows().last()), ((100, 100, 1), output.rows().get(1)));
    whole.remove_alias(alias, 100, &stream)?;
    free(&log, block, 100, &stream)?;
    assert_eq!(live(), (0, 0, 0));
    Ok(())
}
