//! A fixed pool for each graph, for a library that does not announce captures or identify its graphs.
//!
//! Each replay of a graph writes to memory that was freed during its capture, so two graphs that exist at
//! the same time never share a pool. Once a graph is destroyed, a later capture reuses its pool with the
//! same pages. Releasing those pages would need a wait for the device, which is forbidden during a
//! capture.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Arc;

use pageloom::backends::AnyBackend;
use pageloom::resource::{MemoryResource, ResourceId};
use pageloom::{Allocator, FixedPool, Result, Stream, Tag};

use super::pools::{self, Extra, pageloom_pool};

/// The graph pools of one device.
#[derive(Default)]
pub(crate) struct GraphPools {
    /// By the capture's id.
    of_captures: HashMap<u64, GraphPool>,
    /// The library's own streams. Each can join one capture at a time, so that the capture guard sees
    /// when that capture ends.
    followers: Vec<Arc<Stream>>,
}

struct GraphPool {
    pool: pageloom_pool,
    /// The tag that the pool sleeps with.
    tag: Option<ResourceId>,
    /// The driver holds a clone while the graph exists.
    watch: Arc<()>,
}

impl GraphPool {
    fn is_spare(&self) -> bool {
        Arc::strong_count(&self.watch) == 1
    }
}

impl GraphPools {
    /// The pool of the capture that `stream` is in. A new pool sleeps with `tag`. From this call until
    /// the capture ends, no pool of the device does anything that would break the capture.
    pub(crate) fn of_capture(
        &mut self,
        (device, allocator): (c_int, &Allocator),
        stream: &Stream,
        tag: Option<Tag>,
    ) -> Result<pageloom_pool> {
        let new_pool = || {
            let fixed = tag.as_ref().map_or_else(|| FixedPool::new(allocator), FixedPool::under);
            pools::add(device, fixed.clone(), Extra::Fixed(fixed))
        };
        let (AnyBackend::Cuda(cuda), index) = (stream.device().backend(), stream.device().index())
        else {
            return Ok(new_pool());
        };
        // SAFETY: the caller has just passed the stream in.
        let Some(capture) = unsafe { cuda.capture_of(index, stream.handle()) }? else {
            // The driver gives no id for a capture that has failed, so no other capture may share this
            // pool.
            return Ok(new_pool());
        };
        if let Some(known) = self.of_captures.get(&capture.id) {
            return Ok(known.pool);
        }
        let follower = self.idle_follower(allocator)?;
        // SAFETY: `stream` is capturing, and the follower is not. Only the thread that captures can end
        // the capture, and that thread is in this call or waits for it.
        let watch = unsafe {
            cuda.follow_capture(index, stream.handle(), follower.handle())?;
            cuda.watch_graph(index, capture)?
        };
        let tag_id = tag.as_ref().map(Tag::id);
        let spare = self.of_captures.extract_if(|_, it| it.is_spare() && it.tag == tag_id).next();
        let pool = spare.map_or_else(new_pool, |(_, spare)| spare.pool);
        self.of_captures.insert(capture.id, GraphPool { pool, tag: tag_id, watch });
        Ok(pool)
    }

    fn idle_follower(&mut self, allocator: &Allocator) -> Result<Arc<Stream>> {
        for follower in &self.followers {
            if !follower.is_capturing()? {
                return Ok(Arc::clone(follower));
            }
        }
        let follower = Arc::new(allocator.device().create_stream()?);
        allocator.watch_for_captures(&follower);
        self.followers.push(Arc::clone(&follower));
        Ok(follower)
    }

    /// Destroys the pools whose graphs were destroyed, and returns whether there were any.
    pub(crate) fn release_spare(&mut self) -> bool {
        let spare = self.of_captures.extract_if(|_, it| it.is_spare());
        spare.filter(|(_, spare)| pools::remove(spare.pool).is_ok()).count() > 0
    }
}
