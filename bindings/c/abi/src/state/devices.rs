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

pub(crate) const MOST_DEVICES: usize = 64;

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

    /// Binds `number` to `device`. No device with that number is open yet.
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
        // SAFETY: the promise of `pageloom_begin_turn`. A process that never calls it takes no turn.
        unsafe { state.allocator.take_turns() };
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
    setup.install(number, kind, &open_for_libraries(backend, number as u32)?)
}

/// Opens a device whose memory every library accepts. The C library's blocks go to frameworks, and those
/// pass them to the vendor's libraries.
pub(crate) fn open_for_libraries(backend: AnyBackend, index: u32) -> Result<Device> {
    let device = pageloom::open_device_of(backend.clone(), index)?;
    match device.why_libraries_refuse_mappings() {
        Some(reason) => Device::open_plain_because(backend, index, reason),
        None => Ok(device),
    }
}

/// Opens the device `number`, to make it a peer of `of`. On CUDA this creates no context, since a context
/// takes hundreds of MiB on a device that the process may never use.
pub(crate) fn peer(of: &DeviceState, number: c_int) -> Result<Device> {
    match (place(number)?.get(), of.streams.kind) {
        (None, BackendKind::Cuda) => {
            Device::open_plain(of.device().backend().clone(), number as u32)
        }
        _ => state_of(number).map(|peer| peer.device().clone()),
    }
}

/// On CUDA the null handle names a stream of the calling thread's context, which may be a green context.
/// So every call checks the thread's context, even a hit or a free.
#[inline]
pub(crate) fn notice_context() {
    if let Some(AnyBackend::Cuda(cuda)) =
        open_devices().next().map(|state| state.device().backend())
    {
        cuda.notice_context();
    }
}

/// The live block that contains `address`, and its device.
pub(crate) fn owner_of(address: Address) -> Option<(&'static DeviceState, Owner)> {
    let owner = pageloom::owner_of(address)?;
    let is_it = |state: &&DeviceState| {
        (state.device().backend().id(), state.device().index()) == (owner.backend, owner.device)
    };
    open_devices().find(is_it).map(|state| (state, owner))
}

/// Runs `action` on the device that has a block at `address`, or else on the first open device.
pub(crate) fn on_its_device<T>(
    address: Address,
    action: impl FnOnce(&'static DeviceState) -> Result<T>,
) -> Result<T> {
    let mut states = open_devices();
    let first = states.next().ok_or_else(|| Error::invalid("nothing has been allocated"))?;
    first.check()?;
    if states.next().is_some()
        && let Some((state, _)) = owner_of(address)
    {
        return action(state);
    }
    action(first)
}

pub(crate) fn destroy_pool(id: pageloom_pool) -> Result<()> {
    let state = state_of(pools::pool(id)?.device)?;
    let gone = pools::remove(id)?;
    if let Ok(keeper) = gone.keeper() {
        // SAFETY: a pool's graphs are not launched after the pool is destroyed.
        unsafe { keeper.end_graphs() };
    }
    // The blocks that were deferred for the pool's graphs are freed on streams that the caller may
    // destroy after this call, so wait for their devices. If any is on another device, wait for the
    // pool's own device first. During a capture the waits are refused, and a later wait frees the blocks.
    let keeps_on = gone.keeps_on.load(Ordering::Acquire);
    if keeps_on & !(1 << state.number) != 0 {
        let _ = state.allocator.synchronize();
    }
    for other in open_devices() {
        if keeps_on >> other.number & 1 != 0 {
            let _ = other.allocator.synchronize();
        }
    }
    let Some(Custom { chunks, is_under_cap, .. }) = gone.custom() else { return Ok(()) };
    let (chunks, is_under_cap) = (Arc::clone(chunks), *is_under_cap);
    drop(gone);
    // The pool is destroyed even if this trim fails. A later trim tries again.
    if is_under_cap {
        let _ = chunks.trim();
        if chunks.stats().held_bytes > 0 {
            lock(&state.ended_chunks).push(chunks);
        }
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
