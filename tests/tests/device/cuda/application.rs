//! Pageloom inside an application that has a context and streams of its own.

use pageloom::backends::CudaBackend;
use pageloom::hal::StreamHandle;
use pageloom::{Allocator, Device, ErrorKind, Result, Stream};
use pageloom_tests::MIB;

use super::{INVALID_HANDLE, SUCCESS, cu, made, must, read};

mod here {
    use super::*;

    crate::tests![
        it_works_in_an_adopted_context_and_leaves_it_alive,
        the_threads_context_stays_as_it_was,
        a_null_context_is_refused,
    ];
}

pub fn tests() -> Vec<(&'static str, crate::Test)> {
    here::tests().into_iter().chain(crate::child::tests(super::troubles::ON_ANY_DRIVER)).collect()
}

fn it_works_in_an_adopted_context_and_leaves_it_alive(primary: &Device) -> Result<()> {
    let context = made!(cuCtxCreate_v2(0u32, 0i32));
    let (own_stream, own_event) = (made!(cuStreamCreate(1u32)), made!(cuEventCreate(2u32)));
    made!(cuCtxPopCurrent_v2());
    {
        // SAFETY: the context and its stream outlive this block.
        let (backend, index) = unsafe { CudaBackend::adopt(context as *mut _) }?;
        let device = Device::open(backend.into(), index)?;
        // SAFETY: as above.
        let stream = unsafe { Stream::from_raw(&device, StreamHandle(own_stream)) }?;
        let mut block = Allocator::new(&device)?.allocate(3 * MIB, &stream)?;
        block.write(2 * MIB, b"weft")?;
        let streams = [device.create_stream()?, primary.create_stream()?];

        must!(cuCtxPushCurrent_v2(context));
        assert_eq!(&read(block.address().0 + 2 * MIB as u64), b"weft");
        // An event can be recorded only on a stream of its own context.
        let recorded = streams.map(|stream| cu!(cuEventRecord(own_event, stream.handle().0)));
        assert_eq!(recorded, [SUCCESS, INVALID_HANDLE]);
    }
    must!(cuStreamSynchronize(own_stream));
    must!(cuStreamDestroy_v2(own_stream));
    must!(cuEventDestroy_v2(own_event));
    must!(cuCtxDestroy_v2(context));
    Ok(())
}

fn the_threads_context_stays_as_it_was(device: &Device) -> Result<()> {
    let work = || {
        let before = made!(cuCtxGetCurrent());
        Allocator::new(device)?.allocate(MIB, &device.create_stream()?)?.write(0, b"weft")?;
        assert_eq!(made!(cuCtxGetCurrent()), before);
        Ok(())
    };
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap()?;
    let context = made!(cuCtxCreate_v2(0u32, 0i32));
    let worked = work();
    must!(cuCtxDestroy_v2(context));
    worked
}

fn a_null_context_is_refused(_: &Device) -> Result<()> {
    // SAFETY: null is allowed.
    let refusal = unsafe { CudaBackend::adopt(std::ptr::null_mut()) }.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidArgument);
    Ok(())
}
