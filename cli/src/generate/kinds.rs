//! The kinds of trace whose sizes are hard.

use std::collections::VecDeque;

use super::job::{Endless, Job};

/// Buffers that are each replaced by a larger one, as a cache is that grows by copying.
pub fn growing(job: &mut Job) -> Endless {
    const BUFFERS: usize = 24;
    let largest = job.peak_bytes / BUFFERS;
    let (smallest, mut buffers) = (largest / 64, Vec::new());
    loop {
        let larger = job.allocate(smallest + job.progress(largest - smallest))?;
        if buffers.len() == BUFFERS - 1 {
            job.free_any(&mut buffers)?;
        }
        buffers.push(larger);
    }
}

/// After each big block comes a small one, which outlives hundreds of big ones.
pub fn long_lived(job: &mut Job) -> Endless {
    let peak = job.peak_bytes;
    let small_share = peak / 10;
    let (mut big, mut small, mut small_bytes) = (Vec::new(), Vec::new(), 0);
    loop {
        let (big_len, small_len) = (job.size(peak / 512, peak / 8), job.size(512, peak / 2048));
        while small_bytes + small_len > small_share {
            small_bytes -= job.free_any(&mut small)?;
        }
        job.make_room(big_len + (small_share - small_bytes), &mut big)?;
        big.push(job.allocate(big_len)?);
        small.push(job.allocate(small_len)?);
        small_bytes += small_len;
    }
}

/// Each phase frees all but a twentieth of the blocks, and fills the memory with other sizes.
pub fn phases(job: &mut Job) -> Endless {
    const PHASES: usize = 12;
    let (mut blocks, mut is_fine) = (Vec::new(), false);
    loop {
        let (phase, survivors) = (job.progress(PHASES), blocks.len() / 20);
        while blocks.len() > survivors {
            job.free_any(&mut blocks)?;
        }
        is_fine = !is_fine;
        let largest = job.peak_bytes >> (job.below(4) + if is_fine { 9 } else { 3 });
        while job.progress(PHASES) == phase {
            let len = job.size(largest / 16, largest);
            job.make_room(len, &mut blocks)?;
            blocks.push(job.allocate(len)?);
        }
    }
}

/// Producers fill a queue in bursts. Consumers empty it, with a scratch block for each item.
pub fn producer_consumer(job: &mut Job) -> Endless {
    let (producers, largest) = (job.streams as usize / 2, job.peak_bytes / 32);
    let mut queue = VecDeque::new();
    loop {
        let producer = job.below(producers) as u32;
        for _ in 0..job.size(1, 64) {
            let len = job.size(largest / 256, largest);
            // The consumer's scratch block must fit too.
            if len + largest > job.room() {
                break;
            }
            queue.push_back(job.allocate_on(len, producer)?);
        }
        let consumer = (producers + job.below(job.streams as usize - producers)) as u32;
        for item in queue.drain(..job.size(1, 48).min(queue.len())) {
            let len = job.size(item.len / 4, item.len);
            let scratch = job.allocate_on(len, consumer)?;
            job.free_on(item, consumer)?;
            job.free(scratch)?;
        }
    }
}

/// `count` blocks, of which any may be the next to be replaced.
pub fn many_blocks(job: &mut Job, count: usize) -> Endless {
    // The mean of sizes over twelve octaves is an eighth of the largest.
    let largest = (job.peak_bytes / count / 2).saturating_mul(15);
    let mut blocks = Vec::new();
    loop {
        if blocks.len() == count {
            job.free_any(&mut blocks)?;
        }
        let still_to_come = count - blocks.len() - 1;
        let len = job.size(largest >> 12, largest).min(job.room() - still_to_come);
        blocks.push(job.allocate(len)?);
    }
}
