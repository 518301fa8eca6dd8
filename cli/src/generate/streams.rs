//! The kinds of trace that have very many streams.

use super::job::{Block, Endless, Job};

/// The streams take turns at most of the memory, and each keeps a small result until its next turn.
pub fn task_streams(job: &mut Job) -> Endless {
    let result_len = job.peak_bytes / 128 / job.streams as usize;
    let mut results: Vec<Option<Block>> = (0..job.streams).map(|_| None).collect();
    loop {
        for (stream, result) in (0..).zip(&mut results) {
            let mut work = Vec::new();
            while job.room() > job.peak_bytes / 6 {
                let len = job.size(job.peak_bytes / 32, job.peak_bytes / 8);
                work.push(job.allocate_on(len, stream)?);
            }
            job.free_all(result.take())?;
            *result = Some(job.allocate_on(result_len, stream)?);
            job.free_all(work)?;
        }
    }
}

/// Each task has the next stream, a tiny block and a large one, and leaves nothing live.
pub fn short_streams(job: &mut Job) -> Endless {
    loop {
        for stream in 0..job.streams {
            let tiny_len = job.size(256, 8192);
            let tiny = job.allocate_on(tiny_len, stream)?;
            let large = job.allocate_on(job.peak_bytes - 8192, stream)?;
            job.free_all([tiny, large])?;
        }
    }
}

/// Beside a large job, each stream has one tiny block, which it replaces now and then.
pub fn tiny_streams(job: &mut Job) -> Endless {
    let largest = (job.peak_bytes / 16 / job.streams as usize).min(8192);
    let part = (job.peak_bytes - largest * job.streams as usize) / 64;
    let _job = (0..64).map(|_| job.allocate_on(part, 0)).collect::<Result<Vec<_>, _>>()?;
    let mut blocks: Vec<Option<Block>> = (0..job.streams).map(|_| None).collect();
    loop {
        for (stream, block) in (0..).zip(&mut blocks) {
            job.free_all(block.take())?;
            let len = job.size(largest / 16, largest);
            *block = Some(job.allocate_on(len, stream)?);
        }
    }
}
