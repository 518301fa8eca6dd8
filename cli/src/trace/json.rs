//! Reads JSON as a stream: the profiler's trace, or a snapshot.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Cursor, Read};

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::gpu::{Gpus, Properties};
use super::json_text::Text;
use super::limits::{Limits, over, reserve_sparingly};
use super::profile::{self, Profile};
use super::snapshot::{self, Handle, Store, Value, Word};
use super::{Input, Trace, foreign};

/// A longer line is not the profiler's own, which has a few keys on each.
const LONGEST_REPAIRED_LINE: usize = 64 << 10;

/// Whether `head` starts JSON. A log can start with a bracket too, or with a line of JSON.
pub fn starts(head: &[u8]) -> bool {
    let has = |key: &str| memchr::memmem::find(head, key.as_bytes()).is_some();
    matches!(head.trim_ascii_start(), [b'{' | b'[', ..])
        && (serde_json::from_slice::<IgnoredAny>(head).err().is_none_or(|error| error.is_eof())
            || ["\"traceEvents\"", "\"schemaVersion\"", "\"device_traces\""].into_iter().any(has))
}

pub fn read(input: Input, device: Option<u32>, limits: &Limits) -> Result<Trace, String> {
    let (head, has_advanced) = (input.head().to_vec(), Cell::new(false));
    let mut marks = head.iter().filter(|byte| !byte.is_ascii_whitespace());
    if [marks.next(), marks.next()] == [Some(&b'['); 2] {
        return Err(foreign::timeline());
    }
    let mut reader = Reader {
        limits,
        has_advanced: &has_advanced,
        store: Store::new(),
        profile: None,
        gpus: Vec::new(),
    };
    let mut watched = Watched {
        input,
        has_advanced: &has_advanced,
        is_a_profile: memchr::memmem::find(&head, b"\"traceEvents\"").is_some(),
        lines: Cursor::default(),
        is_within_a_line: false,
        repair_count: 0,
    };
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(&mut watched));
    let root = Any { reader: &mut reader, depth: 0 }.deserialize(&mut json);
    let root = root.and_then(|root| json.end().map(|()| root)).map_err(|error| {
        match error.classify() {
            serde_json::error::Category::Eof => format!("the JSON is cut off: {error}"),
            serde_json::error::Category::Syntax => format!("the JSON is damaged: {error}"),
            _ => error.to_string(),
        }
    })?;
    match (reader.profile, root.handle()) {
        (Some(profile), _) => {
            let mut trace = profile.into_trace(device, &reader.gpus, limits)?;
            trace.skipped.invalid_names = watched.repair_count;
            Ok(trace)
        }
        (None, root) if snapshot::can_be_one(root) => {
            snapshot::from_store(reader.store, root, device, limits)
        }
        _ => Err(foreign::name(&head).unwrap_or_else(|| {
            "it is JSON, but has neither a profiler's traceEvents nor a snapshot's segments".into()
        })),
    }
}

/// The input, which ends where too long a stretch has had no entry. A profile's lines are repaired.
struct Watched<'a> {
    input: Input<'a>,
    has_advanced: &'a Cell<bool>,
    is_a_profile: bool,
    /// What has been taken from the input, and not yet been read.
    lines: Cursor<Vec<u8>>,
    /// Whether `lines` ends in the middle of a line.
    is_within_a_line: bool,
    repair_count: u64,
}

impl Watched<'_> {
    /// Takes the input's next bytes, up to the end of a line unless that line is very long.
    fn take_lines(&mut self) -> Result<(), String> {
        self.input.check_gap(self.has_advanced.take())?;
        let mut lines = std::mem::take(&mut self.lines).into_inner();
        lines.clear();
        let starts_within_a_line = self.is_within_a_line;
        self.is_within_a_line = true;
        while self.is_within_a_line && lines.len() < LONGEST_REPAIRED_LINE {
            let bytes = self.input.available()?;
            let end = memchr::memrchr(b'\n', bytes).map(|last| last + 1);
            self.is_within_a_line = end.is_none() && !bytes.is_empty();
            let len = end.unwrap_or(bytes.len());
            lines.extend_from_slice(&bytes[..len]);
            self.input.consume(len);
        }
        if self.is_a_profile && !self.is_within_a_line {
            let whole = lines.split_mut(|&byte| byte == b'\n').skip(starts_within_a_line.into());
            for line in whole {
                self.repair_count += u64::from(profile::repair(line));
            }
        }
        self.lines = Cursor::new(lines);
        Ok(())
    }
}

impl Read for Watched<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.lines.position() == self.lines.get_ref().len() as u64 {
            self.take_lines().map_err(io::Error::other)?;
        }
        self.lines.read(buffer)
    }
}

struct Reader<'a> {
    limits: &'a Limits,
    has_advanced: &'a Cell<bool>,
    store: Store,
    profile: Option<Profile>,
    gpus: Vec<Properties>,
}

/// Any value. The store keeps what a snapshot needs of it.
struct Any<'a, 'b> {
    reader: &'a mut Reader<'b>,
    depth: usize,
}

impl<'b> Any<'_, 'b> {
    fn inner<E: de::Error>(&mut self) -> Result<Any<'_, 'b>, E> {
        match self.reader.limits.nesting {
            most if self.depth >= most => Err(E::custom(over(most, "nested lists and objects"))),
            _ => Ok(Any { reader: self.reader, depth: self.depth + 1 }),
        }
    }

    fn check<E: de::Error>(&self, open_items: usize) -> Result<(), E> {
        let bytes = self.reader.store.bytes() + open_items * size_of::<Handle>();
        self.reader.limits.check_data(bytes).map_err(E::custom)
    }
}

impl<'de> DeserializeSeed<'de> for Any<'_, '_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Any<'_, '_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Int(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Int(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(Value::Int(value as i64))
    }

    /// Some writers make a float of each number.
    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        let is_exact = value.fract() == 0.0 && value.abs() <= (1u64 << f64::MANTISSA_DIGITS) as f64;
        Ok(if is_exact { Value::Int(value as i64) } else { Value::Handle(Handle::OTHER) })
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Handle(Handle::OTHER))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        let kept = &text.as_bytes()[..text.len().min(snapshot::KEPT_TEXT_BYTES)];
        Ok(Value::Handle(self.reader.store.text(kept)))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut json: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = json.next_element_seed(self.inner()?)? {
            reserve_sparingly(&mut items, 1);
            items.push(item.handle());
            self.check(items.len())?;
        }
        Ok(Value::Handle(self.reader.store.list(items)))
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut json: A) -> Result<Value, A::Error> {
        let mut fields: Vec<(Word, Value)> = Vec::new();
        let key =
            |key: &[u8]| (Word::named(key), key == b"traceEvents", key == b"deviceProperties");
        while let Some(key) = json.next_key_seed(Text(key))? {
            match key {
                (Some(word), ..) if fields.iter().all(|field| field.0 != word) => {
                    fields.push((word, json.next_value_seed(self.inner()?)?))
                }
                (.., true) if self.depth == 0 => self.reader.gpus = json.next_value_seed(Gpus)?,
                (_, true, _) if self.depth == 0 => {
                    let Reader { limits, has_advanced, profile, .. } = &mut *self.reader;
                    json.next_value_seed(
                        profile.get_or_insert_default().events(limits, has_advanced),
                    )?
                }
                _ => _ = json.next_value::<IgnoredAny>()?,
            }
        }
        let Reader { store, has_advanced, .. } = self.reader;
        let (before, dict) = (store.record_count(), store.dict(&fields));
        has_advanced.set(has_advanced.get() || store.record_count() > before);
        Ok(Value::Handle(dict))
    }
}
