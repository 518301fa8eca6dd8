//! A decoder's KV cache that grows in place, and whose prompt is shared by several requests. The kernels run
//! through cudarc. It needs an NVIDIA GPU and NVRTC.
//!
//! `cargo run --release -p pageloom --features cudarc-0-19 --example kv_cache`

use std::error::Error;
use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, DeviceSlice, LaunchConfig, PushKernelArg,
};
use pageloom::Allocator;
use pageloom::hal::Bytes;
use pageloom::resource::cudarc_0_19::{CudaAllocator, CudaGrowableBuffer};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Each token has a key and a value of this many numbers.
const WIDTH: usize = 1024;
const PER_TOKEN: usize = 2 * WIDTH;
/// A cache reserves addresses for this many tokens, and has memory only for those that it holds.
const MOST_TOKENS: usize = 128 << 10;
const PROMPT_TOKENS: usize = 4000;
const NEW_TOKENS: usize = 100;
const REQUESTS: u32 = 4;

const KERNELS: &str = r#"
// Stands for a model's projections. Each block writes the key and the value of one token.
extern "C" __global__ void project(float *rows, const unsigned *tokens) {
    float *row = rows + 2ull * blockIdx.x * blockDim.x;
    row[threadIdx.x] = __sinf((tokens[blockIdx.x] % 97 + 1) * 0.01f * threadIdx.x);
    row[blockDim.x + threadIdx.x] = (tokens[blockIdx.x] * 31 + threadIdx.x) % 101;
}

// Attends from the last token to all of them, and derives the next token. The cache is one plain array, so there is
// no table of blocks to follow.
extern "C" __global__ void attend(const float *cache, unsigned long long count, unsigned *next) {
    const float query = cache[2 * (count - 1) * blockDim.x + threadIdx.x];
    float weights = 0, sum = 0;
    for (const float *row = cache; row < cache + 2 * count * blockDim.x; row += 2 * blockDim.x) {
        const float weight = __expf(query * row[threadIdx.x]);
        weights += weight;
        sum += weight * row[blockDim.x + threadIdx.x];
    }
    atomicAdd(next, static_cast<unsigned>(1000 * sum / weights));
}
"#;

struct Model {
    allocator: Allocator,
    project: CudaFunction,
    attend: CudaFunction,
}

fn grid(blocks: usize) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (blocks as u32, 1, 1),
        block_dim: (WIDTH as u32, 1, 1),
        shared_mem_bytes: 0,
    }
}

impl Model {
    fn new_cache(&self, stream: &Arc<CudaStream>) -> Result<CudaGrowableBuffer<f32>> {
        Ok(CudaGrowableBuffer::new(&self.allocator, MOST_TOKENS * PER_TOKEN, stream)?)
    }

    /// Adds `tokens` to the cache. The cache keeps its address, and none of its bytes is copied.
    fn append(&self, cache: &mut CudaGrowableBuffer<f32>, tokens: &[u32]) -> Result<()> {
        let (stream, end) = (Arc::clone(cache.stream()), cache.len());
        cache.resize(end + tokens.len() * PER_TOKEN)?;
        let (mut rows, on_device) = (cache.slice_mut(end..)?, stream.clone_htod(tokens)?);
        let mut launch = stream.launch_builder(&self.project);
        // SAFETY: these are the kernel's arguments, and each block has a token and a row.
        unsafe { launch.arg(&mut rows).arg(&on_device).launch(grid(tokens.len())) }?;
        Ok(())
    }

    /// Continues the cache with `first`, and returns the tokens that follow.
    fn decode(&self, cache: &mut CudaGrowableBuffer<f32>, first: u32) -> Result<Vec<u32>> {
        let stream = Arc::clone(cache.stream());
        let (scratch, mut tokens) =
            (CudaAllocator::new(self.allocator.clone(), &stream)?, vec![first]);
        for step in 0..NEW_TOKENS {
            self.append(cache, &tokens[step..])?;
            let (count, mut next) =
                ((cache.len() / PER_TOKEN) as u64, scratch.alloc_zeros::<u32>(1)?);
            let mut launch = stream.launch_builder(&self.attend);
            // SAFETY: these are the kernel's arguments. It reads `count` rows, and writes one number.
            unsafe { launch.arg(&*cache).arg(&count).arg(&mut next).launch(grid(1)) }?;
            tokens.extend(stream.clone_dtoh(&next)?);
        }
        Ok(tokens)
    }
}

fn main() -> Result<()> {
    // First, because cudarc panics if there is no driver.
    let allocator = Allocator::shared(&pageloom::open_gpu(0)?)?;
    let context = CudaContext::new(0)?;
    let module = context.load_module(cudarc::nvrtc::compile_ptx(KERNELS)?)?;
    let model = Model {
        allocator,
        project: module.load_function("project")?,
        attend: module.load_function("attend")?,
    };

    let prompt: Vec<u32> = (0..PROMPT_TOKENS as u32).collect();
    let mut of_the_prompt = model.new_cache(&context.new_stream()?)?;
    model.append(&mut of_the_prompt, &prompt)?;

    // Each request gets a stream, and a fork that shares the prompt's pages.
    let mut requests = Vec::new();
    for first in 0..REQUESTS {
        let mut cache = of_the_prompt.fork(of_the_prompt.len(), &context.new_stream()?)?;
        requests.push((model.decode(&mut cache, first)?, cache));
    }
    let as_copies: usize = requests.iter().map(|(_, cache)| cache.num_bytes()).sum();
    let held = model.allocator.stats().held_bytes;
    println!("{REQUESTS} caches of {} in all are held in {}", Bytes(as_copies), Bytes(held));
    assert!(held < as_copies / 2);

    // A cache that shares nothing gives the same tokens.
    for (first, (tokens, _)) in (0..).zip(&requests) {
        let mut alone = model.new_cache(&context.new_stream()?)?;
        model.append(&mut alone, &prompt)?;
        assert_eq!(&model.decode(&mut alone, first)?, tokens);
    }
    assert_ne!(requests[0].0[1..], requests[1].0[1..]);
    Ok(())
}
