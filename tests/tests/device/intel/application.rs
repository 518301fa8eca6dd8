//! Pageloom inside an application that has a Level Zero context and a list of its own.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

use level_zero_sys::*;
use pageloom::backends::{AdoptedStream, AnyBackend, LevelZeroBackend, SyclBackend, SyclQueue};
use pageloom::hal::{Backend, StreamHandle};
use pageloom::{Allocator, Device, ErrorKind, Result, Stream};
use pageloom_tests::{MIB, assert_signed, sign};

use super::{Context, must};
use crate::stand_in::StandIn;

crate::tests![
    it_works_in_an_adopted_context_and_leaves_it_alive,
    pages_wait_for_the_applications_own_work,
    bad_handles_are_refused,
    every_device_and_sub_device_holds_bytes,
    only_the_parts_of_one_gpu_are_peers,
];

struct Application {
    context: Context,
    list: ze_command_list_handle_t,
}

impl Application {
    fn new() -> Self {
        let (context, mut list) = (Context::new(), null_mut());
        let description = ze_command_queue_desc_t {
            stype: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
            flags: ZE_COMMAND_QUEUE_FLAG_IN_ORDER.0,
            mode: ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
            ..Default::default()
        };
        must!(zeCommandListCreateImmediate(
            context.handle,
            context.device,
            &description,
            &mut list
        ));
        Self { context, list }
    }

    fn queue(&self) -> SyclQueue {
        let (context, device) = (self.context.handle.cast(), self.context.device.cast());
        let (queue, follow, lead, data) = (self.list.cast(), None, None, null_mut());
        SyclQueue { context, device, queue, is_immediate_list: 1, follow, lead, data }
    }

    fn copy(&self, to: *mut c_void, from: *const c_void, len: usize) {
        must!(zeCommandListAppendMemoryCopy(self.list, to, from, len, null_mut(), 0, null_mut()));
    }

    /// Runs `work` on the application's handles, adopted by the kind of backend that `like` has.
    fn lend(&self, like: &Device, work: impl FnOnce(&Device, &Stream) -> Result<()>) -> Result<()> {
        // SAFETY: the handles outlive this call, and one thread uses them.
        let (backend, adopted) = unsafe { adopt(like, &self.queue()) }?;
        let device = Device::open(backend, 0)?;
        // SAFETY: `adopted` is dropped last.
        work(&device, &unsafe { Stream::from_raw(&device, adopted.handle()) }?)
    }

    /// It fails if Pageloom has destroyed either handle.
    fn end(self) {
        must!(zeCommandListHostSynchronize(self.list, u64::MAX));
        must!(zeCommandListDestroy(self.list));
        self.context.destroy();
    }
}

/// # Safety
///
/// As for `SyclBackend::adopt_queue`.
unsafe fn adopt(like: &Device, queue: &SyclQueue) -> Result<(AnyBackend, AdoptedStream)> {
    // SAFETY: the caller's promise.
    unsafe {
        if like.backend().name() == "sycl" {
            let backend = SyclBackend::adopt(queue)?;
            return backend.adopt_queue(queue).map(|stream| (backend.into(), stream));
        }
        let backend = LevelZeroBackend::adopt(queue.context, &[queue.device])?;
        backend.adopt_list(0, queue.queue).map(|stream| (backend.into(), stream))
    }
}

fn it_works_in_an_adopted_context_and_leaves_it_alive(like: &Device) -> Result<()> {
    let (application, stand_in) = (Application::new(), StandIn::under(like));
    let count = |kind| stand_in.as_ref().map(|stand_in| stand_in.count(kind));
    let before = [c"contexts", c"events"].map(count);
    application.lend(like, |device, stream| {
        let mut block = Allocator::new(device)?.allocate(3 * MIB, stream)?;
        let (start, mut bytes) = (block.address().0 as *mut c_void, [0u8; 4]);
        application.copy(start, b"warp".as_ptr().cast(), 4);
        assert_eq!(block.read_to_vec(0..4)?, b"warp");
        block.write(0, b"weft")?;
        application.copy(bytes.as_mut_ptr().cast(), start, 4);
        stream.synchronize()?;
        assert_eq!((&bytes, count(c"contexts")), (b"weft", before[0]));
        Ok(())
    })?;
    assert_eq!([c"contexts", c"events"].map(count), before);
    application.end();
    Ok(())
}

fn pages_wait_for_the_applications_own_work(like: &Device) -> Result<()> {
    let (application, mut witness) = (Application::new(), [0u8; 4]);
    application.lend(like, |device, stream| {
        let allocator = Allocator::builder(device).cap_bytes(8 * MIB).build()?;
        let (other, mut block) = (device.create_stream()?, allocator.allocate(8 * MIB, stream)?);
        block.write(0, b"warp")?;
        application.copy(witness.as_mut_ptr().cast(), block.address().0 as *const c_void, 4);
        drop(block);
        allocator.allocate(8 * MIB, &other)?.write(0, b"weft")
    })?;
    application.end();
    assert_eq!(&witness, b"warp");
    Ok(())
}

/// Only the SYCL backend has such queues.
pub fn linked_tests() -> Vec<(&'static str, crate::Test)> {
    let test = |like: &Device| {
        a_queue_that_takes_no_barrier_gives_no_fence(like)?;
        Ok(libtest_mimic::Completion::Completed)
    };
    vec![("a_queue_that_takes_no_barrier_gives_no_fence", Box::new(test))]
}

fn a_queue_that_takes_no_barrier_gives_no_fence(like: &Device) -> Result<()> {
    static IS_WILLING: AtomicBool = AtomicBool::new(false);
    extern "C" fn order(_: *mut c_void) -> bool {
        IS_WILLING.load(Ordering::Relaxed)
    }
    let application = Application::new();
    let half = SyclQueue { follow: Some(order), ..application.queue() };
    {
        // SAFETY: the handles outlive this block, and one thread uses them.
        let (refusal, adopted) =
            unsafe { (adopt(like, &half), adopt(like, &SyclQueue { lead: Some(order), ..half })) };
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::InvalidArgument);
        let (backend, adopted) = adopted?;
        let device = Device::open(backend, 0)?;
        // SAFETY: `adopted` is dropped last.
        let stream = unsafe { Stream::from_raw(&device, adopted.handle()) }?;
        let mut block = Allocator::new(&device)?.allocate(MIB, &stream)?;
        for error in [stream.record().err(), block.write(0, b"warp").err()] {
            assert!(error.unwrap().to_string().contains("takes no barrier"));
        }
        IS_WILLING.store(true, Ordering::Relaxed);
        block.write(0, b"weft")?;
        assert_eq!(block.read_to_vec(0..4)?, b"weft");
    }
    application.end();
    Ok(())
}

fn bad_handles_are_refused(like: &Device) -> Result<()> {
    let (application, stranger) = (Application::new(), Application::new());
    let good = application.queue();
    let bad = [
        SyclQueue { context: null_mut(), ..good },
        SyclQueue { device: null_mut(), ..good },
        SyclQueue { queue: null_mut(), ..good },
        SyclQueue { device: good.context, ..good },
    ];
    for queue in bad {
        // SAFETY: the handles are live or null, and a device is only looked up.
        let refusal = unsafe { adopt(like, &queue) }.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InvalidArgument, "{queue:?}: {refusal}");
    }
    application.lend(like, |device, _| {
        // SAFETY: the list is live, and the wrapper is not kept.
        let unknown = unsafe { Stream::from_raw(device, StreamHandle(stranger.list as u64)) };
        assert!(unknown.unwrap_err().to_string().contains("must be adopted first"));
        // SAFETY: both lists are live, and no result is kept.
        let refused = unsafe {
            match device.backend() {
                AnyBackend::LevelZero(backend) => backend.adopt_list(0, good.queue),
                AnyBackend::Sycl(backend) => backend.adopt_queue(&stranger.queue()),
                _ => unreachable!("the suite runs on Intel's backends"),
            }
        };
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidArgument);
        Ok(())
    })?;
    application.end();
    stranger.end();
    Ok(())
}

fn only_the_parts_of_one_gpu_are_peers(first: &Device) -> Result<()> {
    let open = |index| Device::open(first.backend().clone(), index);
    let all = (0..first.backend().device_count()).map(open).collect::<Result<Vec<_>>>()?;
    let (parts, gpus): (Vec<_>, Vec<_>) =
        all.iter().partition(|it| it.name().contains("sub-device"));
    for (gpu, peer) in gpus.iter().flat_map(|gpu| gpus.iter().map(move |peer| (gpu, peer))) {
        let added = Allocator::new(gpu)?.add_peer(peer).map_err(|error| error.kind());
        assert_eq!(added, if gpu == peer { Ok(()) } else { Err(ErrorKind::Unsupported) });
    }
    if let [part, sibling, ..] = parts[..] {
        let allocator = Allocator::new(part)?;
        let mut block = allocator.allocate(3 * MIB, &part.create_stream()?)?;
        block.write(0, b"weft")?;
        allocator.add_peer(sibling)?;
        // SAFETY: the block is live, and the sibling is a peer.
        assert_eq!(unsafe { sibling.create_stream()?.read_to_vec(block.address(), 4) }?, b"weft");
    }
    Ok(())
}

fn every_device_and_sub_device_holds_bytes(first: &Device) -> Result<()> {
    let mut sub_device_count = 0;
    for index in 0..first.backend().device_count() {
        let device = Device::open(first.backend().clone(), index)?;
        let mut block = Allocator::new(&device)?.allocate(3 * MIB, &device.create_stream()?)?;
        sign(&mut block, index.into());
        assert_signed(&block, index.into());
        sub_device_count += usize::from(device.name().contains("sub-device"));
    }
    if StandIn::under(first).is_some() && first.backend().name() == "level-zero" {
        assert_eq!(sub_device_count, 2);
    }
    Ok(())
}
