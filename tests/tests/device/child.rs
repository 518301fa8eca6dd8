//! Tests that need a driver with other settings, or the C functions' state to themselves.
//!
//! That state lasts as long as a process, and a stand-in reads its settings once. So each of these tests runs
//! in a child: this program again, with the test's name in a variable.

use std::process::Command;

use libtest_mimic::{Completion, Failed};
use pageloom::Device;
use pageloom::hal::Backend;

use crate::{Test, Tests, cuda, hip, intel};

const CHILD: &str = "PAGELOOM_TEST_CHILD";
/// What a child that lacks something starts its standard error with.
pub const SKIPPED: &str = "skipped: ";
const PLAIN_NOTICE: &str = "has no virtual memory";

pub struct Trouble {
    pub name: &'static str,
    pub run: fn(),
    /// Besides a device of 8 GiB.
    pub variables: &'static [(&'static str, &'static str)],
    /// How often standard error must say that plain allocations are used.
    pub notice_count: usize,
}

macro_rules! trouble {
    ($name:ident, $notice_count:literal $(, $variable:ident = $value:literal)*) => {
        $crate::child::Trouble {
            name: stringify!($name),
            run: $name,
            variables: &[$((stringify!($variable), $value)),*],
            notice_count: $notice_count,
        }
    };
}
pub(crate) use trouble;

pub fn tests(troubles: &'static [Trouble]) -> Tests {
    let test = |trouble: &'static Trouble| -> (_, Test) {
        (trouble.name, Box::new(move |device| run(device, trouble)))
    };
    troubles.iter().map(test).collect()
}

fn run(device: &Device, trouble: &Trouble) -> Result<Completion, Failed> {
    let output = Command::new(std::env::current_exe()?)
        .envs([(CHILD, trouble.name), ("PAGELOOM_BACKEND", device.backend().name())])
        .env("STAND_IN_DEVICE_MIB", "8192")
        .envs(trouble.variables.iter().copied())
        .output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    if let Some(reason) = errors.strip_prefix(SKIPPED) {
        return Ok(Completion::ignored_with(reason.trim()));
    }
    let is_right = output.status.success()
        && errors.matches(PLAIN_NOTICE).count() == trouble.notice_count
        && !errors.contains("misuse")
        && !errors.contains("cannot free");
    if is_right { Ok(Completion::Completed) } else { Err(errors.into()) }
}

/// Runs the test that this process was started for, and says whether it was.
pub fn run_as_a_child() -> bool {
    let Ok(name) = std::env::var(CHILD) else { return false };
    let lists = [
        cuda::troubles::TROUBLES,
        cuda::troubles::ON_ANY_DRIVER,
        hip::TROUBLES,
        intel::troubles::TROUBLES,
    ];
    (lists.into_iter().flatten().find(|trouble| trouble.name == name).unwrap().run)();
    true
}
