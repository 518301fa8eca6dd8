//! Processes of one user that share a device, and give each other its memory. There is no daemon.
//!
//! A request that would fail first asks the neighbours for their idle pages. That needs no change to any program.
//!
//! A program can also mark when it uses the GPU, with [`turn`]. Between its turns, its live pages go to the host if a
//! neighbour needs the room. They keep their addresses and bytes, and the next turn brings them back. A process that
//! takes no turns never loses a live page.
//!
//! ```
//! let device = pageloom::open_device(0)?;
//! let (allocator, stream) = (pageloom::Allocator::new(&device)?, device.create_stream()?);
//! // SAFETY: the block below is used only within turns.
//! unsafe { allocator.take_turns() };
//!
//! let turn = pageloom::neighbours::turn()?;
//! let mut weights = allocator.allocate(8 << 20, &stream)?;
//! weights.write(0, b"weft")?;
//! drop(turn); // from here on, a neighbour can have those pages
//!
//! let _turn = pageloom::neighbours::turn()?;
//! assert_eq!(weights.read_to_vec(0..4)?, b"weft");
//! # Ok::<(), pageloom::Error>(())
//! ```

mod asking;
mod message;
mod processes;
mod server;
mod turns;

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use pageloom_hal::{Backend, Device, Result};

use crate::base::{PerProcess, lock_anyway};
pub use processes::{Process, Role, processes};
pub use turns::{Turn, try_turn, turn, turn_at_once};
#[doc(hidden)]
pub use turns::{begin_turn, end_turn};

/// An allocator of any backend. A method that takes `bytes` releases or moves about `bytes`, and returns the exact count.
pub(crate) trait Member: Send + Sync {
    fn figures(&self) -> Result<Figures>;
    /// The device's free bytes that the allocator may take.
    fn free_bytes(&self) -> usize;
    /// How many more bytes should stay free, for libraries that allocate from the driver.
    fn spare_bytes(&self) -> usize;
    fn release_idle(&self, bytes: usize) -> Result<usize>;
    /// The process is between two turns, and stays so during the call.
    fn swap_out(&self, bytes: usize) -> Result<usize>;
    /// The process is about to begin a turn. This never brings more than `bytes`.
    fn swap_in(&self, bytes: usize) -> Result<usize>;
    fn forget_the_claim(&self);
}

/// Bytes on one device.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Figures {
    pub live: usize,
    pub idle: usize,
    /// The part of `live` that is on the host, for any reason.
    pub host: usize,
    /// The pages in use that could be swapped out between two turns.
    pub movable: usize,
    pub swapped: usize,
    /// How much more a turn is expected to need than is held now.
    pub claimed: usize,
}

/// This process's part in the neighbourhood of one device. It lives as long as the process.
pub(crate) struct Neighbours {
    /// The names of all sockets of the device start with this.
    device: String,
    own_name: String,
    members: Mutex<Vec<Weak<dyn Member>>>,
}

fn all_devices() -> MutexGuard<'static, Vec<Arc<Neighbours>>> {
    static ALL: PerProcess<Mutex<Vec<Arc<Neighbours>>>> = PerProcess::new();
    lock_anyway(ALL.get())
}

/// Makes `member` a neighbour on `device`. Returns `None` if no other process can be one.
pub(crate) fn join<B: Backend>(
    device: &Device<B>,
    member: Weak<dyn Member>,
) -> Option<Arc<Neighbours>> {
    let uuid = device.uuid().filter(|_| !device.is_private())?;
    let (name, mut all) =
        (format!("{}{}-{uuid:032x}-", message::NAME, device.backend().name()), all_devices());
    let neighbours = match all.iter().find(|known| known.device == name) {
        Some(known) => Arc::clone(known),
        None => {
            let new = server::start(name)
                .inspect_err(|error| tracing::warn!(%error, "{device} has no neighbours"))
                .ok()?;
            all.push(Arc::clone(&new));
            new
        }
    };
    let mut members = lock_anyway(&neighbours.members);
    members.retain(|member| member.strong_count() > 0);
    members.push(member);
    drop(members);
    Some(neighbours)
}

impl Neighbours {
    fn members(&self) -> Vec<Arc<dyn Member>> {
        lock_anyway(&self.members).iter().filter_map(Weak::upgrade).collect()
    }

    /// The sums over this process's allocators. An allocator that has failed is left out.
    fn figures(&self) -> Figures {
        let mut sum = Figures::default();
        for figures in self.members().iter().filter_map(|member| member.figures().ok()) {
            sum.live += figures.live;
            sum.idle += figures.idle;
            sum.host += figures.host;
            sum.movable += figures.movable;
            sum.swapped += figures.swapped;
            sum.claimed += figures.claimed;
        }
        sum
    }

    /// Calls `give` on one allocator after another, until the sum reaches `bytes`. Returns that sum.
    fn gather(
        &self,
        bytes: usize,
        give: impl Fn(&dyn Member, usize) -> Result<usize>,
    ) -> Result<usize> {
        let mut given = 0;
        for member in self.members() {
            if given < bytes {
                given += give(&*member, bytes - given)?;
            }
        }
        Ok(given)
    }
}
