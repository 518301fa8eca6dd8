//! Command lists: immediate ones, and those that are recorded for a queue.

use stand_in_core::{Answer, Code, Out, put};

use crate::code::INVALID;
use crate::{Driver, enter};

#[derive(Clone)]
pub struct Command {
    pub waits: Vec<u64>,
    /// The destination, the source and the length.
    pub copy: Option<(u64, u64, usize)>,
    pub signal: Option<u64>,
}

pub enum List {
    /// With the handle of its own queue.
    Immediate(u64),
    Recorded {
        commands: Vec<Command>,
        closed: bool,
    },
}

impl Driver {
    fn list(&mut self, handle: u64) -> Answer<&mut List> {
        self.lists.get_mut(handle).ok_or(INVALID)
    }
}

/// # Safety
///
/// There are `count` handles at `first`.
pub unsafe fn handles(count: u32, first: *const u64) -> Vec<u64> {
    // SAFETY: the caller's promise.
    (0..count as usize).map(|index| unsafe { first.add(index).read() }).collect()
}

/// # Safety
///
/// `waits` is a count and that many handles. The bytes of a copy stay valid until it has run.
unsafe fn append(
    call: &str,
    list: u64,
    waits: (u32, *const u64),
    copy: Option<(u64, u64, usize)>,
    signal: u64,
) -> Code {
    enter(call, |driver| {
        // SAFETY: the caller's promise.
        let waits = unsafe { handles(waits.0, waits.1) };
        let command = Command { waits, copy, signal: (signal != 0).then_some(signal) };
        match driver.list(list)? {
            // SAFETY: the caller's promise.
            &mut List::Immediate(queue) => drop(unsafe { driver.submit(queue, &[command]) }?),
            List::Recorded { commands, closed: false } => commands.push(command),
            List::Recorded { .. } => return Err(INVALID),
        }
        Ok(())
    })
}

pub extern "C" fn zeCommandListCreate(context: u64, device: u64, _: usize, out: Out<u64>) -> Code {
    enter("zeCommandListCreate", |driver| {
        driver.context(context).and(driver.device(device))?;
        put(out, driver.lists.insert(List::Recorded { commands: Vec::new(), closed: false }));
        Ok(())
    })
}

pub extern "C" fn zeCommandListCreateImmediate(
    context: u64,
    device: u64,
    description: Option<&level_zero_sys::ze_command_queue_desc_t>,
    out: Out<u64>,
) -> Code {
    enter("zeCommandListCreateImmediate", |driver| {
        let queue = driver.create_queue([context, device], description)?;
        put(out, driver.lists.insert(List::Immediate(queue)));
        Ok(())
    })
}

pub extern "C" fn zeCommandListDestroy(list: u64) -> Code {
    enter("zeCommandListDestroy", |driver| {
        if let List::Immediate(queue) = driver.lists.remove(list).ok_or(INVALID)? {
            driver.queues.remove(queue);
        }
        Ok(())
    })
}

pub extern "C" fn zeCommandListClose(list: u64) -> Code {
    enter("zeCommandListClose", |driver| {
        if let List::Recorded { closed, .. } = driver.list(list)? {
            *closed = true;
        }
        Ok(())
    })
}

pub extern "C" fn zeCommandListReset(list: u64) -> Code {
    enter("zeCommandListReset", |driver| {
        if let List::Recorded { commands, closed } = driver.list(list)? {
            (*commands, *closed) = (Vec::new(), false);
        }
        Ok(())
    })
}

pub extern "C" fn zeCommandListIsImmediate(list: u64, out: Out<bool>) -> Code {
    enter("zeCommandListIsImmediate", |driver| {
        driver.list(list).map(|list| put(out, matches!(list, List::Immediate(_))))
    })
}

pub extern "C" fn zeCommandListHostSynchronize(list: u64, timeout: u64) -> Code {
    enter("zeCommandListHostSynchronize", |driver| match *driver.list(list)? {
        List::Immediate(queue) => driver.synchronize(queue, timeout),
        List::Recorded { .. } => Err(INVALID),
    })
}

pub unsafe extern "C" fn zeCommandListAppendBarrier(
    list: u64,
    signal: u64,
    count: u32,
    waits: *const u64,
) -> Code {
    // SAFETY: the caller has that many handles there.
    unsafe { append("zeCommandListAppendBarrier", list, (count, waits), None, signal) }
}

pub unsafe extern "C" fn zeCommandListAppendMemoryCopy(
    list: u64,
    to: u64,
    from: u64,
    len: usize,
    signal: u64,
    count: u32,
    waits: *const u64,
) -> Code {
    let copy = Some((to, from, len));
    // SAFETY: the caller has that many handles there, and keeps its bytes until the copy has run.
    unsafe { append("zeCommandListAppendMemoryCopy", list, (count, waits), copy, signal) }
}

pub extern "C" fn zeCommandListAppendSignalEvent(list: u64, event: u64) -> Code {
    // SAFETY: there are no handles to read, and no copy.
    unsafe { append("zeCommandListAppendSignalEvent", list, (0, std::ptr::null()), None, event) }
}

pub unsafe extern "C" fn zeCommandListAppendWaitOnEvents(
    list: u64,
    count: u32,
    waits: *const u64,
) -> Code {
    // SAFETY: the caller has that many handles there.
    unsafe { append("zeCommandListAppendWaitOnEvents", list, (count, waits), None, 0) }
}
