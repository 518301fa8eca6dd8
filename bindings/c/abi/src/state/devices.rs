//! The process's backend, and its devices, each opened at its first use.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use pageloom::backends::{BackendKind, Choice};
use pageloom::share::ShareableResource;
use pageloom::{Allocator, Capture, Device, Error, ErrorKind, Result, Stream};

use crate::state::owned::Table;
use crate::state::recorder::Recorder;

const MOST_DEVICES: usize = 64;

/// An open device. It lives as long as the process.
pub(crate) struct Slot {
    pub number: c_int,
    pub kind: BackendKind,
    pub allocator: Allocator,
    pub recorder: Option<Recorder>,
    /// What the null handle names.
    pub default_stream: Stream,
    pub unknown_stream: OnceLock<(Stream, Stream)>,
    pub owned: Table,
    /// Where `pageloom_copy_to_shareable` puts its blocks.
    pub shareable: OnceLock<ShareableResource>,
    pub captures: Mutex<Vec<Capture>>,
}

/// What is decided before the first device is opened.
pub(crate) struct Setup {
    pub settings: String,
    pub required: Option<BackendKind>,
    pub chosen: Option<Choice>,
}

static SLOTS: [OnceLock<Slot>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];
/// One more than the highest number of an open device.
static SLOTS_END: AtomicUsize = AtomicUsize::new(0);
static SETUP: Mutex<Setup> =
    Mutex::new(Setup { settings: String::new(), required: None, chosen: None });
/// The process that has loaded a driver, or is about to.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Call it before taking any lock: in a forked child, one may be held by a thread that is not there.
pub(crate) fn check_process() -> Result<()> {
    if [0, std::process::id()].contains(&OWNER.load(Ordering::Acquire)) {
        return Ok(());
    }
    let message = "Pageloom was in use before this process was forked, and only the parent can use \
                   it: start the child with exec (in Python, the \"spawn\" method)";
    Err(Error::new(ErrorKind::DeviceLost, message))
}

pub(crate) fn setup() -> Result<MutexGuard<'static, Setup>> {
    check_process().map(|()| lock(&SETUP))
}

/// As `setup`, for a call that may load a driver.
pub(crate) fn setup_for_driver() -> Result<MutexGuard<'static, Setup>> {
    let _ = OWNER.compare_exchange(0, std::process::id(), Ordering::AcqRel, Ordering::Acquire);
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
    ) -> Result<&'static Slot> {
        let place = place(number)?;
        let make =
            || Allocator::builder(device).configure_from_env()?.configure(&self.settings)?.build();
        let slot = Slot {
            number,
            kind,
            allocator: Allocator::shared_or(device, make)?,
            default_stream: crate::api::streams::default_stream(kind, device)?,
            recorder: Recorder::from_env(number)?,
            unknown_stream: OnceLock::new(),
            owned: Table::default(),
            shareable: OnceLock::new(),
            captures: Mutex::default(),
        };
        let slot = place.get_or_init(|| slot);
        SLOTS_END.fetch_max(number as usize + 1, Ordering::Release);
        crate::api::streams::notice_context();
        Ok(slot)
    }
}

fn place(number: c_int) -> Result<&'static OnceLock<Slot>> {
    SLOTS.get(number as usize).ok_or_else(|| Error::invalid(format!("there is no device {number}")))
}

/// The device `number`, if it is open.
#[inline]
pub(crate) fn open_slot(number: c_int) -> Option<&'static Slot> {
    SLOTS.get(number as usize)?.get()
}

#[inline]
pub(crate) fn open_slots() -> impl Iterator<Item = &'static Slot> {
    SLOTS[..SLOTS_END.load(Ordering::Acquire)].iter().filter_map(OnceLock::get)
}

/// The device `number`, ready for use by this process.
#[inline]
pub(crate) fn slot(number: c_int) -> Result<&'static Slot> {
    match open_slot(number) {
        Some(slot) => slot.check().map(|()| slot),
        None => open(number),
    }
}

#[cold]
fn open(number: c_int) -> Result<&'static Slot> {
    let mut setup = setup_for_driver()?;
    if let Some(slot) = place(number)?.get() {
        return Ok(slot);
    }
    let Choice { kind, backend, .. } = setup.choice()?.clone();
    setup.install(number, kind, &pageloom::open_device_of(backend, number as u32)?)
}

impl Slot {
    #[inline]
    pub(crate) fn device(&self) -> &Device {
        self.allocator.device()
    }

    /// The device `number`, to be made a peer. On CUDA that needs no context there, which would take
    /// hundreds of MiB of a device that the process may never use.
    pub(crate) fn peer(&self, number: c_int) -> Result<Device> {
        match (open_slot(number), self.kind) {
            (None, BackendKind::Cuda) => {
                place(number)?;
                Device::open_plain(self.device().backend().clone(), number as u32)
            }
            _ => slot(number).map(|peer| peer.device().clone()),
        }
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.device().process().check()
    }
}
