//! What is kept of a pickle. Equal strings, lists and frames are kept once, and a dict only if its
//! keys show it to be a part of a snapshot.

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::words::{WORDS, Word};
use crate::trace::limits::reserve_sparingly;

/// What a set spends on each member besides its contents, with the slack of its table.
const MEMBER_BYTES: usize = 72;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Other,
    /// A place of the memo that nothing was put in.
    Unset,
    /// A container that can still change.
    Open,
    Int,
    Text,
    List,
    Frame,
    Entry,
    Block,
    Segment,
    Root,
    /// A part of a snapshot with a bad field, whose key is the index.
    Flawed,
}

/// A kind, and an index among the things of that kind. The limit on RAM keeps that under 2^28.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(u32);

#[derive(Clone, Copy)]
pub enum Value {
    Int(i64),
    Handle(Handle),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub name: Handle,
    pub filename: Handle,
    pub line: i64,
}

/// Fifteen million of these make ten million events, so it has no padding to speak of.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub struct Entry {
    /// `None` if it is not a word of this reader.
    pub action: Option<Word>,
    /// For `oom`, the device's free bytes, or `u64::MAX` if the entry does not say.
    pub address: u64,
    pub size: usize,
    /// An index of [`Store::streams`].
    pub stream: u16,
    /// Since the first time in the file.
    pub seconds: f32,
    pub frames: Handle,
}

pub struct Block {
    pub state: Word,
    /// Early versions leave it to be summed up.
    pub address: Option<u64>,
    pub size: usize,
    pub requested_size: usize,
    pub frames: Handle,
}

pub struct Segment {
    pub device: usize,
    pub address: u64,
    pub size: usize,
    pub stream: u16,
    pub is_expandable: bool,
    pub blocks: Handle,
}

pub struct Root {
    pub segments: Handle,
    pub device_traces: Handle,
}

#[derive(Default)]
pub struct Store {
    pub texts: IndexSet<Box<[u8]>, RandomState>,
    pub lists: IndexSet<Box<[Handle]>, RandomState>,
    pub frames: IndexSet<Frame, RandomState>,
    pub streams: IndexSet<i64, RandomState>,
    pub entries: Vec<Entry>,
    pub blocks: Vec<Block>,
    pub segments: Vec<Segment>,
    pub roots: Vec<Root>,
    ints: Vec<i64>,
    first_time_us: Option<i64>,
    bytes: usize,
}

/// A dict's fields. A getter's error is the key whose value is missing or wrong.
struct Fields<'a>(&'a [(Word, Value)]);

impl Handle {
    pub const OTHER: Self = Self::new(Kind::Other, 0);
    pub const EMPTY_LIST: Self = Self::new(Kind::List, 0);

    pub const fn new(kind: Kind, index: usize) -> Self {
        Self((index as u32) << 4 | kind as u32)
    }

    pub fn kind(self) -> Kind {
        use Kind::*;
        const KINDS: [Kind; 12] =
            [Other, Unset, Open, Int, Text, List, Frame, Entry, Block, Segment, Root, Flawed];
        KINDS[self.0 as usize & 0xf]
    }

    pub fn index(self) -> usize {
        self.0 as usize >> 4
    }

    pub fn index_as(self, kind: Kind) -> Option<usize> {
        (self.kind() == kind).then(|| self.index())
    }
}

impl Value {
    /// No list of a snapshot has numbers that matter.
    pub fn handle(self) -> Handle {
        match self {
            Self::Int(_) => Handle::OTHER,
            Self::Handle(handle) => handle,
        }
    }

    pub fn word(self) -> Option<Word> {
        WORDS.get(self.handle().index_as(Kind::Text)?).map(|&(word, _)| word)
    }
}

impl Store {
    /// The words are the first texts, and the empty list is the first list.
    pub fn new() -> Self {
        let texts = WORDS.iter().map(|(_, text)| text.as_bytes().into()).collect();
        Self { texts, lists: [Box::default()].into_iter().collect(), ..Self::default() }
    }

    /// About how much RAM it takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn record_count(&self) -> usize {
        self.entries.len() + self.blocks.len() + self.segments.len()
    }

    /// A handle for the memo, which [`recall`](Self::recall) turns into `value` again.
    pub fn remember(&mut self, value: Value) -> Handle {
        match value {
            Value::Int(number) => push(&mut self.ints, number, Kind::Int, &mut self.bytes),
            Value::Handle(handle) => handle,
        }
    }

    pub fn recall(&self, handle: Handle) -> Value {
        handle.index_as(Kind::Int).map_or(Value::Handle(handle), |at| Value::Int(self.ints[at]))
    }

    pub fn text(&mut self, text: &[u8]) -> Handle {
        let index = self.texts.get_index_of(text).unwrap_or_else(|| {
            self.bytes += MEMBER_BYTES + text.len();
            self.texts.insert_full(text.into()).0
        });
        Handle::new(Kind::Text, index)
    }

    pub fn list(&mut self, items: Vec<Handle>) -> Handle {
        let index = self.lists.get_index_of(&items[..]).unwrap_or_else(|| {
            self.bytes += MEMBER_BYTES + size_of_val(&items[..]);
            self.lists.insert_full(items.into()).0
        });
        Handle::new(Kind::List, index)
    }

    /// A flaw is an error only once the dict turns out to be where a snapshot has its parts.
    pub fn dict(&mut self, fields: &[(Word, Value)]) -> Handle {
        let fields = Fields(fields);
        let has = |key| fields.get(key).is_some();
        let handle = if has(Word::Segments) || has(Word::DeviceTraces) {
            self.root(&fields)
        } else if has(Word::Action) {
            self.entry(&fields)
        } else if has(Word::Blocks) || has(Word::TotalSize) {
            self.segment(&fields)
        } else if has(Word::State) {
            self.block(&fields)
        } else if has(Word::Filename) || has(Word::Name) && has(Word::Line) {
            Ok(self.frame(&fields))
        } else {
            Ok(Handle::OTHER)
        };
        handle.unwrap_or_else(|key| Handle::new(Kind::Flawed, key as usize))
    }

    fn root(&mut self, fields: &Fields) -> Result<Handle, Word> {
        let list = |key| fields.get(key).map_or(Ok(Handle::EMPTY_LIST), |_| fields.list(key));
        let root =
            Root { segments: list(Word::Segments)?, device_traces: list(Word::DeviceTraces)? };
        Ok(push(&mut self.roots, root, Kind::Root, &mut self.bytes))
    }

    fn entry(&mut self, fields: &Fields) -> Result<Handle, Word> {
        use Word::*;
        let action = fields.get(Action).filter(|action| action.handle().kind() == Kind::Text);
        let action = action.ok_or(Action)?.word();
        let (address, size, stream) = match action {
            Some(Alloc | FreeRequested | FreeCompleted) => {
                (fields.int(Addr)? as u64, fields.size(Size)?, self.stream(fields)?)
            }
            Some(SegmentAlloc | SegmentFree | SegmentMap | SegmentUnmap) => {
                (0, fields.size(Size)?, self.stream(fields)?)
            }
            Some(Oom) => {
                let free = fields.size(DeviceFree).map_or(u64::MAX, |bytes| bytes as u64);
                (free, fields.size(Size)?, self.stream(fields)?)
            }
            _ => (0, 0, 0),
        };
        let time_us = fields.int(TimeUs).ok().filter(|&time_us| time_us > 0);
        let micros = time_us.map_or(0, |now| now - *self.first_time_us.get_or_insert(now));
        let seconds = (micros as f64 / 1e6) as f32;
        let entry = Entry { action, address, size, stream, seconds, frames: fields.frames() };
        Ok(push(&mut self.entries, entry, Kind::Entry, &mut self.bytes))
    }

    fn segment(&mut self, fields: &Fields) -> Result<Handle, Word> {
        let segment = Segment {
            device: fields.get(Word::Device).map_or(Ok(0), |_| fields.size(Word::Device))?,
            address: fields.int(Word::Address)? as u64,
            size: fields.size(Word::TotalSize)?,
            stream: self.stream(fields)?,
            is_expandable: fields.int(Word::IsExpandable).is_ok_and(|flag| flag != 0),
            blocks: fields.list(Word::Blocks)?,
        };
        Ok(push(&mut self.segments, segment, Kind::Segment, &mut self.bytes))
    }

    fn block(&mut self, fields: &Fields) -> Result<Handle, Word> {
        use Word::*;
        let state = match fields.get(State).and_then(Value::word) {
            Some(state @ (ActiveAllocated | ActivePendingFree | Inactive)) => state,
            Some(ActiveAwaitingFree) => ActivePendingFree,
            _ => return Err(State),
        };
        let size = fields.size(Size)?;
        let block = Block {
            state,
            address: fields.int(Address).ok().map(|address| address as u64),
            size,
            requested_size: fields
                .get(RequestedSize)
                .map_or(Ok(size), |_| fields.size(RequestedSize))?,
            frames: fields.frames(),
        };
        Ok(push(&mut self.blocks, block, Kind::Block, &mut self.bytes))
    }

    fn frame(&mut self, fields: &Fields) -> Handle {
        let text = |key| fields.get(key).map_or(Handle::OTHER, Value::handle);
        let line = fields.int(Word::Line).unwrap_or(0);
        let frame = Frame { name: text(Word::Name), filename: text(Word::Filename), line };
        let (index, is_new) = self.frames.insert_full(frame);
        self.bytes += usize::from(is_new) * MEMBER_BYTES;
        Handle::new(Kind::Frame, index)
    }

    /// Streams past the 65,535th share an index. A device that has so many is over the limit.
    fn stream(&mut self, fields: &Fields) -> Result<u16, Word> {
        let handle = fields.get(Word::Stream).map_or(Ok(0), |_| fields.int(Word::Stream))?;
        let index = match self.streams.get_index_of(&handle) {
            None if self.streams.len() <= u16::MAX.into() => self.streams.insert_full(handle).0,
            index => index.unwrap_or(u16::MAX.into()),
        };
        Ok(index as u16)
    }
}

fn push<T>(things: &mut Vec<T>, thing: T, kind: Kind, bytes: &mut usize) -> Handle {
    *bytes += size_of::<T>();
    reserve_sparingly(things, 1);
    things.push(thing);
    Handle::new(kind, things.len() - 1)
}

impl Fields<'_> {
    fn get(&self, key: Word) -> Option<Value> {
        self.0.iter().find(|(word, _)| *word == key).map(|&(_, value)| value)
    }

    fn int(&self, key: Word) -> Result<i64, Word> {
        match self.get(key) {
            Some(Value::Int(number)) => Ok(number),
            _ => Err(key),
        }
    }

    fn size(&self, key: Word) -> Result<usize, Word> {
        self.int(key)?.try_into().map_err(|_| key)
    }

    fn list(&self, key: Word) -> Result<Handle, Word> {
        self.get(key).map(Value::handle).filter(|handle| handle.kind() == Kind::List).ok_or(key)
    }

    fn frames(&self) -> Handle {
        self.list(Word::Frames).unwrap_or(Handle::EMPTY_LIST)
    }
}
