//! Lists the processes on every device, as `pageloom top` shows them.

use super::asking::{Other, look_at};
use super::message::{NAME, Purpose, Status};
use crate::socket::names_of_listeners;

/// A process on a device, as [`processes`] has found it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Process {
    /// Its id, or 0 if it is in another namespace.
    pub id: u32,
    /// The name of its backend.
    pub backend: String,
    /// The device's UUID.
    pub device: u128,
    /// What it is doing. If it does not answer, its bytes are given as 0.
    pub role: Role,
    /// The bytes of its blocks, wherever they are.
    pub live_bytes: usize,
    /// The bytes of its idle pages on the device.
    pub idle_bytes: usize,
    /// The part of `live_bytes` that is on the host.
    pub host_bytes: usize,
}

/// What a [`Process`] is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It has not taken a turn, so it keeps all of its live pages.
    TakesNoTurns,
    /// It is in a turn, or is bringing its pages back for one.
    InATurn,
    /// It waits for a turn, or for memory within one.
    Waiting,
    /// Its live pages can go to the host.
    BetweenTurns,
    /// It does not answer, and may be stopped.
    Silent,
}

/// This user's processes that are neighbours on any device, in order of device and id. It opens no device.
pub fn processes() -> Vec<Process> {
    let describe = |Other { name, id, status }| {
        let [_, device, backend] = name.strip_prefix(NAME)?.rsplitn(3, '-').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let role = match status {
            None => Role::Silent,
            Some(Status { waiting_since: Some(_), .. }) => Role::Waiting,
            Some(Status { is_in_a_turn: true, .. }) => Role::InATurn,
            Some(Status { idle_since: Some(_), .. }) => Role::BetweenTurns,
            Some(_) => Role::TakesNoTurns,
        };
        let (figures, device) =
            (status.unwrap_or_default().figures, u128::from_str_radix(device, 16).ok()?);
        Some(Process {
            id,
            backend: backend.into(),
            device,
            role,
            live_bytes: figures.live,
            idle_bytes: figures.idle,
            host_bytes: figures.host,
        })
    };
    let mut all: Vec<_> =
        look_at(names_of_listeners(NAME), Purpose::Show).into_iter().filter_map(describe).collect();
    all.sort_by_key(|process| (process.backend.clone(), process.device, process.id));
    all
}
