//! A JSON string that is looked at, and not kept.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Visitor};

/// A string, of which only the function's result is kept. It need not be UTF-8: the profiler writes names
/// as it finds them.
#[derive(Clone, Copy)]
pub struct Text<F>(pub F);

impl<'de, T, F: Fn(&[u8]) -> T> DeserializeSeed<'de> for Text<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<T, D::Error> {
        json.deserialize_bytes(self)
    }
}

impl<T, F: Fn(&[u8]) -> T> Visitor<'_> for Text<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, text: &[u8]) -> Result<T, E> {
        Ok(self.0(text))
    }
}
