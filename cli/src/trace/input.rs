//! A file's bytes: unpacked, in UTF-8 if they are text, and no more of them than the limit.

use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::Limits;

const BUFFER_BYTES: usize = 64 << 10;

const OTHER_PACKINGS: [(&[u8], &str); 4] = [
    (b"PK\x03\x04", "a zip archive or a workbook: unpack it, or save it as CSV"),
    (b"\x28\xb5\x2f\xfd", "packed with zstd: pipe it through zstdcat"),
    (b"\xfd7zX", "packed with xz: pipe it through xzcat"),
    (b"BZh9", "packed with bzip2: pipe it through bzcat"),
];

type Bytes<'a> = Box<dyn Read + 'a>;

pub struct Input<'a> {
    bytes: BufReader<Bytes<'a>>,
    head: Vec<u8>,
    limits: &'a Limits,
    /// Up to the end of the buffer.
    filled_bytes: u64,
    last_record_end: u64,
    is_cut_off: bool,
}

impl<'a> Input<'a> {
    pub fn open(bytes: impl Read + 'a, limits: &'a Limits) -> Result<Self, String> {
        let bytes: Bytes = match peek(Box::new(bytes), 2)? {
            (start, bytes) if start == [0x1f, 0x8b] => Box::new(MultiGzDecoder::new(bytes)),
            (_, bytes) => bytes,
        };
        // What has no byte-order mark passes unchanged, as a pickle must.
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        let (head, bytes) = peek(Box::new(text), BUFFER_BYTES)?;
        if let Some((_, what)) = OTHER_PACKINGS.iter().find(|(magic, _)| head.starts_with(magic)) {
            return Err(format!("it is {what}"));
        }
        let bytes = BufReader::with_capacity(BUFFER_BYTES, bytes);
        Ok(Self { bytes, head, limits, filled_bytes: 0, last_record_end: 0, is_cut_off: false })
    }

    /// The first bytes. They tell the format, since standard input has no name.
    pub fn head(&self) -> &[u8] {
        &self.head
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

    /// Fails once too long a stretch has had no allocation or free. `has_record` says whether one was
    /// read since the last call.
    pub fn check_gap(&mut self, has_record: bool) -> Result<(), String> {
        if has_record {
            self.last_record_end = self.offset();
        }
        self.limits.check_gap(self.offset() - self.last_record_end)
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

/// Up to `count` of the first bytes, and a reader of everything.
fn peek(mut bytes: Bytes<'_>, count: usize) -> Result<(Vec<u8>, Bytes<'_>), String> {
    let mut start = Vec::new();
    match bytes.by_ref().take(count as u64).read_to_end(&mut start) {
        Err(error) if error.kind() != ErrorKind::UnexpectedEof => {
            Err(format!("cannot read on: {error}"))
        }
        Err(_) if start.is_empty() => Err("the gzip data is cut off at its very start".into()),
        Err(_) => Ok((start.clone(), Box::new(Cursor::new(start).chain(CutOff)))),
        Ok(_) => Ok((start.clone(), Box::new(Cursor::new(start).chain(bytes)))),
    }
}

/// What comes after the last byte of gzip data that stops short.
struct CutOff;

impl Read for CutOff {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(ErrorKind::UnexpectedEof.into())
    }
}
