//! Runs a pickle's instructions, and hands each finished list and dict to a [`Store`].
//!
//! A general reader builds the whole tree, which for a snapshot is hundreds of bytes an entry. This
//! one *seals* a container as soon as it is put into another or taken from the memo: the store
//! keeps what a snapshot needs of it, once, and a four-byte handle stands for it from then on.

use super::opcodes::{Opcode, Opcodes};
use super::store::{Handle, Kind, Store, Value};
use super::words::Word;
use crate::trace::Input;
use crate::trace::limits::{Limits, over, reserve_sparingly};

const UNDERFLOW: &str = "the pickle is damaged: an instruction lacks its operands";

enum Contents {
    List(Vec<Handle>),
    /// Only the keys that a snapshot has.
    Dict(Vec<(Word, Value)>),
    Sealed(Handle),
}

/// A container that is still on the stack.
struct Open {
    contents: Contents,
    memo_index: Option<usize>,
}

struct Machine<'a> {
    limits: &'a Limits,
    store: Store,
    stack: Vec<Value>,
    /// One for each handle of the kind `Open` on the stack, in the same order.
    open: Vec<Open>,
    /// Heights of the stack.
    marks: Vec<usize>,
    memo: Vec<Handle>,
    /// How many items the open lists have.
    open_item_count: usize,
}

/// Returns all that is kept of the pickle, and its outermost value.
pub fn read(input: Input, limits: &Limits) -> Result<(Store, Handle), String> {
    let mut opcodes = Opcodes::new(input, limits);
    let mut machine = Machine {
        limits,
        store: Store::new(),
        stack: Vec::new(),
        open: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
        open_item_count: 0,
    };
    match machine.run(&mut opcodes) {
        Ok(root) => Ok((machine.store, root)),
        Err(cause) => Err(format!("byte {}: {cause}", opcodes.input.offset())),
    }
}

impl Machine<'_> {
    fn run(&mut self, opcodes: &mut Opcodes) -> Result<Handle, String> {
        // No instruction keeps much more than a KiB of its own, so the limits can wait this long.
        const OPCODES_PER_CHECK: usize = 256;
        loop {
            let record_count = self.store.record_count();
            reserve_sparingly(&mut self.stack, OPCODES_PER_CHECK);
            for _ in 0..OPCODES_PER_CHECK {
                match opcodes.next()? {
                    Opcode::Stop => {
                        let root = self.seal_operands(Some(1))?;
                        return Ok(self.stack[root].handle());
                    }
                    opcode => self.step(opcode, &opcodes.text)?,
                }
            }
            self.check_room(0)?;
            opcodes.input.check_gap(self.store.record_count() > record_count)?;
        }
    }

    fn check_room(&self, more_handles: usize) -> Result<(), String> {
        let handles = self.memo.len() + self.open_item_count + more_handles;
        let bytes =
            self.store.bytes() + size_of_val(&self.stack[..]) + handles * size_of::<Handle>();
        if bytes > self.limits.data_bytes {
            let limit = pageloom::hal::Bytes(self.limits.data_bytes);
            return Err(over(limit, "of RAM for a snapshot's data"));
        }
        Ok(())
    }

    #[inline(always)]
    fn step(&mut self, opcode: Opcode, text: &[u8]) -> Result<(), String> {
        match opcode {
            Opcode::Stop | Opcode::Nothing => {}
            Opcode::Mark if self.marks.len() == self.limits.nesting => {
                return Err(over(self.limits.nesting, "levels of nesting"));
            }
            Opcode::Mark => self.marks.push(self.stack.len()),
            Opcode::Pop | Opcode::PopMark => {
                let first = self.seal_operands(matches!(opcode, Opcode::Pop).then_some(1))?;
                self.stack.truncate(first);
            }
            Opcode::Int(number) => self.stack.push(Value::Int(number)),
            Opcode::Text => self.stack.push(Value::Handle(self.store.text(text))),
            Opcode::Other => self.stack.push(Value::Handle(Handle::OTHER)),
            Opcode::List(count) => {
                let first = self.seal_operands(count)?;
                self.check_room(self.stack.len() - first)?;
                self.open_item_count += self.stack.len() - first;
                let items = self.stack.drain(first..).map(Value::handle).collect();
                self.push_open(Contents::List(items))?;
            }
            Opcode::Dict(count) => {
                let (first, mut fields) = (self.seal_operands(count)?, Vec::with_capacity(8));
                set_items(&mut fields, &self.stack[first..])?;
                self.stack.truncate(first);
                self.seal_dict_on_top();
                self.push_open(Contents::Dict(fields))?;
            }
            Opcode::Append(count) => {
                let first = self.seal_operands(count)?;
                self.check_room(self.stack.len() - first)?;
                self.open_item_count += self.stack.len() - first;
                let index = self.open_below(first)?;
                let Contents::List(items) = &mut self.open[index].contents else {
                    return Err("the pickle is damaged: it appends to a dict".into());
                };
                reserve_sparingly(items, self.stack.len() - first);
                items.extend(self.stack.drain(first..).map(Value::handle));
            }
            Opcode::SetItems(count) => {
                let first = self.seal_operands(count)?;
                let index = self.open_below(first)?;
                let Contents::Dict(fields) = &mut self.open[index].contents else {
                    return Err("the pickle is damaged: it sets a key of a list".into());
                };
                set_items(fields, &self.stack[first..])?;
                self.stack.truncate(first);
            }
            Opcode::Put(index) => self.put(index.unwrap_or(self.memo.len()))?,
            Opcode::Get(index) => {
                let value = match self.memo.get(index).map(|&handle| (handle, handle.kind())) {
                    None | Some((_, Kind::Unset)) => {
                        return Err(format!(
                            "the pickle is damaged: its memo has no place {index}"
                        ));
                    }
                    Some((handle, Kind::Open)) => Value::Handle(self.seal(handle.index())),
                    Some((handle, _)) => self.store.recall(handle),
                };
                self.stack.push(value);
            }
        }
        Ok(())
    }

    fn push_open(&mut self, contents: Contents) -> Result<(), String> {
        if self.open.len() == self.limits.unfinished_containers {
            return Err(over(
                self.open.len(),
                "unfinished lists and dicts, nested or side by side",
            ));
        }
        self.stack.push(Value::Handle(Handle::new(Kind::Open, self.open.len())));
        self.open.push(Open { contents, memo_index: None });
        Ok(())
    }

    fn put(&mut self, index: usize) -> Result<(), String> {
        let mut handle = self.store.remember(*self.stack.last().ok_or(UNDERFLOW)?);
        if handle.kind() == Kind::Open {
            match &mut self.open[handle.index()] {
                Open { contents: Contents::Sealed(sealed), .. } => handle = *sealed,
                Open { memo_index: memo_index @ None, .. } => *memo_index = Some(index),
                _ => handle = self.seal(handle.index()),
            }
        }
        if let Some(gap) = index.checked_sub(self.memo.len()) {
            if gap > 0 {
                self.check_room(gap)?;
            }
            reserve_sparingly(&mut self.memo, gap + 1);
            self.memo.resize(index + 1, Handle::new(Kind::Unset, 0));
        }
        self.memo[index] = handle;
        Ok(())
    }

    /// Seals the top `count` values, or those since the mark, and returns where they begin.
    fn seal_operands(&mut self, count: Option<usize>) -> Result<usize, String> {
        let first = count.map_or_else(|| self.marks.pop(), |n| self.stack.len().checked_sub(n));
        let first = first.filter(|first| Some(first) >= self.marks.last()).ok_or(UNDERFLOW)?;
        for position in (first..self.stack.len()).rev() {
            if self.stack[position].handle().kind() == Kind::Open {
                self.stack[position] = Value::Handle(self.seal(self.open.len() - 1));
                self.open.pop();
            }
        }
        Ok(first)
    }

    /// A dict is no key, so one that gets another on top of it is finished. PyTorch's C++ writer
    /// puts a whole history on the stack before it appends any of it.
    fn seal_dict_on_top(&mut self) {
        if self.marks.last() != Some(&self.stack.len())
            && self.stack.last().is_some_and(|top| top.handle().kind() == Kind::Open)
            && !matches!(self.open[self.open.len() - 1].contents, Contents::List(_))
        {
            let (top, handle) = (self.stack.len() - 1, self.seal(self.open.len() - 1));
            self.stack[top] = Value::Handle(handle);
            self.open.pop();
        }
    }

    /// The container that the operands from `first` up go into.
    fn open_below(&self, first: usize) -> Result<usize, String> {
        let handle = self.stack[..first].last().ok_or(UNDERFLOW)?.handle();
        match handle.kind() {
            Kind::Open if !matches!(self.open[handle.index()].contents, Contents::Sealed(_)) => {
                Ok(handle.index())
            }
            _ => Err("the pickle has a value that contains itself, or is damaged".into()),
        }
    }

    fn seal(&mut self, index: usize) -> Handle {
        let open = &mut self.open[index];
        let handle = match std::mem::replace(&mut open.contents, Contents::Sealed(Handle::OTHER)) {
            Contents::Sealed(handle) => handle,
            Contents::Dict(fields) => self.store.dict(&fields),
            Contents::List(items) => {
                self.open_item_count -= items.len();
                self.store.list(items)
            }
        };
        open.contents = Contents::Sealed(handle);
        if let Some(place) = open.memo_index.take().map(|memo_index| &mut self.memo[memo_index])
            && *place == Handle::new(Kind::Open, index)
        {
            *place = handle;
        }
        handle
    }
}

fn set_items(fields: &mut Vec<(Word, Value)>, items: &[Value]) -> Result<(), String> {
    let (pairs, []) = items.as_chunks() else { return Err(UNDERFLOW.into()) };
    for &[key, value] in pairs {
        let Some(word) = key.word() else { continue };
        match fields.iter_mut().find(|(known, _)| *known == word) {
            Some(field) => field.1 = value,
            None => fields.push((word, value)),
        }
    }
    Ok(())
}
