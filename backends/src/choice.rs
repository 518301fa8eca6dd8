//! Which backend a process uses.

use std::env::{self, VarError};
use std::fmt;
use std::str::FromStr;

use pageloom_hal::{Error, ErrorKind, Result};

use crate::AnyBackend;

const VARIABLE: &str = "PAGELOOM_BACKEND";

/// The name of a backend, whether or not it was compiled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendKind {
    /// `cuda`
    Cuda,
    /// `level-zero`
    LevelZero,
    /// `sycl`
    Sycl,
    /// `host`
    Host,
    /// `hip`
    Hip,
}

impl BackendKind {
    /// Every backend, in the order in which `auto` tries them.
    pub const ALL: &[Self] = &[Self::Cuda, Self::Hip, Self::LevelZero, Self::Sycl, Self::Host];

    /// Its name in `PAGELOOM_BACKEND`, which is also its cargo feature.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Hip => "hip",
            Self::LevelZero => "level-zero",
            Self::Sycl => "sycl",
            Self::Host => "host",
        }
    }

    /// Loads the backend, and opens none of its devices. Every call gives the same backend.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::DriverMissing`] if its driver is missing, is too old or has no device, and
    /// [`ErrorKind::Unsupported`] if it was not compiled in.
    pub fn load(self) -> Result<AnyBackend> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda => crate::CudaBackend::load().map(Into::into),
            #[cfg(feature = "hip")]
            Self::Hip => crate::HipBackend::load().map(Into::into),
            #[cfg(feature = "level-zero")]
            Self::LevelZero => crate::LevelZeroBackend::load().map(Into::into),
            #[cfg(feature = "sycl")]
            Self::Sycl => crate::SyclBackend::load().map(Into::into),
            Self::Host if cfg!(feature = "host") => crate::HostBackend::shared().map(Into::into),
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                format!("Pageloom was built without the `{self}` feature"),
            )),
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for BackendKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|kind| kind.name().eq_ignore_ascii_case(name)).ok_or_else(
            || {
                let known: Vec<_> = Self::ALL.iter().map(|kind| kind.name()).collect();
                Error::invalid(format!(
                    "unknown backend {name:?}: choose auto, {}",
                    known.join(", ")
                ))
            },
        )
    }
}

/// The backend that was chosen, and why the ones before it were not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// The chosen backend's name.
    pub kind: BackendKind,
    /// The chosen backend.
    pub backend: AnyBackend,
    /// What `auto` tried first, and why each could not be used.
    pub passed_over: Vec<(BackendKind, Error)>,
}

impl Choice {
    /// Chooses by the variable `PAGELOOM_BACKEND`. Unset or empty means `auto`.
    pub fn from_env() -> Result<Self> {
        match env::var(VARIABLE) {
            Ok(name) if !name.trim().is_empty() => {
                Self::named(&name).map_err(|error| error.context(VARIABLE))
            }
            Ok(_) | Err(VarError::NotPresent) => Self::auto(),
            Err(error) => Err(Error::invalid(format!("{VARIABLE}: {error}"))),
        }
    }

    /// Chooses by a backend's name, or `auto`. A backend asked for by name never falls back.
    pub fn named(name: &str) -> Result<Self> {
        let name = name.trim();
        if name.eq_ignore_ascii_case("auto") {
            return Self::auto();
        }
        let kind: BackendKind = name.parse()?;
        let backend = kind
            .load()
            .map_err(|error| error.context(format_args!("the {kind} backend is not available")))?;
        Ok(Self { kind, backend, passed_over: Vec::new() })
    }

    /// Chooses the first of [`BackendKind::ALL`] that loads.
    pub fn auto() -> Result<Self> {
        let mut passed_over = Vec::new();
        for &kind in BackendKind::ALL {
            match kind.load() {
                Ok(backend) => return Ok(Self { kind, backend, passed_over }),
                Err(error) => passed_over.push((kind, error)),
            }
        }
        let message = format!("no backend is available ({})", reasons(&passed_over));
        Err(Error::new(ErrorKind::DriverMissing, message))
    }
}

fn reasons(passed_over: &[(BackendKind, Error)]) -> String {
    let each: Vec<_> = passed_over.iter().map(|(kind, error)| format!("{kind}: {error}")).collect();
    each.join("; ")
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.passed_over[..] {
            [] => write!(f, "{}", self.kind),
            passed_over => write!(f, "{} ({})", self.kind, reasons(passed_over)),
        }
    }
}
