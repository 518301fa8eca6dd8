//! Finds the runtime.

use std::fmt;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};
use pageloom_hal::{Error, ErrorKind, Result};
use pageloom_hip_sys::{Hip, hipErrorNoDevice};

use super::error::{has_code, hip};
use crate::library::not_found;

/// The last is what PyTorch's wheels call their own copy.
const LIBRARIES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];

/// It has `hipStreamGetId`, and its import takes a descriptor where older ones take a pointer to one.
const OLDEST_VERSION: Version = Version(7, 1);

/// HIP's own major and minor version. ROCm 10 has HIP 7.15.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub i32, pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HIP {}.{}", self.0, self.1)
    }
}

static API: OnceLock<Hip> = OnceLock::new();

#[inline]
pub(super) fn api() -> &'static Hip {
    API.get().expect("a HIP backend exists only once the runtime is loaded")
}

/// Loads and starts the runtime, and returns its version and the number of its devices.
pub(super) fn load() -> Result<(Version, u32)> {
    let missing = |error| not_found("HIP runtime", &error);
    // SAFETY: before the version is checked, only calls that never changed their signature are made.
    let found = unsafe { Hip::from_library(open_library().map_err(missing)?) }.map_err(missing)?;
    if API.get_or_init(|| found).hipRuntimeGetVersion.is_err() {
        return Err(too_old("it lacks hipRuntimeGetVersion"));
    }
    let (mut number, mut count) = (0, 0);
    // SAFETY: the runtime writes one integer.
    unsafe { hip!(hipRuntimeGetVersion(&mut number)) }?;
    let version = Version(number / 10_000_000, number / 100_000 % 100);
    // SAFETY: as above.
    let counted = unsafe { hip!(hipGetDeviceCount(&mut count)) };
    match counted {
        Err(error) if !has_code(&error, hipErrorNoDevice) => Err(error.context(version)),
        _ if count <= 0 => {
            Err(Error::new(ErrorKind::DriverMissing, format!("{version} finds no AMD GPU")))
        }
        _ if version < OLDEST_VERSION => Err(too_old(format_args!("it is {version}"))),
        _ => Ok((version, count as u32)),
    }
}

/// A runtime that the application has loaded comes first, since a second copy would not know its streams.
fn open_library() -> Result<Library, libloading::Error> {
    // SAFETY: the runtime's initialisers are sound to run, as in any program linked to it.
    let open = |name, flags| unsafe {
        Library::open(Some(name), RTLD_LAZY | RTLD_LOCAL | libc::RTLD_NODELETE | flags)
    };
    for flags in [libc::RTLD_NOLOAD, 0] {
        for name in LIBRARIES {
            if let Ok(library) = open(name, flags) {
                return Ok(library);
            }
        }
    }
    open(LIBRARIES[0], 0)
}

fn too_old(evidence: impl fmt::Display) -> Error {
    let message =
        format!("the HIP runtime is too old: {evidence}, and {OLDEST_VERSION} or later is needed");
    Error::new(ErrorKind::DriverMissing, message)
}
