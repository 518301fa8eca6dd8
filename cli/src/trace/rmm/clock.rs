//! Turns the Time column into seconds since the first row. Only a report's chart uses them, so a
//! time that cannot be read is that of the row before.

use super::numbers::decimal;

/// A smaller bare number may be a spreadsheet's count of days.
const EARLIEST_EPOCH_SECONDS: f64 = 1e9;

#[derive(Default)]
pub struct Clock {
    /// The reading that stands for zero. It moves back at each midnight.
    origin: Option<f64>,
    latest: f64,
}

impl Clock {
    pub fn read(&mut self, field: &[u8]) -> f32 {
        if let Some((reading, period)) = parse(field) {
            let origin = self.origin.get_or_insert(reading);
            if reading - *origin < self.latest - period / 2.0 {
                *origin -= period;
            }
            self.latest = self.latest.max(reading - *origin);
        }
        self.latest as f32
    }
}

/// The seconds, and after how many of them this kind of time starts again.
fn parse(field: &[u8]) -> Option<(f64, f64)> {
    let time = field.rsplit(|byte| b" T".contains(byte)).next()?;
    let (whole, fraction) = match time.iter().position(|byte| b".,".contains(byte)) {
        Some(mark) => (&time[..mark], &time[mark + 1..time.len().min(mark + 10)]),
        None => (time, &b"0"[..]),
    };
    let (mut seconds, mut parts) = (0.0, 0);
    for part in whole.splitn(3, |&byte| byte == b':') {
        (seconds, parts) = (seconds * 60.0 + decimal(part)? as f64, parts + 1);
    }
    seconds += decimal(fraction)? as f64 / 10u64.pow(fraction.len() as u32) as f64;
    match parts {
        3 => Some((seconds, 86_400.0)),
        2 => Some((seconds, 3_600.0)),
        _ => (seconds >= EARLIEST_EPOCH_SECONDS).then_some((seconds, f64::INFINITY)),
    }
}
