//! The table of queues.
//!
//! The driver gives a queue no id, lets one thread use it at a time, and must not be asked to
//! destroy one that still has work. It has no default queue, and no portable wait for a device.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use pageloom_hal::{Error, Result, StreamHandle};

use super::events::QueueEnd;
use super::{Link, Runtime, lock};

/// Names a queue of Pageloom's own on each device, as the null stream does in CUDA.
const DEFAULT: StreamHandle = StreamHandle(0);

pub(super) struct Queue {
    pub(super) device: u32,
    pub(super) id: u64,
    pub(super) link: Link,
    pub(super) end: QueueEnd,
    /// Locked during each call on the queue, and empty once it is gone.
    handle: Mutex<Option<StreamHandle>>,
}

impl Queue {
    /// Gives `call` the handle to itself, unless the queue is gone.
    pub(super) fn with<T>(&self, call: impl FnOnce(StreamHandle) -> T) -> Option<T> {
        lock(&self.handle).as_ref().map(|&handle| call(handle))
    }

    /// No call gets the handle after this one. The queue's work must have ended.
    pub(super) fn take(&self) -> Option<StreamHandle> {
        let handle = lock(&self.handle).take();
        self.end.announce();
        handle
    }

    /// Whether it is gone now.
    fn destroy_if_idle(&self, runtime: &impl Runtime) -> bool {
        let mut handle = lock(&self.handle);
        let Some(queue) = *handle else { return true };
        // SAFETY: the queue is live and locked.
        if !matches!(unsafe { runtime.is_idle(queue) }, Ok(true)) {
            return false;
        }
        self.end.announce();
        // SAFETY: the queue is live, locked and idle.
        if unsafe { runtime.destroy_queue(queue) }.is_ok() {
            *handle = None;
        }
        handle.is_none()
    }
}

#[derive(Default)]
pub(super) struct Queues {
    last_id: AtomicU64,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    open: HashMap<(u32, StreamHandle), Arc<Queue>>,
    /// Destroyed as streams, and still running their work.
    closing: Vec<Arc<Queue>>,
}

impl Queues {
    /// Lists a live queue under its own handle.
    pub(super) fn add(&self, device: u32, handle: StreamHandle, link: Link) -> Result<Arc<Queue>> {
        let (queue, mut table) = (self.new_queue(device, handle, link), lock(&self.table));
        if table.open.contains_key(&(device, handle)) {
            return Err(Error::invalid(format!("the queue {:#x} is adopted already", handle.0)));
        }
        table.open.insert((device, handle), Arc::clone(&queue));
        Ok(queue)
    }

    pub(super) fn get(
        &self,
        runtime: &impl Runtime,
        device: u32,
        stream: StreamHandle,
    ) -> Result<Arc<Queue>> {
        let mut table = lock(&self.table);
        if stream == DEFAULT && !table.open.contains_key(&(device, stream)) {
            let queue = self.new_queue(device, runtime.create_queue(device)?, Link::default());
            table.open.insert((device, stream), queue);
        }
        table.open.get(&(device, stream)).cloned().ok_or_else(|| unknown(stream))
    }

    /// Those whose work may not have finished.
    pub(super) fn of_device(&self, device: u32) -> Vec<Arc<Queue>> {
        let table = lock(&self.table);
        let all = table.open.values().chain(&table.closing);
        all.filter(|queue| queue.device == device).cloned().collect()
    }

    pub(super) fn forget(&self, device: u32, stream: StreamHandle) {
        lock(&self.table).open.remove(&(device, stream));
    }

    /// Destroys a queue of our own, now or when its work has finished. It never waits.
    pub(super) fn close(&self, runtime: &impl Runtime, device: u32, stream: StreamHandle) {
        let mut table = lock(&self.table);
        let queue = table.open.remove(&(device, stream));
        table.closing.extend(queue);
        table.closing.retain(|queue| !queue.destroy_if_idle(runtime));
    }

    /// Destroys the closing queues whose work has finished.
    pub(super) fn sweep(&self, runtime: &impl Runtime) {
        lock(&self.table).closing.retain(|queue| !queue.destroy_if_idle(runtime));
    }

    /// At the backend's end. An adopted queue would have kept the backend alive, so all are ours.
    pub(super) fn close_all(&self, runtime: &impl Runtime) {
        for (_, queue) in lock(&self.table).open.drain() {
            queue.destroy_if_idle(runtime);
        }
    }

    fn new_queue(&self, device: u32, handle: StreamHandle, link: Link) -> Arc<Queue> {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        Arc::new(Queue {
            device,
            id,
            link,
            end: QueueEnd::default(),
            handle: Mutex::new(Some(handle)),
        })
    }
}

pub(super) fn unknown(stream: StreamHandle) -> Error {
    Error::invalid(format!(
        "{:#x} names no stream of this device: an application's own queue must be adopted first",
        stream.0
    ))
}
