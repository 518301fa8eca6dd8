//! A stand-in for Intel's driver, which the real Level Zero loader opens when
//! `ZE_ENABLE_ALT_DRIVERS` names it. `ci/row level-zero COMMAND` runs any program on it.
//!
//! It has what Pageloom and the SYCL runtime need for memory, copies and events, and no kernels.
//! Like the real driver it accepts much that is wrong, and it counts each such call as a misuse.
//! The suite `level_zero::driver` of the device tests asks both the same questions. Its settings
//! are [`stand_in_core`]'s, and its last device has two sub-devices.

#![allow(non_snake_case, reason = "the functions have the driver's names")]

mod code;
mod device;
mod event;
mod list;
mod memory;
mod plain;
mod queue;
mod slots;
mod tables;

use std::sync::{LazyLock, Mutex};

use level_zero_sys::{ZE_RESULT_ERROR_UNINITIALIZED, ZE_RESULT_ERROR_UNKNOWN};
use stand_in_core::{Answer, Code, Counted, Machine, Quirk, Table, control, guard};

const SMALL_PAGE: usize = 64 << 10;
const LARGE_PAGE: usize = 2 << 20;

struct Driver {
    machine: Machine,
    quirk: Quirk,
    contexts: Table<Counted>,
    paging: memory::Paging,
    lists: Table<list::List>,
    queues: Table<queue::Queue>,
    fences: Table<Option<queue::Point>>,
    pools: Table<event::Pool>,
    events: Table<event::Event>,
}

static DRIVER: LazyLock<Option<Mutex<Driver>>> = LazyLock::new(|| {
    let machine = Machine::start(SMALL_PAGE, true)?;
    Some(Mutex::new(Driver {
        paging: memory::Paging::new(0x2000_0000, machine.settings.device_count),
        machine,
        quirk: Quirk::from_env()?,
        contexts: Table::new(0x1000_0000),
        lists: Table::new(0x3000_0000),
        queues: Table::new(0x4000_0000),
        fences: Table::new(0x5000_0000),
        pools: Table::new(0x6000_0000),
        events: Table::new(0x7000_0000),
    }))
});

/// Runs the body of the function `call`, unless a fault strikes it.
fn enter(call: &str, body: impl FnOnce(&mut Driver) -> Answer) -> Code {
    enter_with_fault(call, |driver, fault| fault.and_then(|()| body(driver)))
}

/// Runs the body of the function `call`, which must give the fault that it is passed, if any.
fn enter_with_fault(call: &str, body: impl FnOnce(&mut Driver, Answer) -> Answer) -> Code {
    guard(ZE_RESULT_ERROR_UNKNOWN.0, || {
        let driver = DRIVER.as_ref().ok_or(ZE_RESULT_ERROR_UNINITIALIZED.0)?;
        let driver = &mut *driver.lock().or(Err(ZE_RESULT_ERROR_UNKNOWN.0))?;
        driver.machine.tick();
        body(driver, control::injected(call).map_or(Ok(()), Err))
    })
}
