//! The time of each driver call, for `check --full`.

use std::time::{Duration, Instant};

use indexmap::IndexMap;
use pageloom::hal::{Access, Bytes, Fence, MemoryKind, PhysicalMemory, PlainMemory, Reservation};
use pageloom::{Device, Result};
use pageloom_hal::conformance::Outcome;

use super::Log;
use crate::failure::Failure;

const ROUNDS: usize = 25;
const PAGE_SIZES: [usize; 3] = [2 << 20, 16 << 20, 64 << 20];

/// The times of each call, in the order of the first calls.
#[derive(Default)]
struct Times(IndexMap<String, Vec<Duration>>);

impl Times {
    fn measure<T>(&mut self, name: impl Into<String>, call: impl FnOnce() -> T) -> T {
        let (start, result) = (Instant::now(), call());
        let elapsed = start.elapsed();
        self.0.entry(name.into()).or_default().push(elapsed);
        result
    }

    fn of_a_page(&mut self, device: &Device, size: usize) -> Result<()> {
        let named = |call| format!("{call}, {}", Bytes(size));
        let addresses = self.measure(named("reserve"), || Reservation::new(device, size))?;
        let memory = self.measure(named("create"), || PhysicalMemory::new(device, size))?;
        let mut mapping = self.measure(named("map"), || addresses.map(0, &memory, Access::None))?;
        self.measure(named("set access"), || mapping.set_access(device, Access::ReadWrite))?;
        self.measure(named("unmap"), || mapping.unmap())?;
        self.measure(named("release"), || memory.release())?;
        self.measure(named("free addresses"), || drop(addresses));
        Ok(())
    }

    fn of_the_other_calls(&mut self, device: &Device) -> Result<()> {
        self.measure("free bytes", || device.free_bytes())?;
        let plain = self.measure("plain allocation, 2 MiB", || {
            PlainMemory::new(device, MemoryKind::Device, 2 << 20)
        })?;
        let (stream, other) =
            (self.measure("create a stream", || device.create_stream())?, device.create_stream()?);
        // SAFETY: the memory has room for the bytes, and the copy is done when the call returns.
        self.measure("write 4 KiB, and wait", || unsafe {
            stream.write(plain.address(), &[0; 4096])
        })?;
        self.measure("plain free, 2 MiB", || plain.free())?;
        let mut fence = self.measure("create a fence", || Fence::new(device))?;
        self.measure("record a fence", || fence.record(&stream))?;
        self.measure("make a stream wait", || other.wait(&fence))?;
        self.measure("query a fence", || fence.has_passed())?;
        self.measure("wait for a fence", || fence.wait())?;
        self.measure("wait for the device", || device.synchronize())
    }

    fn of_all(device: &Device) -> Result<Self> {
        let mut times = Self::default();
        for _ in 0..ROUNDS {
            if device.capabilities().virtual_memory {
                for size in PAGE_SIZES {
                    times.of_a_page(
                        device,
                        size.next_multiple_of(device.granularity().recommended),
                    )?;
                }
            }
            times.of_the_other_calls(device)?;
        }
        Ok(times)
    }
}

pub(super) fn run(device: &Device, log: &mut Log) -> Result<(), Failure> {
    let times = match Times::of_all(device) {
        Ok(times) => times,
        Err(error) => return log.add("timing_of_the_calls", Outcome::Failed(error.to_string())),
    };
    log.say(format_args!("\n{:<28}{:>12}{:>12}", "driver call", "median µs", "longest µs"))?;
    for (name, mut times) in times.0 {
        times.sort();
        let [median, longest] =
            [times.len() / 2, times.len() - 1].map(|at| times[at].as_secs_f64() * 1e6);
        log.say(format_args!("{name:<28}{median:>12.1}{longest:>12.1}"))?;
    }
    Ok(())
}
