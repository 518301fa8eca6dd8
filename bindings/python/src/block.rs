//! `Block`, which is freed with its last reference, and `Account`, which counts one library's blocks.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use pageloom_abi::*;
use pyo3::prelude::*;

use crate::error::{call, call_for};

#[pyclass(frozen, module = "pageloom._native")]
pub struct Block(pub(crate) Arc<Memory>);

/// One library's live bytes on one device.
#[pyclass(frozen, module = "pageloom._native")]
#[derive(Default)]
pub struct Account {
    live_bytes: AtomicUsize,
    /// `live_bytes`, with each block rounded up to 512 bytes, as the allocator rounds it.
    block_bytes: AtomicUsize,
}

#[pymethods]
impl Account {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    #[getter]
    fn live_bytes(&self) -> usize {
        self.live_bytes.load(Ordering::Relaxed)
    }

    #[getter]
    fn block_bytes(&self) -> usize {
        self.block_bytes.load(Ordering::Relaxed)
    }

    /// Allocates a block that counts in this account until it is freed.
    #[expect(
        clippy::too_many_arguments,
        reason = "this runs for every array, and a tuple is measurably slower"
    )]
    fn allocate(
        this: Py<Self>,
        py: Python<'_>,
        pool: u64,
        size: usize,
        device: i32,
        stream: usize,
        flags: u32,
        stream_owner: Py<PyAny>,
    ) -> PyResult<Block> {
        // SAFETY: the Python caller passes a valid stream, and the result can be written.
        let address = call_for(py, |ptr| unsafe {
            pageloom_allocate(pool, size, 0, device, stream as *mut c_void, flags, ptr)
        })?;
        Ok(Block::counted(address, device, vec![stream_owner], Some((this, size))))
    }

    fn allocate_for_any_stream(
        this: Py<Self>,
        py: Python<'_>,
        size: usize,
        device: i32,
    ) -> PyResult<Block> {
        // SAFETY: the result can be written.
        let address =
            call_for(py, |ptr| unsafe { pageloom_allocate_for_any_stream(size, device, ptr) })?;
        Ok(Block::counted(address, device, Vec::new(), Some((this, size))))
    }
}

impl Account {
    fn change(&self, size: usize, by: fn(&AtomicUsize, usize, Ordering) -> usize) {
        by(&self.live_bytes, size, Ordering::Relaxed);
        by(&self.block_bytes, size.next_multiple_of(512), Ordering::Relaxed);
    }
}

/// A block's memory. DLPack consumers share it, and may drop their reference without the GIL.
pub(crate) struct Memory {
    pub address: usize,
    pub device: i32,
    /// The Python objects that own the block's streams. The streams must outlive the free.
    stream_owners: Mutex<Vec<Py<PyAny>>>,
    /// The block was used on a stream that may be destroyed, so its free must wait for the whole device.
    waits_for_device: AtomicBool,
    /// The account that the block counts in, and the block's size.
    account: Option<(Py<Account>, usize)>,
}

impl Block {
    fn at(address: *mut c_void, device: i32, stream_owners: Vec<Py<PyAny>>) -> Self {
        Self::counted(address, device, stream_owners, None)
    }

    fn counted(
        address: *mut c_void,
        device: i32,
        stream_owners: Vec<Py<PyAny>>,
        account: Option<(Py<Account>, usize)>,
    ) -> Self {
        if let Some((account, size)) = &account {
            account.get().change(*size, AtomicUsize::fetch_add);
        }
        let (stream_owners, waits_for_device) = (Mutex::new(stream_owners), false.into());
        let address = address as usize;
        Self(Arc::new(Memory { address, device, stream_owners, waits_for_device, account }))
    }
}

#[pymethods]
impl Block {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are those of the C function")]
    fn new(
        py: Python<'_>,
        pool: u64,
        size: usize,
        alignment: usize,
        device: i32,
        stream: usize,
        flags: u32,
        stream_owner: Py<PyAny>,
    ) -> PyResult<Self> {
        let address = call_for(py, |ptr| {
            // SAFETY: the Python caller passes a valid stream, and the result can be written.
            unsafe {
                pageloom_allocate(pool, size, alignment, device, stream as *mut c_void, flags, ptr)
            }
        })?;
        Ok(Self::at(address, device, vec![stream_owner]))
    }

    #[staticmethod]
    fn growable(
        py: Python<'_>,
        capacity: usize,
        page_size: usize,
        device: i32,
        stream: usize,
        stream_owner: Py<PyAny>,
    ) -> PyResult<Self> {
        // SAFETY: the Python caller passes a valid stream, and the result can be written.
        let address = call_for(py, |ptr| unsafe {
            pageloom_growable_create(capacity, page_size, device, stream as *mut c_void, ptr)
        })?;
        Ok(Self::at(address, device, vec![stream_owner]))
    }

    /// A fork of this block, which is a growable buffer.
    fn fork(
        &self,
        py: Python<'_>,
        size: usize,
        stream: usize,
        stream_owner: Py<PyAny>,
    ) -> PyResult<Self> {
        let Memory { address, device, .. } = *self.0;
        // SAFETY: the Python caller passes a valid stream, and the result can be written.
        let address = call_for(py, |ptr| unsafe {
            pageloom_growable_fork(address as *mut c_void, size, stream as *mut c_void, ptr)
        })?;
        Ok(Self::at(address, device, vec![stream_owner]))
    }

    /// Imports the block of `ticket`. Returns the block and its size.
    #[staticmethod]
    fn imported(
        py: Python<'_>,
        ticket: CString,
        device: i32,
        flags: u32,
    ) -> PyResult<(Self, usize)> {
        let mut size = 0;
        let address = loop {
            // SAFETY: the ticket is a C string, and both results can be written.
            let import =
                |ptr| unsafe { pageloom_import(ticket.as_ptr(), device, flags, ptr, &mut size) };
            match call_for(py, import) {
                // Try again, unless the signal's handler raises an exception, as the handler of Ctrl-C
                // does.
                Err(_) if pageloom_last_status() == PAGELOOM_INTERRUPTED => py.check_signals()?,
                result => break result?,
            }
        };
        Ok((Self::at(address, device, Vec::new()), size))
    }

    #[getter]
    fn address(&self) -> usize {
        self.0.address
    }

    fn record_stream(
        &self,
        py: Python<'_>,
        device: i32,
        stream: usize,
        flags: u32,
        stream_owner: Py<PyAny>,
    ) -> PyResult<()> {
        let Memory { address, stream_owners, .. } = &*self.0;
        // SAFETY: the Python caller passes a valid stream.
        call(py, || unsafe {
            pageloom_record_stream(*address as *mut c_void, device, stream as *mut c_void, flags)
        })?;
        let mut owners = stream_owners.lock().unwrap_or_else(PoisonError::into_inner);
        if !owners.iter().any(|owner| owner.is(&stream_owner)) {
            owners.push(stream_owner);
        }
        Ok(())
    }

    fn wait_for_device_at_free(&self) {
        self.0.waits_for_device.store(true, Ordering::Relaxed);
    }

    /// Waits for the device if the block was used on a stream that was not recorded.
    fn wait_for_unknown_streams(&self, py: Python<'_>) -> PyResult<()> {
        let (waits, device) = (self.0.waits_for_device.load(Ordering::Relaxed), self.0.device);
        if waits { call(py, || pageloom_synchronize(device)) } else { Ok(()) }
    }
}

impl Memory {
    /// Ignores failures. In a forked child and during exit, the block must be left alone. During a
    /// capture the wait fails, and a later wait for the device makes the block available.
    fn free(&self) {
        let (ptr, waits) =
            (self.address as *mut c_void, self.waits_for_device.load(Ordering::Relaxed));
        // SAFETY: nothing else owns the block, and with this flag the stream argument is ignored.
        unsafe {
            let flags = PAGELOOM_TRANSIENT_STREAM;
            if waits
                && pageloom_record_stream(ptr, self.device, ptr::null_mut(), flags) != PAGELOOM_OK
            {
                return;
            }
            pageloom_deallocate(ptr, PAGELOOM_ALLOCATOR, ptr::null_mut(), ptr::null_mut());
        }
        if waits {
            pageloom_synchronize(self.device);
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some((account, size)) = &self.account {
            account.get().change(*size, AtomicUsize::fetch_sub);
        }
        // Release the GIL: some frees wait for the device, and with `guard=true` a free also calls the
        // driver.
        if Python::try_attach(|py| py.detach(|| self.free())).is_none() {
            self.free();
        }
    }
}
