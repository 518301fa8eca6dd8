//! `pageloom devices`

use pageloom::backends::{BackendKind, Choice};
use pageloom::hal::{Backend, Bytes};
use pageloom::{Device, Result};

use crate::failure::Failure;
use crate::print;

pub fn run() -> Result<(), Failure> {
    for kind in BackendKind::ALL {
        match kind.load() {
            Err(error) => print(format_args!("{kind}: not available: {error}"))?,
            Ok(backend) => {
                print(format_args!("{kind}:"))?;
                for index in 0..backend.device_count() {
                    let text = pageloom::open_device_of(backend.clone(), index)
                        .and_then(|device| describe(&device))
                        .unwrap_or_else(|error| format!("not available: {error}"));
                    print(format_args!("  device {index}: {text}"))?;
                }
            }
        }
    }
    print(format_args!("chosen: {}", Choice::from_env().map_err(Failure::in_setup)?.kind))
}

pub fn describe(device: &Device) -> Result<String> {
    let (backend, index) = (device.backend(), device.index());
    let free =
        device.free_bytes()?.map_or_else(String::new, |free| format!(", {} free", Bytes(free)));
    let shared = if device.is_integrated() { " shared with the host" } else { "" };
    let has = device.capabilities();
    let capabilities = [
        ("virtual memory", has.virtual_memory),
        ("aliasing", has.aliasing),
        ("enforced read-only", has.enforced_read_only),
        ("host pages", has.host_pages),
        ("export", has.export),
        ("unmap waits", has.unmap_waits),
        ("map waits", has.map_waits),
    ];
    let capabilities =
        capabilities.map(|(name, has)| format!("{name} {}", if has { "yes" } else { "no" }));
    let mut peers = Vec::new();
    for peer in (0..backend.device_count()).filter(|&peer| peer != index) {
        if backend.can_access_peer(index, peer)? {
            peers.push(peer.to_string());
        }
    }
    let (driver, total) = (device.driver()?, Bytes(device.total_bytes()));
    let mut lines = vec![format!("{}, {total}{shared}{free}", device.name())];
    lines.extend(driver.version.map(|version| format!("driver: {version}")));
    if has.virtual_memory {
        let (finest, usual) =
            (device.granularity_for(1)?.minimum, device.granularity().recommended);
        lines.push(format!("granularity: {} minimum, {} recommended", Bytes(finest), Bytes(usual)));
    }
    lines.push(format!("capabilities: {}", capabilities.join(", ")));
    lines.push(format!(
        "peers: {}",
        if peers.is_empty() { "none".into() } else { peers.join(", ") }
    ));
    lines.extend(driver.faults.iter().map(|fault| format!("known fault: {fault}")));
    if let Some(reason) = device.why_no_virtual_memory() {
        lines.push(format!("uses plain allocations: {reason}"));
    }
    Ok(lines.join("\n    "))
}
