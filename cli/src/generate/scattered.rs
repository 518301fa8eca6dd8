//! The kinds of trace whose survivors lie scattered among freed memory, and pin its pages.

use super::job::{Block, Endless, Job, Stop};

/// Equal blocks fill the memory. Every other one is freed or, in the next round, all but a few at
/// random, and one block asks for all that they had.
pub fn eviction(job: &mut Job) -> Endless {
    let mut is_regular = true;
    loop {
        let (len, mut blocks) = (job.size(job.peak_bytes / 4096, job.peak_bytes / 512), Vec::new());
        while len <= job.room() {
            blocks.push(job.allocate(len)?);
        }
        if is_regular {
            let mut is_evicted = false;
            let evicted: Vec<_> = blocks
                .extract_if(.., |_| {
                    is_evicted = !is_evicted;
                    is_evicted
                })
                .collect();
            job.free_all(evicted)?;
        } else {
            (0..blocks.len() - blocks.len() / 16)
                .try_for_each(|_| job.free_any(&mut blocks).map(drop))?;
        }
        take_the_rest(job, blocks)?;
        is_regular = !is_regular;
    }
}

/// A model's weights are moved off the device, but for a small tensor between each two, and one
/// block asks for all that they had.
pub fn offload(job: &mut Job) -> Endless {
    let peak = job.peak_bytes;
    loop {
        let (mut weights, mut small) = (Vec::new(), Vec::new());
        while job.room() > peak / 64 {
            let (weight_len, small_len) =
                (job.size(peak / 256, peak / 128), job.size(peak / 32768, peak / 8192));
            weights.push(job.allocate(weight_len)?);
            small.push(job.allocate(small_len)?);
        }
        job.free_all(weights)?;
        take_the_rest(job, small)?;
    }
}

/// Asks for all that is free beside the `survivors`, and then frees everything.
fn take_the_rest(job: &mut Job, mut survivors: Vec<Block>) -> Result<(), Stop> {
    survivors.push(job.allocate(job.room())?);
    job.free_all(survivors)
}

/// Each step has activations of another size, and keeps a small result while the last is live.
pub fn kept_outputs(job: &mut Job) -> Endless {
    let (peak, mut results) = (job.peak_bytes, Vec::new());
    let _weights = job.allocate(peak / 4)?;
    loop {
        let batch = job.size(peak / 64, peak / 16);
        if job.room() < peak / 2 + peak / 4096 {
            job.free_all(std::mem::take(&mut results))?;
        }
        let mut input = job.allocate(batch)?;
        for width in [3, 5, 2] {
            let output = job.allocate(batch * width)?;
            job.free(std::mem::replace(&mut input, output))?;
        }
        results.push(job.allocate(peak / 4096)?);
        job.free(input)?;
    }
}

/// Each request needs scratch memory, now and then very much, and leaves blocks that live for a
/// random time.
pub fn serving(job: &mut Job) -> Endless {
    let (peak, mut kept) = (job.peak_bytes, Vec::new());
    loop {
        let stream = job.below(job.streams as usize) as u32;
        let scratch_len = peak / 3 / (1 + job.below(400));
        let lens: Vec<_> = (0..=job.below(3)).map(|_| job.size(peak / 16384, peak / 512)).collect();
        job.make_room(scratch_len + lens.iter().sum::<usize>(), &mut kept)?;
        let scratch = job.allocate_on(scratch_len, stream)?;
        for len in lens {
            kept.push(job.allocate_on(len, stream)?);
        }
        job.free(scratch)?;
    }
}

/// Each sequence's cache is copied to a longer block as it grows, until a new sequence replaces it.
pub fn kv_cache(job: &mut Job) -> Endless {
    let (step, mut caches) = (job.peak_bytes / 8192, Vec::<Block>::new());
    loop {
        let is_new = caches.len() < 64 || job.below(8) == 0;
        let old = (!is_new).then(|| caches.swap_remove(job.below(caches.len())));
        let len = old.as_ref().map_or_else(|| job.size(step, 32 * step), |old| old.len + step);
        job.make_room(len, &mut caches)?;
        let stream =
            old.as_ref().map_or_else(|| job.below(job.streams as usize) as u32, |old| old.stream);
        caches.push(job.allocate_on(len, stream)?);
        job.free_all(old)?;
    }
}

/// Columns are loaded and filtered, each with a null mask. Any may be spilled to make room, most of
/// all for a sort.
pub fn dataframe(job: &mut Job) -> Endless {
    let (peak, mut columns) = (job.peak_bytes, Vec::new());
    loop {
        let loaded_len = job.size(peak / 8192, peak / 256);
        job.make_room(2 * loaded_len + loaded_len / 32, &mut columns)?;
        let (loaded, kept_len) = (job.allocate(loaded_len)?, job.size(loaded_len / 3, loaded_len));
        columns.extend([job.allocate(kept_len)?, job.allocate(kept_len / 32)?]);
        job.free(loaded)?;
        if job.below(500) == 0 {
            let sort_len = job.size(peak / 16, peak / 4);
            job.make_room(sort_len, &mut columns)?;
            job.allocate(sort_len).and_then(|sort| job.free(sort))?;
        }
    }
}
