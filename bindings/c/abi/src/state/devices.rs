//! The process's backend, and its devices, each opened at its first use.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use pageloom::backends::{AnyBackend, BackendKind, Choice};
use pageloom::hal::Backend;
use pageloom::{Address, Allocator, Device, Error, Owner, Result};

use super::device::DeviceState;
use super::pools::{self, Custom, pageloom_pool};
use super::process::{check_process, claim_for_this_process, lock};

const MOST_DEVICES: usize = 64;

/// What is decided before the first device is opened.
pub(crate) struct Setup {
    pub settings: String,
    pub required: Option<BackendKind>,
    pub requires_device_order: bool,
    pub chosen: Option<Choice>,
}

static DEVICES: [OnceLock<DeviceState>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];
/// One more than the highest number of an open device.
static DEVICES_END: AtomicUsize = AtomicUsize::new(0);
static SETUP: Mutex<Setup> = Mutex::new(Setup {
    settings: String::new(),
    required: None,
    requires_device_order: false,
    chosen: None,
});
pub(crate) fn setup() -> Result<MutexGuard<'static, Setup>> {
    check_process().map(|()| lock(&SETUP))
}

/// As `setup`, for a call that may load a driver.
pub(crate) fn setup_for_driver() -> Result<MutexGuard<'static, Setup>> {
    claim_for_this_process();
    setup()
}

impl Setup {
    pub(crate) fn choice(&mut self) -> Result<&Choice> {
        let choice = match (self.chosen.take(), self.required) {
            (Some(choice), _) => choice,
            (None, Some(kind)) => Choice::named(kind.name())?,
            (None, None) => Choice::from_env()?,
        };
        Ok(self.chosen.insert(choice))
    }

    /// Makes `device` the one that `number` names. That is not open yet.
    pub(crate) fn install(
        &self,
        number: c_int,
        kind: BackendKind,
        device: &Device,
    ) -> Result<&'static DeviceState> {
        let place = place(number)?;
        let make =
            || Allocator::builder(device).configure_from_env()?.configure(&self.settings)?.build();
        let state = DeviceState::new(number, kind, Allocator::shared_or(device, make)?)?;
        if self.requires_device_order {
            state.allocator.require_device_order();
        }
        let state = place.get_or_init(|| state);
        DEVICES_END.fetch_max(number as usize + 1, Ordering::Release);
        notice_context();
        Ok(state)
    }
}

fn place(number: c_int) -> Result<&'static OnceLock<DeviceState>> {
    DEVICES
        .get(number as usize)
        .ok_or_else(|| Error::invalid(format!("there is no device {number}")))
}

/// The device `number`, if it is open.
#[inline]
pub(crate) fn if_open(number: c_int) -> Option<&'static DeviceState> {
    DEVICES.get(number as usize)?.get()
}

#[inline]
pub(crate) fn open_devices() -> impl Iterator<Item = &'static DeviceState> {
    DEVICES[..DEVICES_END.load(Ordering::Acquire)].iter().filter_map(OnceLock::get)
}

/// The device `number`, ready for use by this process.
#[inline]
pub(crate) fn state_of(number: c_int) -> Result<&'static DeviceState> {
    match if_open(number) {
        Some(state) => state.check().map(|()| state),
        None => open(number),
    }
}

#[cold]
fn open(number: c_int) -> Result<&'static DeviceState> {
    let mut setup = setup_for_driver()?;
    if let Some(state) = place(number)?.get() {
        return Ok(state);
    }
    let Choice { kind, backend, .. } = setup.choice()?.clone();
    setup.install(number, kind, &pageloom::open_device_of(backend, number as u32)?)
}

/// The device `number`, to be made a peer of `of`. On CUDA that needs no context there, which would
/// take hundreds of MiB of a device that the process may never use.
pub(crate) fn peer(of: &DeviceState, number: c_int) -> Result<Device> {
    match (place(number)?.get(), of.streams.kind) {
        (None, BackendKind::Cuda) => {
            Device::open_plain(of.device().backend().clone(), number as u32)
        }
        _ => state_of(number).map(|peer| peer.device().clone()),
    }
}

/// On CUDA the null handle names a stream of the calling thread's context, which may be a green one.
/// So every call looks at that, a hit and a free too.
#[inline]
pub(crate) fn notice_context() {
    if let Some(AnyBackend::Cuda(cuda)) =
        open_devices().next().map(|state| state.device().backend())
    {
        cuda.notice_context();
    }
}

/// The live block around `address`, and its device.
pub(crate) fn owner_of(address: Address) -> Option<(&'static DeviceState, Owner)> {
    let owner = pageloom::owner_of(address)?;
    let is_it = |state: &&DeviceState| {
        (state.device().backend().id(), state.device().index()) == (owner.backend, owner.device)
    };
    open_devices().find(is_it).map(|state| (state, owner))
}

/// Runs `action` on the device that has a block at `address`.
pub(crate) fn on_its_device<T>(
    address: Address,
    action: impl FnOnce(&'static DeviceState) -> Result<T>,
) -> Result<T> {
    let mut states = open_devices();
    let first = states.next().ok_or_else(|| Error::invalid("nothing has been allocated"))?;
    first.check()?;
    action(states.next().and_then(|_| owner_of(address)).map_or(first, |(state, _)| state))
}

pub(crate) fn destroy_pool(id: pageloom_pool) -> Result<()> {
    let state = state_of(pools::pool(id)?.device)?;
    let gone = pools::remove(id)?;
    // SAFETY: a keeper's graphs use its blocks only while it lives.
    gone.keeper().into_iter().for_each(|keeper| unsafe { keeper.end_graphs() });
    // What it has kept is freed on streams that may be destroyed after this call. During a
    // capture the wait is refused, and a later one frees it.
    let keeps_on = gone.keeps_on.load(Ordering::Acquire);
    let keeping = open_devices().filter(|other| keeps_on >> other.number & 1 != 0);
    let first = Some(state).filter(|_| keeps_on & !(1 << state.number) != 0);
    first.into_iter().chain(keeping).for_each(|state| _ = state.allocator.synchronize());
    let Some(Custom { chunks, is_under_cap, .. }) = gone.custom() else { return Ok(()) };
    let (chunks, is_under_cap) = (Arc::clone(chunks), *is_under_cap);
    drop(gone);
    // The pool is gone whatever a trim says, and a later one tries again.
    if is_under_cap {
        let _ = chunks.trim();
        lock(&state.ended_chunks).extend(Some(chunks).filter(|it| it.stats().held_bytes > 0));
    } else if state.allocator.synchronize().and_then(|()| chunks.trim()).is_err() {
        state.allocator.drop_behind_all_work(chunks, None);
    }
    Ok(())
}

pub(crate) fn require(kind: BackendKind) -> Result<()> {
    let mut setup = setup()?;
    let variable =
        std::env::var("PAGELOOM_BACKEND").unwrap_or_default().trim().to_ascii_lowercase();
    if !["", "auto", kind.name()].contains(&variable.as_str()) {
        return Err(Error::invalid(format!(
            "this needs the {kind} backend, but PAGELOOM_BACKEND is {variable:?}: unset it"
        )));
    }
    match setup.chosen.as_ref().map(|choice| choice.kind).or(setup.required) {
        Some(other) if other != kind => Err(Error::invalid(format!(
            "this needs the {kind} backend, but the process already uses the {other} backend"
        ))),
        _ => {
            setup.required = Some(kind);
            Ok(())
        }
    }
}
