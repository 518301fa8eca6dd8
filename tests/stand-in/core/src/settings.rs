//! The settings in the environment.

use std::env;

use pageloom_hal::{Error, Result};

use crate::{control, counts};

/// What the crate's table of variables sets.
#[derive(Clone, Copy)]
pub struct Settings {
    /// How many devices there are.
    pub device_count: u32,
    /// The UUID of the first. Two processes with different ones number the devices differently.
    pub first_uuid: u32,
    /// The size of each.
    pub device_bytes: usize,
    /// The most addresses that can be reserved at once.
    pub address_bytes: usize,
    pub(crate) host_bytes: Option<usize>,
    pub(crate) lag: u64,
}

impl Settings {
    /// Reads the variables, and arms the fault and the report that they ask for.
    pub fn from_env() -> Result<Self> {
        if let Ok(fault) = env::var("STAND_IN_FAIL") {
            let [call, skip, code] = fault.split(':').collect::<Vec<_>>()[..] else {
                return Err(Error::invalid(format!("STAND_IN_FAIL={fault} is not NAME:SKIP:CODE")));
            };
            control::arm(call, number("STAND_IN_FAIL", skip)?, number("STAND_IN_FAIL", code)?);
        }
        if env::var_os("STAND_IN_REPORT").is_some() {
            counts::report_at_exit();
        }
        let read = |name, default| env::var(name).map_or(Ok(default), |text| number(name, &text));
        Ok(Self {
            device_count: read("STAND_IN_DEVICES", 2)?,
            first_uuid: read("STAND_IN_FIRST_UUID", 0)?,
            device_bytes: (read("STAND_IN_DEVICE_MIB", 64 << 10)? as usize) << 20,
            address_bytes: (read("STAND_IN_ADDRESS_MIB", u32::MAX)? as usize) << 20,
            host_bytes: Some((read("STAND_IN_HOST_MIB", 0)? as usize) << 20)
                .filter(|&bytes| bytes > 0),
            lag: read("STAND_IN_LAG", 200)?.into(),
        })
    }
}

fn number(variable: &str, text: &str) -> Result<u32> {
    text.strip_prefix("0x")
        .map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16))
        .map_err(|error| Error::invalid(format!("{variable}: {text:?}: {error}")))
}
