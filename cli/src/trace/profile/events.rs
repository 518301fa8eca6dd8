//! Picks the memory events out of a profiler's `traceEvents`.

use std::cell::Cell;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::{MemoryEvent, Profile};
use crate::trace::json_text::Text;
use crate::trace::limits::{Limits, over};

const ARGUMENTS: [&str; 6] =
    ["Addr", "Bytes", "Device Type", "Device Id", "Total Allocated", "Total Reserved"];

type Arguments = [Option<i64>; ARGUMENTS.len()];

pub struct Events<'a> {
    pub(super) profile: &'a mut Profile,
    pub(super) limits: &'a Limits,
    pub(super) has_advanced: &'a Cell<bool>,
}

impl<'de> DeserializeSeed<'de> for Events<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Events<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of trace events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut json: A) -> Result<(), A::Error> {
        let mut count = 0;
        while let Some(event) = json.next_element::<Event>()? {
            count += 1;
            if count > self.limits.lines {
                return Err(A::Error::custom(over(self.limits.lines, "trace events of any kind")));
            }
            self.has_advanced.set(true);
            let event = event.of_memory().map_err(A::Error::custom)?;
            event
                .into_iter()
                .try_for_each(|it| self.profile.add(it, self.limits))
                .map_err(A::Error::custom)?;
        }
        Ok(())
    }
}

/// Its keys can come in any order, so each event's few numbers are kept until its name is known.
#[derive(Default)]
struct Event {
    is_named: bool,
    /// `None` unless it is of memory.
    has_failed: Option<bool>,
    micros: Option<f64>,
    arguments: Arguments,
}

impl Event {
    fn of_memory(self) -> Result<Option<MemoryEvent>, String> {
        let Some(has_failed) = self.has_failed else { return Ok(None) };
        let missing = |key: &str| format!("a memory event's {key:?} is missing or not valid");
        let needed = |index: usize| self.arguments[index].ok_or_else(|| missing(ARGUMENTS[index]));
        let size = |index: usize| self.arguments[index].and_then(|it| usize::try_from(it).ok());
        Ok(Some(MemoryEvent {
            has_failed,
            micros: self.micros.ok_or_else(|| missing("ts"))?,
            address: if has_failed { 0 } else { needed(0)? as u64 },
            bytes: needed(1)?,
            device_type: needed(2)?,
            device: needed(3)?,
            allocated: size(4),
            reserved: size(5),
        }))
    }
}

impl<'de> Deserialize<'de> for Event {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Event {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a trace event")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut json: A) -> Result<Self, A::Error> {
        while let Some(key) = json.next_key_seed(among(&["name", "ts", "args"]))? {
            let is_of_no_use = key > Some(0) && self.is_named && self.has_failed.is_none();
            match key.filter(|_| !is_of_no_use) {
                Some(0) => {
                    let name = json.next_value_seed(among(&["[memory]", "[OutOfMemory]"]))?;
                    (self.is_named, self.has_failed) = (true, name.map(|index| index == 1));
                }
                Some(1) => self.micros = json.next_value::<Number>()?.real(),
                Some(_) => self.arguments = json.next_value::<Found>()?.0,
                None => _ = json.next_value::<IgnoredAny>()?,
            }
        }
        Ok(self)
    }
}

/// Reads a string as its place in `words`.
fn among(words: &'static [&str]) -> Text<impl Fn(&[u8]) -> Option<usize>> {
    Text(|text: &[u8]| words.iter().position(|it| it.as_bytes() == text))
}

/// The arguments of a memory event, among any others.
#[derive(Default)]
struct Found(Arguments);

impl<'de> Deserialize<'de> for Found {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Found {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an event's args")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut json: A) -> Result<Self, A::Error> {
        while let Some(key) = json.next_key_seed(among(&ARGUMENTS))? {
            match key {
                Some(index) => self.0[index] = json.next_value::<Number>()?.whole(),
                None => _ = json.next_value::<IgnoredAny>()?,
            }
        }
        Ok(self)
    }
}

/// Other events have other things under the same keys.
#[derive(Clone, Copy)]
enum Number {
    Whole(i64),
    Fraction(f64),
    Other,
}

impl Number {
    fn whole(self) -> Option<i64> {
        match self {
            Self::Whole(number) => Some(number),
            Self::Fraction(number) => (number.fract() == 0.0).then_some(number as i64),
            Self::Other => None,
        }
    }

    fn real(self) -> Option<f64> {
        match self {
            Self::Whole(number) => Some(number as f64),
            Self::Fraction(number) => Some(number),
            Self::Other => None,
        }
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_any(Self::Other)
    }
}

impl<'de> Visitor<'de> for Number {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number or a string")
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self, E> {
        Ok(Self::Whole(number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self, E> {
        Ok(Self::Whole(number as i64))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Self, E> {
        Ok(Self::Fraction(number))
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(Self::Other)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(Self::Other)
    }
}
