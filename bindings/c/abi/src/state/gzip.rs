//! A gzip file that is complete and valid after every write.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};

use flate2::write::GzEncoder;
use flate2::{Compression, Crc};

/// Once this much uncompressed text has been written, it is compressed into one member.
const PACK_BYTES: usize = 128 << 10;

/// A gzip member's header: magic, deflate, no flags, no time, no hints, an unknown system. `write` builds
/// each member itself, since a `GzEncoder` for each row makes a recording 40 times as slow.
const MEMBER_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
const LAST_STORED_BLOCK: u8 = 1;

/// A gzip file is a series of members, which readers concatenate. Each write appends an uncompressed
/// member. After `PACK_BYTES` of text, one compressed member replaces the uncompressed ones.
pub(crate) struct WholeGzip {
    file: File,
    /// The offset of the first uncompressed member. It is `None` for a pipe, which cannot be rewritten.
    packed_end: Option<u64>,
    /// The text of the uncompressed members.
    unpacked: Vec<u8>,
}

impl WholeGzip {
    /// `file` is empty.
    pub(crate) fn new(file: File) -> Self {
        let packed_end = file.metadata().is_ok_and(|metadata| metadata.is_file()).then_some(0);
        Self { file, packed_end, unpacked: Vec::new() }
    }

    fn pack(&mut self, start: u64) -> io::Result<()> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&self.unpacked)?;
        let member = encoder.finish()?;
        // Truncate first: a crash before the write then loses these rows, but leaves a valid file.
        self.file.set_len(start)?;
        self.file.seek(SeekFrom::Start(start))?;
        self.file.write_all(&member)?;
        self.packed_end = Some(start + member.len() as u64);
        self.unpacked.clear();
        Ok(())
    }
}

impl Write for WholeGzip {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        let text = &text[..text.len().min(u16::MAX.into())];
        let (len, mut crc) = (text.len() as u16, Crc::new());
        crc.update(text);
        let (block, trailer) =
            ([len, !len].map(u16::to_le_bytes), [crc.sum(), len.into()].map(u32::to_le_bytes));
        let member = [
            &MEMBER_HEADER,
            &[LAST_STORED_BLOCK][..],
            block.as_flattened(),
            text,
            trailer.as_flattened(),
        ];
        self.file.write_all(&member.concat())?;
        if let Some(start) = self.packed_end {
            self.unpacked.extend(text);
            if self.unpacked.len() >= PACK_BYTES {
                self.pack(start)?;
            }
        }
        Ok(text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
