//! One long prompt's KV cache, shared by many requests that each add tokens of their own.

use std::time::{Duration, Instant};

use pageloom::{Allocator, GrowableBuffer, Result, Stream};

const MIB: usize = 1 << 20;
const PAGE: usize = 8 * MIB;
const PREFIX: usize = 1024 * MIB;
const TAIL: usize = 8 * MIB;
const CAPACITY: usize = 2 * PREFIX;
const REQUESTS: u8 = 64;

/// The byte that fills the prefix's page at `offset`. No request's tail has it.
fn prefix_byte(offset: usize) -> u8 {
    REQUESTS + (offset / PAGE) as u8
}

fn main() -> Result<()> {
    let device = pageloom::open_device(0)?;
    if !(device.capabilities().aliasing && device.capabilities().enforced_read_only) {
        println!("skipped: {device} cannot share read-only pages, so each fork would be a copy");
        return Ok(());
    }
    let (allocator, stream) = (Allocator::new(&device)?, device.create_stream()?);
    let mut prompt = GrowableBuffer::with_page_bytes(&allocator, CAPACITY, PAGE, &stream)?;
    prompt.resize(PREFIX)?;
    for offset in (0..PREFIX).step_by(PAGE) {
        prompt.fill(offset..offset + PAGE, prefix_byte(offset))?;
    }
    let copy_times = (0..3).map(|_| time_a_copy(&allocator, &prompt, &stream));
    let copy_time = median(copy_times.collect::<Result<_>>()?);
    allocator.reset_peaks();

    let (mut requests, mut fork_times) = (Vec::new(), Vec::new());
    for number in 0..REQUESTS {
        let stream = device.create_stream()?;
        let start = Instant::now();
        let mut request = prompt.fork(PREFIX, &stream)?;
        stream.synchronize()?;
        fork_times.push(start.elapsed());
        request.resize(PREFIX + TAIL)?;
        request.fill(PREFIX..PREFIX + TAIL, number)?;
        requests.push(request);
    }

    // The requests keep the prefix alive.
    drop(prompt);
    allocator.trim()?;
    (0..).zip(&requests).try_for_each(|(number, request)| check(request, number))?;
    let (held, needed) = (allocator.stats().peak_held_bytes, PREFIX + requests.len() * TAIL);
    let ratio = held as f64 / needed as f64;
    assert!(ratio <= 1.02, "{held} bytes were held for {needed}");
    drop(requests);
    allocator.trim()?;
    assert_eq!(allocator.stats().held_bytes, 0);

    println!("{REQUESTS} forks of {} MiB on {device} ({})", PREFIX / MIB, device.name());
    println!("held / (prefix + tails): {} / {} MiB = {ratio:.3}", held / MIB, needed / MIB);
    println!("a fork takes {:.2?}, and a copy {copy_time:.2?}", median(fork_times));
    Ok(())
}

/// Checks both ends of each shared page, and all of the tail.
fn check(request: &GrowableBuffer, number: u8) -> Result<()> {
    assert_eq!(request.shared_bytes(), PREFIX);
    for page in (0..PREFIX).step_by(PAGE) {
        for offset in [page, page + PAGE - 8] {
            assert_eq!(request.read_to_vec(offset..offset + 8)?, [prefix_byte(page); 8]);
        }
    }
    assert!(request.read_to_vec(PREFIX..PREFIX + TAIL)? == vec![number; TAIL]);
    Ok(())
}

/// How long it takes to give a request the prefix in pages of its own.
fn time_a_copy(
    allocator: &Allocator,
    prompt: &GrowableBuffer,
    stream: &Stream,
) -> Result<Duration> {
    stream.synchronize()?;
    let start = Instant::now();
    let mut copy = GrowableBuffer::with_page_bytes(allocator, CAPACITY, PAGE, stream)?;
    copy.resize(PREFIX)?;
    // SAFETY: both buffers have pages of their own there, and free them in this stream's order.
    unsafe { stream.copy_on_device(copy.address(), prompt.address(), PREFIX) }?;
    stream.synchronize()?;
    let time = start.elapsed();
    drop(copy);
    allocator.trim().map(|_| time)
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}
