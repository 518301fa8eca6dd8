//! Objects by handle.

/// Handles are aligned, as pointers are: PyTorch takes an odd stream for one of its own.
const STRIDE: u64 = 16;

/// A handle is reused as soon as it is free, as a real driver's pointer can be.
pub struct Table<T> {
    first: u64,
    slots: Vec<Option<T>>,
    vacant: Vec<usize>,
}

impl<T> Table<T> {
    /// Its handles start at `first`, which keeps them apart from other tables'.
    pub fn new(first: u64) -> Self {
        Self { first, slots: Vec::new(), vacant: Vec::new() }
    }

    /// Adds an object, and returns its handle.
    pub fn insert(&mut self, object: T) -> u64 {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[index] = Some(object);
        self.first + index as u64 * STRIDE
    }

    /// The object behind a handle.
    pub fn get(&self, handle: u64) -> Option<&T> {
        self.slots.get(self.index_of(handle)?)?.as_ref()
    }

    /// The object behind a handle, to change it.
    pub fn get_mut(&mut self, handle: u64) -> Option<&mut T> {
        let index = self.index_of(handle)?;
        self.slots.get_mut(index)?.as_mut()
    }

    /// Takes an object out, and frees its handle.
    pub fn remove(&mut self, handle: u64) -> Option<T> {
        let index = self.index_of(handle)?;
        self.slots.get_mut(index)?.take().inspect(|_| self.vacant.push(index))
    }

    /// Every object, with its handle.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        let handles = (self.first..).step_by(STRIDE as usize);
        handles.zip(&self.slots).filter_map(|(handle, slot)| Some((handle, slot.as_ref()?)))
    }

    fn index_of(&self, handle: u64) -> Option<usize> {
        let offset = handle.checked_sub(self.first)?;
        offset.is_multiple_of(STRIDE).then_some((offset / STRIDE) as usize)
    }
}
