//! A stand-in for `libcuda.so.1`, for tests. `ci/row cuda COMMAND` runs any program on it.
//!
//! It has contexts, streams, events, copies, pools, and virtual and plain memory, but neither kernels nor
//! graphs. The suite `cuda::driver` of the device tests asks it and the real driver the same
//! questions. Its settings are [`stand_in_core`]'s.

#![allow(non_snake_case, reason = "the functions have the driver's names")]

mod code;
mod context;
mod copy;
mod device;
mod event;
mod green;
mod lookup;
mod memory;
mod plain;
mod pool;
mod quirk;
mod stream;

use std::sync::{Mutex, OnceLock};

use stand_in_core::{Answer, Code, Machine, Quirk, Table, control, guard};

use code::{INVALID_VALUE, NO_DEVICE, NOT_INITIALIZED, UNKNOWN};

const GRANULARITY: usize = 2 << 20;

struct Driver {
    machine: Machine,
    quirk: Quirk,
    contexts: Table<context::Context>,
    memories: Table<std::sync::Arc<stand_in_core::Memory>>,
    streams: stream::Streams,
    events: Table<event::Event>,
    pools: pool::Pools,
    /// The program's own memory that it has pinned.
    registered: Vec<(std::ops::Range<u64>, stand_in_core::Counted)>,
    /// The bytes that queued copies will read, each with the fence after its copy.
    staged: Vec<(stand_in_core::Fence, Vec<u8>)>,
}

static DRIVER: OnceLock<Option<Mutex<Driver>>> = OnceLock::new();

/// Runs the body of the function `call`, unless a fault strikes it.
fn enter(call: &str, body: impl FnOnce(&mut Driver) -> Answer) -> Code {
    guard(UNKNOWN, || {
        control::injected(call).map_or(Ok(()), Err)?;
        let driver = DRIVER.get().and_then(Option::as_ref).ok_or(NOT_INITIALIZED)?;
        let driver = &mut *driver.lock().or(Err(UNKNOWN))?;
        driver.machine.tick();
        body(driver)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Code {
    let start = || {
        let quirk = Quirk::from_env()?;
        Some(Mutex::new(Driver {
            machine: Machine::start(GRANULARITY, quirk == Quirk::Overcommit)?,
            quirk,
            contexts: Table::new(0x1000_0000),
            memories: Table::new(0x2000_0000),
            streams: stream::Streams::new(Table::new(0x3000_0000)),
            events: Table::new(0x4000_0000),
            pools: pool::Pools::new(),
            registered: Vec::new(),
            staged: Vec::new(),
        }))
    };
    match guard(UNKNOWN, || DRIVER.get_or_init(start).as_ref().map(drop).ok_or(NO_DEVICE)) {
        0 => enter("cuInit", |_| code::require(flags == 0, INVALID_VALUE)),
        failed => failed,
    }
}
