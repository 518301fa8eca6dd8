//! A block that is freed with its last reference, and the account that it may count in.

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
    /// The same, with each block rounded up as the allocator does.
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

    /// A block that counts here until it is freed.
    #[expect(
        clippy::too_many_arguments,
        reason = "each array comes through here, where a tuple shows"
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
        // SAFETY: the Python caller answers for the stream, and the result can be written.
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

/// A DLPack consumer shares it, and may let go of it without the GIL.
pub(crate) struct Memory {
    pub address: usize,
    pub device: i32,
    /// The objects that own its streams, which must outlive the free.
    stream_owners: Mutex<Vec<Py<PyAny>>>,
    /// The block was used on a stream that may be gone, so only a wait for the device covers its use.
    waits_for_device: AtomicBool,
    /// Where it counts, and with how many bytes.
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
        account.iter().for_each(|(it, size)| it.get().change(*size, AtomicUsize::fetch_add));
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
            // SAFETY: the Python caller answers for the stream, and the result can be written.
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
        // SAFETY: the Python caller answers for the stream, and the result can be written.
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
        // SAFETY: the Python caller answers for the stream, and the result can be written.
        let address = call_for(py, |ptr| unsafe {
            pageloom_growable_fork(address as *mut c_void, size, stream as *mut c_void, ptr)
        })?;
        Ok(Self::at(address, device, vec![stream_owner]))
    }

    /// Also returns its size.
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
                // The wait goes on unless the signal's handler raises, as that of Ctrl-C does.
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
        // SAFETY: the Python caller answers for the stream.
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

    /// Waits for the device if the block was used on a stream that it does not know.
    fn wait_for_unknown_streams(&self, py: Python<'_>) -> PyResult<()> {
        let (waits, device) = (self.0.waits_for_device.load(Ordering::Relaxed), self.0.device);
        if waits { call(py, || pageloom_synchronize(device)) } else { Ok(()) }
    }
}

impl Memory {
    /// Each call fails only where the block must be left alone, in a forked child and during exit,
    /// or during a capture: a later wait for the device then makes the block available.
    fn free(&self) {
        let (ptr, waits) =
            (self.address as *mut c_void, self.waits_for_device.load(Ordering::Relaxed));
        // SAFETY: nothing else owns the block, and a transient stream is not looked at.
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
        self.account.iter().for_each(|(it, size)| it.get().change(*size, AtomicUsize::fetch_sub));
        // Some frees wait for the device, and a guarded one for the driver too.
        if Python::try_attach(|py| py.detach(|| self.free())).is_none() {
            self.free();
        }
    }
}
