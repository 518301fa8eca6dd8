//! Splits text into lines, which end in LF, CR LF or CR.

use pageloom::hal::Bytes;

use crate::trace::Input;
use crate::trace::limits::{Limits, over};

pub struct Lines<'a> {
    input: Input<'a>,
    limits: &'a Limits,
    text: Vec<u8>,
    number: u32,
    ending: Option<u8>,
}

impl<'a> Lines<'a> {
    pub fn new(input: Input<'a>, limits: &'a Limits) -> Self {
        Self { input, limits, text: Vec::new(), number: 0, ending: None }
    }

    /// Goes to the next line, if there is one.
    pub fn advance(&mut self) -> Result<bool, String> {
        if self.ending.take() == Some(b'\r') && self.input.available()?.first() == Some(&b'\n') {
            self.input.consume(1);
        }
        self.text.clear();
        if self.input.available()?.is_empty() {
            return Ok(false);
        }
        self.number += 1;
        if self.number > self.limits.lines {
            return Err(over(self.limits.lines, "lines"));
        }
        loop {
            let bytes = self.input.available()?;
            let len = memchr::memchr2(b'\n', b'\r', bytes).unwrap_or(bytes.len());
            self.text.extend_from_slice(&bytes[..len]);
            self.ending = bytes.get(len).copied();
            let is_over = self.ending.is_some() || bytes.is_empty();
            self.input.consume(len + usize::from(self.ending.is_some()));
            if self.text.len() > self.limits.line_bytes {
                return Err(over(Bytes(self.limits.line_bytes), "in a line"));
            }
            if is_over {
                return Ok(true);
            }
        }
    }

    /// Without the zeros that a file system can leave after a crash, or the end mark of DOS.
    pub fn text(&self) -> &[u8] {
        let last = self.text.iter().rposition(|byte| !matches!(byte, 0 | 0x1a));
        &self.text[..last.map_or(0, |last| last + 1)]
    }

    /// From one.
    pub fn number(&self) -> u32 {
        self.number.max(1)
    }

    pub fn is_ended(&self) -> bool {
        self.ending.is_some()
    }

    /// As [`Input::check_gap`], for the current line.
    pub fn check_gap(&mut self, is_a_row: bool) -> Result<(), String> {
        self.input.check_gap(is_a_row)
    }

    pub fn input(&self) -> &Input<'a> {
        &self.input
    }
}
