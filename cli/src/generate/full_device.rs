//! The kinds of trace that fill a device with large blocks, in sizes that never repeat.

use super::job::{Endless, Job, Stop};

const LAYER_COUNT: usize = 24;
/// What a decoder's layer keeps for the backward pass, in units that grow with the step's tokens.
const ACTIVATIONS: [usize; 9] = [2, 2, 6, 2, 2, 2, 2, 8, 8];
/// The scores of a large vocabulary, in the same units. The loss has three such blocks live at once.
const LOGITS: usize = 500;

/// Each training step has 88% to 100% of the most tokens that fit.
pub fn token_budget(job: &mut Job) -> Endless {
    train(job, |job| 880 + job.below(121))
}

/// Most training steps are short, and about one in twenty-five has the most tokens that fit.
pub fn ragged(job: &mut Job) -> Endless {
    let mut is_first = true;
    train(job, |job| {
        let is_longest = job.below(25) == 0 || std::mem::take(&mut is_first);
        if is_longest { 1000 } else { job.size(50, 800) }
    })
}

/// Trains a decoder. `thousandths` gives each step's share of the most tokens that fit.
fn train(job: &mut Job, mut thousandths: impl FnMut(&mut Job) -> usize) -> Endless {
    let mut weights = Vec::new();
    for _ in 0..4 * LAYER_COUNT {
        weights.push(job.allocate(job.peak_bytes / 2048)?);
    }
    let largest_unit = job.room() / (LAYER_COUNT * ACTIVATIONS.iter().sum::<usize>() + 3 * LOGITS);
    loop {
        let unit = largest_unit * thousandths(job) / 1000;
        training_step(job, unit)?;
    }
}

fn training_step(job: &mut Job, unit: usize) -> Result<(), Stop> {
    let mut kept = Vec::new();
    for width in ACTIVATIONS.repeat(LAYER_COUNT) {
        kept.push(job.allocate(width * unit)?);
    }
    let half_precision = job.allocate(LOGITS / 2 * unit)?;
    let logits = job.allocate(LOGITS * unit)?;
    job.free(half_precision)?;
    let probabilities = job.allocate(LOGITS * unit)?;
    job.free(logits)?;
    let of_the_loss = job.allocate(LOGITS * unit)?;
    let mut gradient = job.allocate(LOGITS * unit)?;
    job.free_all([of_the_loss, probabilities])?;
    while let Some(activation) = kept.pop() {
        let next = job.allocate(activation.len)?;
        job.free_all([std::mem::replace(&mut gradient, next), activation])?;
    }
    job.free(gradient)
}

/// Each step replaces 64 caches by slightly larger ones. After 100 steps they start again.
pub fn decode(job: &mut Job) -> Endless {
    let _weights = job.allocate(job.peak_bytes / 25)?;
    let longest = job.room() / 65;
    loop {
        let growth = (longest / 5000 + job.below(longest / 50_000 + 1)).max(1);
        let mut caches = Vec::new();
        for _ in 0..64 {
            caches.push(job.allocate(longest - 100 * growth)?);
        }
        for _ in 0..100 {
            for cache in &mut caches {
                let longer = job.allocate(cache.len + growth)?;
                job.free(std::mem::replace(cache, longer))?;
            }
        }
        job.free_all(caches)?;
    }
}

/// Each request makes one of hundreds of conversations' caches longer, by a copy, or starts a new one.
pub fn chat(job: &mut Job) -> Endless {
    let (token, mut caches) = ((job.peak_bytes / 600_000).max(1), Vec::new());
    while job.room() > job.peak_bytes / 6 {
        let tokens = 64 + job.below(3536);
        caches.push(job.allocate(tokens * token)?);
    }
    loop {
        let (old, tokens) = (caches.swap_remove(job.below(caches.len())), 16 + job.below(497));
        let goes_on = old.len <= (2000 + job.below(4000)) * token;
        let len = tokens * token + if goes_on { old.len } else { 0 };
        job.make_room(len + tokens * token, &mut caches)?;
        let of_the_request = job.allocate(tokens * token)?;
        caches.push(job.allocate(len)?);
        job.free_all([of_the_request, old])?;
    }
}
