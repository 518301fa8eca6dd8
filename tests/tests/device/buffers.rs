//! cudarc's copies on Pageloom's buffers. The example `cudarc_kernel` has the launches.

use std::error::Error;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DeviceSlice};
use libtest_mimic::Completion;
use pageloom::backends::{CudaBackend, HostBackend};
use pageloom::resource::cudarc_0_19::{CudaAllocator, CudaBuffer, CudaGrowableBuffer};
use pageloom::{Allocator, Device, ErrorKind, PinnedBuffer};

use crate::stand_in::StandIn;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const COUNT: usize = 1000;
static OLD: [u32; COUNT] = [0xaaaa; COUNT];
static NEW: [u32; COUNT] = [0x5555; COUNT];

pub fn tests() -> Vec<(&'static str, crate::Test)> {
    macro_rules! tests {
        ($($name:ident),* $(,)?) => {
            vec![$((stringify!($name), Box::new(|device| Ok(run(device, $name)?)))),*]
        };
    }
    tests![
        a_buffer_is_a_copy_target_and_frees_to_pageloom,
        another_stream_is_ordered_both_ways,
        a_block_is_not_reused_before_a_destroyed_streams_copy,
        copies_are_ordered_where_cudarc_tracks_no_events,
        the_default_streams_can_visit,
        what_cannot_work_is_refused,
        an_extents_stream_outlives_cudarcs_last_handle,
        cudarcs_own_calls_and_views_copy_parts,
        a_growable_buffer_keeps_its_elements_and_forks,
    ]
}

struct Setup {
    allocator: Allocator,
    buffers: CudaAllocator,
    own: Arc<CudaStream>,
}

impl Setup {
    /// A buffer, with the copy of `words` into it queued.
    fn filled(&self, words: &'static [u32]) -> Result<CudaBuffer<u32>> {
        // SAFETY: any bits are a `u32`.
        let mut buffer = unsafe { self.buffers.alloc(words.len()) }?;
        self.own.memcpy_htod(words, &mut buffer)?;
        Ok(buffer)
    }
}

/// On a stand-in, work runs only when it is waited for, so a missing wait gives wrong words.
fn run(device: &Device, test: fn(&Setup) -> Result) -> Result<Completion> {
    let run = || {
        let (allocator, own) = (Allocator::new(device)?, CudaContext::new(0)?.new_stream()?);
        let buffers = CudaAllocator::new(allocator.clone(), &own)?;
        let setup = Setup { allocator, buffers, own };
        test(&setup)?;
        assert_eq!(setup.allocator.stats().live_bytes, 0);
        Ok(setup.own.context().synchronize().map(|()| Completion::Completed)?)
    };
    // cudarc leaves its context current on the thread, which other tests would see.
    let on_a_thread = || {
        let run = || run().map_err(|error: Box<dyn Error>| error.to_string());
        std::thread::scope(|scope| scope.spawn(run).join())
    };
    let outcome = match StandIn::under(device) {
        Some(stand_in) => stand_in.paused(on_a_thread),
        None => on_a_thread(),
    };
    Ok(outcome.map_err(|_| "it panicked")??)
}

fn read(stream: &Arc<CudaStream>, buffer: &CudaBuffer<u32>) -> Result<Vec<u32>> {
    let mut words = vec![0; buffer.len()];
    stream.memcpy_dtoh(buffer, &mut words)?;
    stream.synchronize()?;
    Ok(words)
}

fn a_buffer_is_a_copy_target_and_frees_to_pageloom(setup: &Setup) -> Result {
    let (old, mut new) = (setup.filled(&OLD)?, setup.filled(&NEW)?);
    assert_eq!((new.len(), new.num_bytes(), new.stream()), (COUNT, 4 * COUNT, &setup.own));
    assert_eq!(setup.allocator.stats().live_bytes, 8 * COUNT);
    assert_eq!(read(&setup.own, &new)?, NEW);
    setup.own.memcpy_dtod(&old, &mut new)?;
    assert_eq!(read(&setup.own, &new)?, OLD);
    Ok(())
}

fn visit(setup: &Setup, other: &Arc<CudaStream>) -> Result {
    let mut buffer = setup.filled(&OLD)?;
    assert_eq!(read(other, &buffer)?, OLD);
    other.memcpy_htod(&NEW, &mut buffer)?;
    assert_eq!(read(&setup.own, &buffer)?, NEW);
    other.memcpy_htod(&OLD, &mut buffer)?;
    assert_eq!(read(&setup.own.context().new_stream()?, &buffer)?, OLD);
    Ok(())
}

fn another_stream_is_ordered_both_ways(setup: &Setup) -> Result {
    visit(setup, &setup.own.context().new_stream()?)
}

fn a_block_is_not_reused_before_a_destroyed_streams_copy(setup: &Setup) -> Result {
    let (source, mut witness) = (setup.filled(&OLD)?, setup.filled(&NEW)?);
    let address = source.device_ptr(&setup.own).0;
    setup.own.context().new_stream()?.memcpy_dtod(&source, &mut witness)?;
    drop(source);
    let next = setup.filled(&NEW)?;
    assert_eq!(next.device_ptr(&setup.own).0, address);
    assert_eq!(read(&setup.own, &next)?, NEW);
    assert_eq!(read(&setup.own, &witness)?, OLD);
    Ok(())
}

fn copies_are_ordered_where_cudarc_tracks_no_events(setup: &Setup) -> Result {
    // SAFETY: this context has none of cudarc's own slices.
    unsafe { setup.own.context().disable_event_tracking() };
    visit(setup, &setup.own.context().new_stream()?)
}

fn the_default_streams_can_visit(setup: &Setup) -> Result {
    visit(setup, &setup.own.context().default_stream())?;
    visit(setup, &setup.own.context().per_thread_stream())
}

fn what_cannot_work_is_refused(setup: &Setup) -> Result {
    let refusal = |device: &Device, stream| -> Result<String> {
        let error = CudaAllocator::new(Allocator::new(device)?, stream).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        Ok(error.to_string())
    };
    let per_thread = setup.own.context().per_thread_stream();
    assert!(refusal(setup.allocator.device(), &per_thread)?.contains("per-thread"));
    let host = Device::open(HostBackend::builder().build()?.into(), 0)?;
    assert!(refusal(&host, &setup.own)?.contains("cudarc cannot use"));
    // SAFETY: any bits are a `u32`.
    let too_many = unsafe { setup.buffers.alloc::<u32>(usize::MAX / 2) };
    assert_eq!(too_many.unwrap_err().kind(), ErrorKind::OutOfMemory);

    let mut context = std::ptr::null_mut::<std::ffi::c_void>();
    // SAFETY: the backend has opened this library already.
    let library = unsafe { libloading::Library::new("libcuda.so.1") }?;
    assert_eq!(crate::raw::call!(&library, cuCtxCreate_v2(&raw mut context, 0u32, 0i32)), 0);
    // SAFETY: the context is destroyed only after the device is gone.
    let (backend, index) = unsafe { CudaBackend::adopt(context) }?;
    let elsewhere = refusal(&Device::open(backend.into(), index)?, &setup.own);
    assert_eq!(crate::raw::call!(&library, cuCtxDestroy_v2(context)), 0);
    assert!(elsewhere?.contains("not in the context"));
    Ok(())
}

fn an_extents_stream_outlives_cudarcs_last_handle(setup: &Setup) -> Result {
    let stream = setup.own.context().new_stream()?;
    let theirs = Arc::downgrade(&stream);
    // SAFETY: any bits are a `u8`.
    drop(unsafe { CudaAllocator::new(setup.allocator.clone(), &stream)?.alloc::<u8>(1) }?);
    drop(stream);
    let extents = setup.allocator.layout()?;
    assert!(theirs.upgrade().is_some(), "cudarc has destroyed a stream that an extent names");
    extents[0].stream.synchronize()?;

    drop(extents);
    setup.allocator.trim()?;
    assert!(theirs.upgrade().is_none(), "the allocator keeps a stream that has no page");
    Ok(())
}

fn cudarcs_own_calls_and_views_copy_parts(setup: &Setup) -> Result {
    let (other, mut buffer) =
        (setup.own.context().new_stream()?, setup.buffers.alloc_zeros::<u32>(6)?);
    assert_eq!(other.clone_dtoh(&other.alloc_zeros::<u32>(2)?)?, [0, 0]);
    let mut pinned = PinnedBuffer::new(setup.allocator.device(), 3)?;
    pinned.as_mut_slice()?.copy_from_slice(&[7u32, 8, 9]);
    buffer.slice_mut(4..)?.upload(&pinned, 1..)?;
    other.memcpy_htod(&[1, 2], &mut buffer.slice_mut(1..3)?)?;
    assert_eq!(setup.own.clone_dtoh(&buffer)?, [0, 1, 2, 0, 8, 9]);
    assert_eq!(other.clone_dtoh(&buffer.slice(2..5)?)?, [2, 0, 8]);
    assert_eq!(buffer.slice(2..7).unwrap_err().kind(), ErrorKind::InvalidArgument);
    Ok(())
}

fn a_growable_buffer_keeps_its_elements_and_forks(setup: &Setup) -> Result {
    let (other, len) = (setup.own.context().new_stream()?, 9 << 20);
    let mut prompt = CudaGrowableBuffer::<u32>::new(&setup.allocator, 2 * len, &setup.own)?;
    prompt.resize(2)?;
    other.memcpy_htod(&[1, 2], &mut prompt.slice_mut(..)?)?;
    prompt.resize(len)?;
    other.memcpy_htod(&[3], &mut prompt.slice_mut(len - 1..)?)?;

    let mut fork = prompt.fork(len, &other)?;
    fork.resize(len + 1)?;
    other.memcpy_htod(&[4], &mut fork.slice_mut(len..)?)?;
    assert_eq!(other.clone_dtoh(&fork.slice(..2)?)?, [1, 2]);
    assert_eq!(setup.own.clone_dtoh(&fork.slice(len - 1..)?)?, [3, 4]);
    assert_eq!(fork.slice_mut(..2).is_err(), fork.bytes().shared_bytes() > 0);
    Ok(())
}
