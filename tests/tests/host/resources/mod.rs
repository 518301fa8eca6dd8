//! Memory resources, with work held back and every driver call watched.

mod adaptors;
mod cap;
mod manager;
mod owner;
mod plain;
mod pool;
mod raw;
mod settings;
mod whole;
mod without_virtual_memory;

use std::fmt::Debug;

use pageloom::resource::MemoryResource;
use pageloom::{Address, ErrorKind, Result, Stream};
use pageloom_tests::{Call, Rig, Spy};

/// The size of a page of the host backend.
const PAGE: usize = 2 << 20;

fn free(
    resource: &impl MemoryResource<Spy>,
    address: Address,
    len: usize,
    stream: &Stream<Spy>,
) -> Result<()> {
    // SAFETY: the tests free their own blocks, or addresses that Pageloom's resources refuse.
    unsafe { resource.deallocate_raw(address, len, 512, stream) }
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, kind: ErrorKind, cause: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(cause), "{cause:?} is not in: {error}");
}

/// How often the host has waited since the calls were last taken.
fn host_waits(rig: &Rig) -> usize {
    let is_a_wait = |call: &Call| matches!(call, Call::WaitOnHost | Call::SynchronizeDevice);
    rig.spy.take_calls().into_iter().filter(is_a_wait).count()
}

/// Runs the calling test again in a process of its own, and gives its standard error. In that
/// process it gives nothing.
fn in_a_child(variables: &[(&str, &str)]) -> Option<String> {
    const ROLE: &str = "PAGELOOM_TEST_CHILD";
    if std::env::var_os(ROLE).is_some() {
        return None;
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    let output = child.env(ROLE, "1").envs(variables.iter().copied()).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(String::from_utf8(output.stdout).unwrap().contains("ok. 1 passed"), "{stderr}");
    Some(stderr)
}
