//! A file's bytes: unpacked, in UTF-8 if they are text, and no more of them than the limit.

use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};

use flate2::read::MultiGzDecoder;

use super::Limits;

const BUFFER_BYTES: usize = 64 << 10;

const OTHER_PACKINGS: [(&[u8], &str); 4] = [
    (b"PK\x03\x04", "a zip archive or a workbook: unpack it, or save it as CSV"),
    (b"\x28\xb5\x2f\xfd", "packed with zstd: pipe it through zstdcat"),
    (b"\xfd7zX", "packed with xz: pipe it through xzcat"),
    (b"BZh9", "packed with bzip2: pipe it through bzcat"),
];

pub enum Format {
    Text,
    Pickle,
}

pub struct Input<'a> {
    bytes: BufReader<Box<dyn Read + 'a>>,
    limits: &'a Limits,
    /// Up to the end of the buffer.
    filled_bytes: u64,
    is_cut_off: bool,
}

impl<'a> Input<'a> {
    /// Tells the format by the first bytes, since standard input has no name.
    pub fn open(bytes: impl Read + 'a, limits: &'a Limits) -> Result<(Self, Format), String> {
        let (start, bytes) = peek(Box::new(bytes), 0)?;
        let (start, bytes) = match start[..] {
            [0x1f, 0x8b, ..] => peek(Box::new(MultiGzDecoder::new(bytes)), 0)?,
            _ => (start, bytes),
        };
        if let Some((_, what)) = OTHER_PACKINGS.iter().find(|(magic, _)| start.starts_with(magic)) {
            return Err(format!("it is {what}"));
        }
        let (bytes, format) = match start[..] {
            [0x80, ..] | [b'}' | b']', b'q', 0, ..] | [b'(', b'd' | b'l', b'p', b'0'] => {
                (bytes, Format::Pickle)
            }
            [0xef, 0xbb, 0xbf, ..] => (peek(bytes, 3)?.1, Format::Text),
            [0xff, 0xfe, ..] => (Utf16::over(peek(bytes, 2)?.1, u16::from_le_bytes), Format::Text),
            [0xfe, 0xff, ..] => (Utf16::over(peek(bytes, 2)?.1, u16::from_be_bytes), Format::Text),
            _ => (bytes, Format::Text),
        };
        let bytes = BufReader::with_capacity(BUFFER_BYTES, bytes);
        Ok((Self { bytes, limits, filled_bytes: 0, is_cut_off: false }, format))
    }

    /// The next bytes, which are none only at the end.
    #[inline]
    pub fn available(&mut self) -> Result<&[u8], String> {
        if self.bytes.buffer().is_empty() {
            self.fill()?;
        }
        Ok(self.bytes.buffer())
    }

    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.bytes.consume(count);
    }

    pub fn offset(&self) -> u64 {
        self.filled_bytes - self.bytes.buffer().len() as u64
    }

    /// Whether the end came in the middle of gzip data, as after a crash of its writer.
    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off
    }

    #[cold]
    fn fill(&mut self) -> Result<(), String> {
        while !self.is_cut_off {
            match self.bytes.fill_buf() {
                Ok(bytes) => {
                    self.filled_bytes += bytes.len() as u64;
                    break;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => self.is_cut_off = true,
                Err(error) => return Err(format!("cannot read on: {error}")),
            }
        }
        self.limits.check_unpacked(self.filled_bytes)
    }
}

/// The first four bytes, and a reader of everything but the first `skip`.
fn peek<'a>(
    mut bytes: Box<dyn Read + 'a>,
    skip: u64,
) -> Result<(Vec<u8>, Box<dyn Read + 'a>), String> {
    let mut start = Vec::new();
    bytes.by_ref().take(4).read_to_end(&mut start).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => "the gzip data is cut off at its very start".into(),
        _ => error.to_string(),
    })?;
    let mut again = Cursor::new(start.clone());
    again.set_position(skip);
    Ok((start, Box::new(again.chain(bytes))))
}

/// Reads UTF-16, which PowerShell and spreadsheets write, as UTF-8. No row has a surrogate pair.
struct Utf16<'a> {
    units: BufReader<Box<dyn Read + 'a>>,
    decode: fn([u8; 2]) -> u16,
    first_half: Option<u8>,
    text: Cursor<Vec<u8>>,
}

impl<'a> Utf16<'a> {
    fn over(units: Box<dyn Read + 'a>, decode: fn([u8; 2]) -> u16) -> Box<dyn Read + 'a> {
        let units = BufReader::new(units);
        Box::new(Self { units, decode, first_half: None, text: Cursor::default() })
    }
}

impl Read for Utf16<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.text.fill_buf()?.is_empty() && !self.units.fill_buf()?.is_empty() {
            let mut text = String::new();
            for &byte in self.units.buffer() {
                match self.first_half.take() {
                    None => self.first_half = Some(byte),
                    Some(first) => text
                        .push(char::from_u32((self.decode)([first, byte]).into()).unwrap_or('?')),
                }
            }
            self.units.consume(self.units.buffer().len());
            self.text = Cursor::new(text.into_bytes());
        }
        self.text.read(buffer)
    }
}
