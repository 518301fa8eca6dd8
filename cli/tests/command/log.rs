//! What the library logs, the command replays.

use std::fs::File;
use std::process::Command;

use pageloom::backends::HostBackend;
use pageloom::hal::StreamHandle;
use pageloom::resource::{LogAdaptor, Resource};
use pageloom::{Allocator, Device, Result, Stream};
use serde_json::Value;

#[test]
fn a_log_of_threads_that_trade_addresses_replays() -> Result<()> {
    let path = format!("{}/log-{}.csv", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let device: Device = Device::open(HostBackend::builder().build()?.into(), 0)?;
    let log = LogAdaptor::new(Allocator::new(&device)?, File::create(&path).unwrap());
    let resource = Resource::new(log.clone());
    // SAFETY: on the host backend any handle names a stream, for ever.
    let stream = |handle| unsafe { Stream::from_raw_static(&device, StreamHandle(handle)) };
    // In a trace, these three numbers mean CUDA's default streams.
    let streams = [stream(0)?, stream(1)?, stream(2)?];

    std::thread::scope(|scope| {
        for stream in streams.iter().cycle().take(6) {
            scope.spawn(|| (0..500).for_each(|len| drop(resource.allocate(len, stream).unwrap())));
        }
    });
    assert!(resource.allocate(1 << 50, &streams[0]).is_err());
    resource.allocate(5 << 20, &streams[0])?.free_on(&streams[1])?;
    log.flush().unwrap();

    let mut command = Command::new(env!("CARGO_BIN_EXE_pageloom"));
    let output = command.args(["replay", &path, "--json"]).env("PAGELOOM_BACKEND", "host").output();
    std::fs::remove_file(path).unwrap();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let figures = ["events", "streams", "peak_live_bytes"].map(|key| report[key].as_u64());
    assert_eq!(figures, [6002, 3, 5 << 20].map(Some), "{report}");
    Ok(())
}
