//! A Rust program beside the `libpageloom.so` that its argument names. `test_stream_ordered.py` runs it with a cap of 64 MiB.

use std::error::Error;

use libloading::Library;
use pageloom::{Address, Allocator, ErrorKind};

const SIZE: usize = 40 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let device = pageloom::open_device(0)?;
    let (allocator, stream) = (Allocator::shared(&device)?, device.create_stream()?);
    // SAFETY: these are the signatures in `pageloom.h`. No work uses the C library's blocks.
    unsafe {
        let library = Library::new(std::env::args().nth(1).ok_or("expected a library")?)?;
        let malloc =
            library.get::<unsafe extern "C" fn(usize, i32, usize) -> u64>(b"pageloom_malloc")?;
        let free = library.get::<unsafe extern "C" fn(u64, usize, i32, usize)>(b"pageloom_free")?;

        let theirs = malloc(SIZE, 0, 0);
        assert_eq!(pageloom::owner_of(Address(theirs + 5)).map(|owner| owner.len), Some(SIZE));
        assert_eq!(allocator.allocate(SIZE, &stream).unwrap_err().kind(), ErrorKind::OutOfMemory);

        // Each gets the pages that the other has left idle.
        free(theirs, SIZE, 0, 0);
        let ours = allocator.allocate(SIZE, &stream)?;
        assert_eq!(malloc(SIZE, 0, 0), 0);
        drop(ours);
        assert_ne!(malloc(SIZE, 0, 0), 0);
    }
    Ok(())
}
