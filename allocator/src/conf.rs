//! Settings as text, for programs that are not written in Rust.

use std::env::{self, VarError};
use std::str::FromStr;

use pageloom_hal::{Error, Result};

use crate::{AllocatorBackend, AllocatorBuilder};

const VARIABLE: &str = "PAGELOOM_CONF";
const KEYS: &str = "cap, slack, max_slack, page_size, aliasing, max_spare_mappings, waits";

impl<B: AllocatorBackend> AllocatorBuilder<B> {
    /// Applies settings such as `cap=20GiB,slack=2%`. Each key is one of this type's methods:
    ///
    /// | key | value |
    /// |---|---|
    /// | `cap` | a size, or a percentage of the device |
    /// | `slack`, `max_slack` | a percentage, or a fraction |
    /// | `page_size` | a size |
    /// | `aliasing`, `waits` | `true` or `false` |
    /// | `max_spare_mappings` | a count |
    ///
    /// A size is bytes, or has a unit: `GiB` is binary and `GB` decimal.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) names the setting that is wrong.
    pub fn configure(self, settings: &str) -> Result<Self> {
        let mut settings = settings.split(',').map(str::trim).filter(|setting| !setting.is_empty());
        settings.try_fold(self, |builder, setting| {
            let (key, value) = setting.split_once('=').unwrap_or((setting, ""));
            let set = builder.set(key.trim(), value.trim());
            set.map_err(|why| Error::invalid(format!("bad setting {setting:?}: {why}")))
        })
    }

    /// [Applies](Self::configure) the settings in the variable `PAGELOOM_CONF`, if it is set.
    pub fn configure_from_env(self) -> Result<Self> {
        match env::var(VARIABLE) {
            Ok(settings) => self.configure(&settings).map_err(|error| error.context(VARIABLE)),
            Err(VarError::NotPresent) => Ok(self),
            Err(error) => Err(Error::invalid(format!("{VARIABLE}: {error}"))),
        }
    }

    fn set(self, key: &str, value: &str) -> Result<Self, String> {
        Ok(match key {
            "cap" if value.ends_with('%') => {
                let bytes = fraction(value)? * self.device.total_bytes() as f64;
                self.cap_bytes(bytes as usize)
            }
            "cap" => self.cap_bytes(size(value)?),
            "slack" => self.slack(fraction(value)?),
            "max_slack" => self.max_slack(fraction(value)?),
            "page_size" => self.page_bytes(size(value)?),
            "aliasing" => self.aliasing(parse(value, "true or false")?),
            "waits" => self.waits(parse(value, "true or false")?),
            "max_spare_mappings" => self.max_spare_mappings(parse(value, "a whole number")?),
            _ => return Err(format!("the known keys are {KEYS}")),
        })
    }
}

fn parse<T: FromStr>(value: &str, expected: &str) -> Result<T, String> {
    value.to_ascii_lowercase().parse().map_err(|_| format!("expected {expected}"))
}

fn size(value: &str) -> Result<usize, String> {
    const EXPECTED: &str = "a size such as 20GiB";
    // The parser turns an overflow into the largest number.
    let bytes = parse::<bytesize::ByteSize>(value, EXPECTED)?.as_u64();
    (1..u64::MAX).contains(&bytes).then_some(bytes as usize).ok_or(format!("expected {EXPECTED}"))
}

fn fraction(value: &str) -> Result<f64, String> {
    const EXPECTED: &str = "a percentage such as 2%";
    let (number, unit) = value.strip_suffix('%').map_or((value, 1.0), |number| (number, 100.0));
    let fraction = parse::<f64>(number.trim(), EXPECTED)? / unit;
    (fraction.is_finite() && fraction >= 0.0)
        .then_some(fraction)
        .ok_or(format!("expected {EXPECTED}"))
}
