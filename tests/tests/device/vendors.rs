//! Two vendors' devices in one process.

use libtest_mimic::{Completion, Failed};
use pageloom::backends::BackendKind;
use pageloom::{Allocator, Device, ErrorKind};
use pageloom_tests::{MIB, assert_signed, sign};

pub fn tests() -> Vec<(&'static str, crate::Test)> {
    vec![("a_cuda_device_works_beside_it", Box::new(a_cuda_device_works_beside_it))]
}

fn a_cuda_device_works_beside_it(device: &Device) -> Result<Completion, Failed> {
    let cuda = match BackendKind::Cuda.load() {
        Ok(backend) => Device::open(backend, 0)?,
        Err(error) => return Ok(Completion::ignored_with(error.to_string())),
    };
    let (allocator, stream) = (Allocator::new(device)?, device.create_stream()?);
    let foreign = cuda.create_stream()?;
    let mut blocks = [
        allocator.allocate(3 * MIB, &stream)?,
        Allocator::new(&cuda)?.allocate(3 * MIB, &foreign)?,
    ];
    (0..).zip(&mut blocks).for_each(|(tag, block)| sign(block, tag));
    (0..).zip(&blocks).for_each(|(tag, block)| assert_signed(block, tag));

    assert!(!device.is_accessible_from(&cuda)?);
    let refusals = [allocator.allocate(1, &foreign).err(), stream.wait(&foreign.record()?).err()];
    assert_eq!(refusals.map(|error| Some(error?.kind())), [Some(ErrorKind::InvalidArgument); 2]);
    Ok(Completion::Completed)
}
