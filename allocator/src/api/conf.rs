//! Settings as text, for programs that are not written in Rust.

use std::str::FromStr;

use pageloom_hal::{Error, Result};

const KEYS: &str = "cap, soft_cap, headroom, soft_headroom, slack, max_slack, page_size, aliasing, max_spare_mappings, waits, \
     device_order, guard, exportable, spill, spill_ahead, neighbours";

/// Makes those checks of [`configure`](crate::AllocatorBuilder::configure) that need no device.
pub fn check_settings(settings: &str) -> Result<()> {
    parse_settings(settings).map(drop)
}

pub(super) enum Setting {
    Cap(usize),
    CapFraction(f64),
    SoftCap(f64),
    Neighbours(bool),
    Headroom(usize),
    SoftHeadroom(usize),
    Spill(usize),
    SpillAhead(usize),
    Slack(f64),
    MaxSlack(f64),
    PageSize(usize),
    Aliasing(bool),
    Waits(bool),
    DeviceOrder(bool),
    Guard(bool),
    Exportable(bool),
    MaxSpareMappings(usize),
}

pub(super) fn parse_settings(settings: &str) -> Result<Vec<Setting>> {
    let parse_one = |setting: &str| {
        let (key, value) = setting.split_once('=').unwrap_or((setting, ""));
        let parsed = parse_setting(key.trim(), value.trim());
        parsed.map_err(|why| Error::invalid(format!("bad setting {setting:?}: {why}")))
    };
    settings
        .split(',')
        .map(str::trim)
        .filter(|setting| !setting.is_empty())
        .map(parse_one)
        .collect()
}

fn parse_setting(key: &str, value: &str) -> Result<Setting, String> {
    Ok(match key {
        "cap" if value.ends_with('%') => Setting::CapFraction(fraction(value)?),
        "cap" => Setting::Cap(size(value)?),
        "soft_cap" => Setting::SoftCap(fraction(value)?),
        "neighbours" => Setting::Neighbours(parse(value, "true or false")?),
        "headroom" => Setting::Headroom(size_or_zero(value)?),
        "soft_headroom" => Setting::SoftHeadroom(size_or_zero(value)?),
        "spill" => Setting::Spill(size_or_zero(value)?),
        "spill_ahead" => Setting::SpillAhead(size_or_zero(value)?),
        "slack" => Setting::Slack(fraction(value)?),
        "max_slack" => Setting::MaxSlack(fraction(value)?),
        "page_size" => Setting::PageSize(size(value)?),
        "aliasing" => Setting::Aliasing(parse(value, "true or false")?),
        "device_order" => Setting::DeviceOrder(parse(value, "true or false")?),
        "guard" => Setting::Guard(parse(value, "true or false")?),
        "exportable" => Setting::Exportable(parse(value, "true or false")?),
        "waits" => Setting::Waits(parse(value, "true or false")?),
        "max_spare_mappings" => Setting::MaxSpareMappings(parse(value, "a whole number")?),
        _ => return Err(format!("the known keys are {KEYS}")),
    })
}

fn parse<T: FromStr>(value: &str, expected: &str) -> Result<T, String> {
    value.to_ascii_lowercase().parse().map_err(|_| format!("expected {expected}"))
}

const A_SIZE: &str = "a size such as 20GiB";

fn size(value: &str) -> Result<usize, String> {
    match size_or_zero(value)? {
        0 => Err(format!("expected {A_SIZE}")),
        bytes => Ok(bytes),
    }
}

fn size_or_zero(value: &str) -> Result<usize, String> {
    let bytes = parse::<bytesize::ByteSize>(value, A_SIZE)?.as_u64();
    // The parser turns an overflow into the largest number.
    if bytes == u64::MAX {
        return Err(format!("expected {A_SIZE}"));
    }
    Ok(bytes as usize)
}

fn fraction(value: &str) -> Result<f64, String> {
    const EXPECTED: &str = "a percentage such as 2%";
    let (number, unit) = value.strip_suffix('%').map_or((value, 1.0), |number| (number, 100.0));
    let fraction = parse::<f64>(number.trim(), EXPECTED)? / unit;
    if !fraction.is_finite() || fraction < 0.0 {
        return Err(format!("expected {EXPECTED}"));
    }
    Ok(fraction)
}
