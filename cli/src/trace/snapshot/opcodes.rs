//! Decodes a pickle's instructions, of protocols 0 to 5. Those that name a class or make a call
//! are errors.

use pageloom::hal::Bytes;

use crate::trace::limits::{Limits, over};
use crate::trace::{Input, quoted};

/// Only this much of a string is kept.
pub const KEPT_TEXT_BYTES: usize = 1024;

pub enum Opcode {
    Stop,
    Nothing,
    Mark,
    Pop,
    PopMark,
    /// Those from 2^63 up, which can be addresses, wrap around.
    Int(i64),
    /// Its bytes are in [`Opcodes::text`].
    Text,
    /// None, a float, bytes or a huge integer: a snapshot needs none of them.
    Other,
    /// A list, tuple or set of that many items, or of those since the mark.
    List(Option<usize>),
    Dict(Option<usize>),
    Append(Option<usize>),
    SetItems(Option<usize>),
    /// To that place of the memo, or to the next.
    Put(Option<usize>),
    Get(usize),
}

pub struct Opcodes<'a> {
    pub input: Input<'a>,
    limits: &'a Limits,
    pub text: Vec<u8>,
}

impl<'a> Opcodes<'a> {
    pub fn new(input: Input<'a>, limits: &'a Limits) -> Self {
        Self { input, limits, text: Vec::new() }
    }

    /// The names in the comments are those of Python's `pickletools`.
    #[inline]
    pub fn next(&mut self) -> Result<Opcode, String> {
        use Opcode::*;
        Ok(match self.unsigned::<1>()? as u8 {
            b'h' => Get(self.unsigned::<1>()?),       // BINGET
            b'j' => Get(self.unsigned::<4>()?),       // LONG_BINGET
            0x94 => Put(None),                        // MEMOIZE
            b'q' => Put(Some(self.unsigned::<1>()?)), // BINPUT
            b'r' => Put(Some(self.unsigned::<4>()?)), // LONG_BINPUT
            b'(' => Mark,
            b'}' => Dict(Some(0)),
            b'd' => Dict(None),
            b's' => SetItems(Some(2)),
            b'u' => SetItems(None),
            b']' | b')' | 0x8f => List(Some(0)), // EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET
            b'l' | b't' | 0x91 => List(None),    // LIST, TUPLE, FROZENSET
            code @ 0x85..=0x87 => List(Some(usize::from(code - 0x84))), // TUPLE1 to TUPLE3
            b'a' => Append(Some(1)),
            b'e' | 0x90 => Append(None), // APPENDS, ADDITEMS
            b'K' => Int(self.unsigned::<1>()? as i64),
            b'M' => Int(self.unsigned::<2>()? as i64),
            b'J' => Int((self.unsigned::<4>()? as i32).into()),
            0x88 => Int(1),                                    // NEWTRUE
            0x89 => Int(0),                                    // NEWFALSE
            0x8a => long(self.counted::<1>()?),                // LONG1
            0x8c | b'U' => self.counted::<1>().map(|_| Text)?, // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => self.counted::<4>().map(|_| Text)?, // BINUNICODE, BINSTRING
            code => self.rare(code)?,
        })
    }

    #[inline(never)]
    fn rare(&mut self, code: u8) -> Result<Opcode, String> {
        use Opcode::*;
        Ok(match code {
            b'.' => Stop,
            0x80 => match self.unsigned::<1>()? {
                0..=5 => Nothing,
                protocol => return Err(format!("pickle protocol {protocol} is not one of 0 to 5")),
            },
            0x95 => self.unsigned::<8>().map(|_| Nothing)?, // FRAME
            b'0' => Pop,
            b'1' => PopMark,
            b'N' => Other,
            b'G' => self.unsigned::<8>().map(|_| Other)?, // BINFLOAT
            0x8b => long(self.counted::<4>()?),           // LONG4
            0x8d => self.counted::<8>().map(|_| Text)?,   // BINUNICODE8
            b'C' => self.counted::<1>().map(|_| Other)?,  // SHORT_BINBYTES
            b'B' => self.counted::<4>().map(|_| Other)?,  // BINBYTES
            0x8e | 0x96 => self.counted::<8>().map(|_| Other)?, // BINBYTES8, BYTEARRAY8
            b'F' => self.line().map(|_| Other)?,
            b'I' | b'L' => self.number_on_line()?.and_then(wrapped).map_or(Other, Int),
            b'g' => Get(self.index_on_line()?),
            b'p' => Put(Some(self.index_on_line()?)),
            b'V' => {
                self.text = unescaped(self.line()?);
                Text
            }
            b'c' | b'i' => {
                let name = [self.line()?.to_vec(), self.line()?.to_vec()].join(&b'.');
                return Err(not_data(&format!("names {}", quoted(&name))));
            }
            // STACK_GLOBAL, whose name is the last string.
            0x93 => return Err(not_data(&format!("names {}", quoted(&self.text)))),
            b'R' | b'b' | b'o' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x97 | 0x98 => {
                return Err(not_data("builds an object"));
            }
            _ => return Err(format!("{code:#04x} is not an instruction that a snapshot has")),
        })
    }

    #[inline]
    fn available(&mut self) -> Result<&[u8], String> {
        match self.input.available()? {
            [] => Err("the pickle is cut off, and what is missing cannot be rebuilt".into()),
            bytes => Ok(bytes),
        }
    }

    /// An integer of `N` bytes, the lowest first.
    #[inline(always)]
    fn unsigned<const N: usize>(&mut self) -> Result<usize, String> {
        let mut bytes = [0; 8];
        if let Some(whole) = self.available()?.first_chunk::<N>() {
            bytes[..N].copy_from_slice(whole);
            self.input.consume(N);
        } else {
            for byte in &mut bytes[..N] {
                *byte = self.available()?[0];
                self.input.consume(1);
            }
        }
        Ok(u64::from_le_bytes(bytes) as usize)
    }

    /// The start of some bytes that follow their count.
    fn counted<const N: usize>(&mut self) -> Result<&[u8], String> {
        let mut left = self.unsigned::<N>()?;
        self.limits.check_gap(left as u64)?;
        let mut text = std::mem::take(&mut self.text);
        text.clear();
        while left > 0 {
            let bytes = self.available()?;
            let len = left.min(bytes.len());
            text.extend_from_slice(&bytes[..len.min(KEPT_TEXT_BYTES - text.len())]);
            self.input.consume(len);
            left -= len;
        }
        self.text = text;
        Ok(&self.text)
    }

    fn line(&mut self) -> Result<&[u8], String> {
        self.text.clear();
        for _ in 0..=self.limits.line_bytes {
            match self.unsigned::<1>()? as u8 {
                b'\n' => return Ok(&self.text),
                byte if self.text.len() < KEPT_TEXT_BYTES => self.text.push(byte),
                _ => {}
            }
        }
        Err(over(Bytes(self.limits.line_bytes), "in a line"))
    }

    fn number_on_line(&mut self) -> Result<Option<i128>, String> {
        let text = str::from_utf8(self.line()?).unwrap_or_default();
        Ok(text.trim_end_matches('L').parse().ok())
    }

    fn index_on_line(&mut self) -> Result<usize, String> {
        let index = self.number_on_line()?.and_then(|number| u32::try_from(number).ok());
        Ok(index.ok_or("a place in the memo is not a number")? as usize)
    }
}

fn not_data(deed: &str) -> String {
    format!("the pickle {deed}, but a snapshot is plain data; nothing was run")
}

fn wrapped(number: i128) -> Option<i64> {
    (i128::from(i64::MIN)..=u64::MAX.into()).contains(&number).then_some(number as i64)
}

/// Two's complement, the lowest byte first.
fn long(bytes: &[u8]) -> Opcode {
    let mut wide = [if bytes.last() >= Some(&0x80) { 0xff } else { 0 }; 16];
    let Some(low) = wide.get_mut(..bytes.len()) else { return Opcode::Other };
    low.copy_from_slice(bytes);
    wrapped(i128::from_le_bytes(wide)).map_or(Opcode::Other, Opcode::Int)
}

/// Protocol 0 writes Latin-1, with `\uXXXX` and `\UXXXXXXXX` for the rest.
fn unescaped(mut bytes: &[u8]) -> Vec<u8> {
    let escape = |bytes: &[u8], len: usize| {
        let code = u32::from_str_radix(str::from_utf8(bytes.get(2..len)?).ok()?, 16).ok()?;
        Some((char::from_u32(code)?, len))
    };
    let mut text = String::new();
    while let Some(&first) = bytes.first() {
        let escaped = match bytes {
            [b'\\', b'u', ..] => escape(bytes, 6),
            [b'\\', b'U', ..] => escape(bytes, 10),
            _ => None,
        };
        let (character, len) = escaped.unwrap_or((first.into(), 1));
        text.push(character);
        bytes = &bytes[len..];
    }
    text.into_bytes()
}
