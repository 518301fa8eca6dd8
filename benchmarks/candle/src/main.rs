//! Decodes greedily with a made-up model, whose KV cache grows by concatenation as in candle's own models.
//! Prints one JSON object. With `--keep`, it first raises the release threshold of the driver's pool.

use std::time::Instant;

use candle_core::cuda::cudarc::driver::sys;
use candle_core::{D, DType, Device, Result, Tensor};

#[cfg(feature = "pageloom")]
pageloom_abi::serve_cuda_allocations!();

const LAYERS: usize = 16;
const HEADS: usize = 16;
const HEAD_SIZE: usize = 128;
const WIDTH: usize = HEADS * HEAD_SIZE;
const VOCABULARY: usize = 32_000;
/// Each request's batch and the length of its prompt.
const REQUESTS: [(usize, usize); 4] = [(8, 512), (32, 256), (4, 2048), (16, 1024)];
const NEW_TOKENS: usize = 192;

struct Layer {
    attention_in: Tensor,
    attention_out: Tensor,
    up: Tensor,
    down: Tensor,
}

fn weights(rows: usize, columns: usize, device: &Device) -> Result<Tensor> {
    Tensor::randn(0f32, (rows as f32).powf(-0.5), (rows, columns), device)?.to_dtype(DType::BF16)
}

fn normalised(x: &Tensor) -> Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1e-3)?.sqrt()?)
}

impl Layer {
    fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            attention_in: weights(WIDTH, 3 * WIDTH, device)?,
            attention_out: weights(WIDTH, WIDTH, device)?,
            up: weights(WIDTH, 4 * WIDTH, device)?,
            down: weights(4 * WIDTH, WIDTH, device)?,
        })
    }

    /// `x` has a row for each token of each of `batch` sequences.
    fn forward(&self, x: &Tensor, batch: usize, cache: &mut Option<[Tensor; 2]>) -> Result<Tensor> {
        let all = normalised(x)?.matmul(&self.attention_in)?;
        let heads = |part| {
            let columns = all.narrow(1, part * WIDTH, WIDTH)?;
            columns.reshape((batch, (), HEADS, HEAD_SIZE))?.transpose(1, 2)?.contiguous()
        };
        let (queries, mut keys, mut values) = (heads(0)?, heads(1)?, heads(2)?);
        if let Some([old_keys, old_values]) = cache.take() {
            keys = Tensor::cat(&[&old_keys, &keys], 2)?;
            values = Tensor::cat(&[&old_values, &values], 2)?;
        }
        let scores = (queries.matmul(&keys.t()?)? / (HEAD_SIZE as f64).sqrt())?;
        let shares = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
        let shares = shares.broadcast_div(&shares.sum_keepdim(D::Minus1)?)?;
        let mixed = shares.matmul(&values)?.transpose(1, 2)?.reshape(((), WIDTH))?;
        *cache = Some([keys, values]);
        let x = (x + mixed.matmul(&self.attention_out)?)?;
        &x + normalised(&x)?.matmul(&self.up)?.silu()?.matmul(&self.down)?
    }
}

fn raise_the_release_threshold() {
    let (mut pool, mut most) = (std::ptr::null_mut(), u64::MAX);
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the driver writes one handle, and reads one 64-bit number.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, 0).result().unwrap();
        sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut most).cast()).result().unwrap();
    }
}

fn main() -> Result<()> {
    let device = Device::new_cuda(0)?;
    if std::env::args().any(|argument| argument == "--keep") {
        raise_the_release_threshold();
    }
    device.set_seed(0)?;
    let layers = (0..LAYERS).map(|_| Layer::new(&device)).collect::<Result<Vec<_>>>()?;
    let (embedding, head) = (weights(VOCABULARY, WIDTH, &device)?, weights(WIDTH, VOCABULARY, &device)?);
    device.synchronize()?;

    let (start, mut checksum) = (Instant::now(), 0u32);
    for (batch, prompt) in REQUESTS {
        let mut caches = vec![None; LAYERS];
        let mut tokens: Vec<_> = (0..batch * prompt).map(|at| (at * 7919 % VOCABULARY) as u32).collect();
        for _ in 0..NEW_TOKENS {
            let mut x = embedding.index_select(&Tensor::new(&tokens[..], &device)?, 0)?;
            for (layer, cache) in layers.iter().zip(&mut caches) {
                x = layer.forward(&x, batch, cache)?;
            }
            let last = x.reshape((batch, (), WIDTH))?.narrow(1, tokens.len() / batch - 1, 1)?;
            let logits = normalised(&last.squeeze(1)?.contiguous()?)?.matmul(&head)?;
            tokens = logits.argmax(D::Minus1)?.to_vec1()?;
            for &token in &tokens {
                checksum = checksum.wrapping_mul(31).wrapping_add(token);
            }
        }
    }
    println!("{{\"result\": {checksum}, \"seconds\": {:.3}}}", start.elapsed().as_secs_f64());
    Ok(())
}
