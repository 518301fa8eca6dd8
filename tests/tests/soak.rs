//! Eight threads do everything at once under a tight cap, and check every block that they free.
//!
//! It runs for a second on the backend that `PAGELOOM_BACKEND` names, or for `PAGELOOM_SOAK_SECONDS`.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use pageloom::hal::Access;
use pageloom::resource::{Resource, WholeResource};
use pageloom::share::{Import, ShareableResource};
use pageloom::{Allocation, Allocator, Contents, ErrorKind, GrowableBuffer, Result, Stream, Tag};
use pageloom_tests::{MIB, sleep};

const THREADS: u64 = 8;
const CAP: usize = 640 * MIB;

/// A block with a mark at both ends and in every other MiB.
struct Marked(Allocation, u64);

impl Marked {
    fn offsets(len: usize) -> impl Iterator<Item = usize> {
        (0..len - 16).step_by(2 * MIB).chain([len - 8])
    }

    fn new(mut block: Allocation, mark: u64) -> Result<Self> {
        for offset in Self::offsets(block.len()) {
            block.write(offset, &(mark ^ offset as u64).to_le_bytes())?;
        }
        Ok(Self(block, mark))
    }

    fn check(&self) -> Result<()> {
        for offset in Self::offsets(self.0.len()) {
            let found = self.0.read_to_vec(offset..offset + 8)?;
            assert_eq!(found, (self.1 ^ offset as u64).to_le_bytes(), "{:?} at {offset}", self.0);
        }
        Ok(())
    }
}

struct Worker<'a> {
    allocator: &'a Allocator,
    /// Blocks on their way to another thread.
    mailbox: &'a Mutex<Vec<Marked>>,
    dice: fastrand::Rng,
    stream: Stream,
    blocks: Vec<Marked>,
}

impl Worker<'_> {
    fn len(&mut self) -> usize {
        (32.0 * 2f64.powf(21.0 * self.dice.f64())) as usize
    }

    fn step(&mut self) -> Result<()> {
        let (len, mark, allocator) = (self.len(), self.dice.u64(..), self.allocator);
        if self.blocks.len() >= 12 {
            let block = self.blocks.swap_remove(self.dice.usize(..12));
            block.check()?;
            if self.dice.u8(..8) == 0 {
                self.mailbox.lock().unwrap().push(block);
            }
            return Ok(());
        }
        let block = match self.dice.u32(..200) {
            0 => return allocator.trim().map(drop),
            1 => return self.sleep(len, mark),
            2 => return self.grow(len, mark),
            3 if allocator.device().capabilities().export => return self.share(len, mark),
            4 => return allocator.device().create_stream().map(|stream| self.stream = stream),
            5 => return self.leave_large_pages(),
            6..=30 => return self.receive(),
            31..=33 => Resource::new(WholeResource::under(allocator)).allocate(len, &self.stream),
            _ => allocator.allocate(len, &self.stream),
        };
        self.blocks.push(Marked::new(block?, mark)?);
        Ok(())
    }

    /// Leaves pages above a granule idle, which smaller blocks then cut.
    fn leave_large_pages(&self) -> Result<()> {
        self.allocator.trim()?;
        self.allocator.allocate(256 * MIB, &self.stream).map(drop)
    }

    /// Frees another thread's block behind a copy that is still queued.
    fn receive(&mut self) -> Result<()> {
        let Some(Marked(block, mark)) = self.mailbox.lock().unwrap().pop() else { return Ok(()) };
        let copy = self.allocator.allocate(block.len(), &self.stream)?;
        // SAFETY: the source is freed behind this stream, and the copy is this stream's own.
        unsafe {
            self.stream.copy_on_device(copy.address(), block.address(), block.len().min(64))
        }?;
        block.free_on(&self.stream)?;
        assert_eq!(copy.read_to_vec(0..8)?, mark.to_le_bytes());
        Ok(())
    }

    fn sleep(&self, len: usize, mark: u64) -> Result<()> {
        let tag = Tag::new(self.allocator);
        let block = Marked::new(tag.allocate(len.min(8 * MIB), &self.stream)?, mark)?;
        sleep(&tag, Contents::Save)?;
        tag.wake()?;
        block.check()
    }

    fn grow(&self, len: usize, mark: u64) -> Result<()> {
        let mut buffer = GrowableBuffer::new(self.allocator, len, &self.stream)?;
        buffer.resize(8)?;
        buffer.write(0, &mark.to_le_bytes())?;
        [len, 8, len / 2].into_iter().try_for_each(|len| buffer.resize(len))?;
        assert_eq!(buffer.read_to_vec(0..8)?, mark.to_le_bytes());
        Ok(())
    }

    fn share(&self, len: usize, mark: u64) -> Result<()> {
        let shareable = ShareableResource::under(self.allocator)?;
        let block = Resource::new(shareable.clone()).allocate(len.min(4 * MIB), &self.stream)?;
        let block = Marked::new(block, mark)?;
        let ticket = shareable.export(block.0.address(), Access::ReadWrite)?;
        let import = Import::open(self.allocator, &ticket, Access::ReadWrite)?;
        drop(block);
        assert_eq!(import.read_to_vec(0..8)?, mark.to_le_bytes());
        Ok(())
    }

    /// Returns how many steps it took, and how many of them ran out of memory.
    fn run(mut self, end: Instant) -> (u64, u64) {
        let (mut steps, mut refusals) = (0, 0);
        while Instant::now() < end || steps < 500 {
            match self.step() {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => refusals += 1,
                result => result.unwrap(),
            }
            steps += 1;
        }
        self.blocks.iter().for_each(|block| block.check().unwrap());
        (steps, refusals)
    }
}

#[test]
fn no_byte_changes_and_nothing_leaks() {
    let seconds = std::env::var("PAGELOOM_SOAK_SECONDS").map_or(1.0, |text| text.parse().unwrap());
    let device = pageloom::open_device(0).unwrap();
    for aliasing in [true, false] {
        let builder = Allocator::builder(&device).cap_bytes(CAP).aliasing(aliasing);
        let (allocator, mailbox) = (&builder.build().unwrap(), &Mutex::default());
        drop(allocator.allocate(CAP, &device.create_stream().unwrap()).unwrap());
        let end = Instant::now() + Duration::from_secs_f64(seconds / 2.0);
        let counts: Vec<_> = std::thread::scope(|scope| {
            let start = |seed| {
                let (dice, stream) =
                    (fastrand::Rng::with_seed(seed), device.create_stream().unwrap());
                scope.spawn(move || {
                    Worker { allocator, mailbox, dice, stream, blocks: Vec::new() }.run(end)
                })
            };
            let threads: Vec<_> = (0..THREADS).map(start).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        mailbox.lock().unwrap().drain(..).for_each(|block| block.check().unwrap());
        allocator.audit().unwrap();
        pageloom_tests::eventually(|| {
            allocator.trim().is_ok() && allocator.stats().held_bytes == 0
        });

        let (stats, (steps, refusals)): (_, (Vec<_>, Vec<_>)) =
            (allocator.stats(), counts.into_iter().unzip());
        let moves = stats.moved_page_count;
        assert!(stats.live_bytes == 0 && stats.peak_held_bytes <= CAP && moves > 0);
        let [steps, refusals] = [steps, refusals].map(|counts| counts.iter().sum::<u64>());
        println!(
            "{device}, aliasing {aliasing}: {steps} steps, {refusals} out of memory, {moves} moves"
        );
    }
}
