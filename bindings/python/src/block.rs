//! A block that is freed with its last reference.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use pageloom_abi::*;
use pyo3::prelude::*;

use crate::error::{call, call_for};

#[pyclass(frozen, module = "pageloom._native")]
pub struct Block(pub(crate) Arc<Memory>);

/// A DLPack consumer shares it, and may let go of it without the GIL.
pub(crate) struct Memory {
    pub address: usize,
    pub device: i32,
    pool: u64,
    /// The objects that own its streams, which must outlive the free.
    stream_owners: Mutex<Vec<Py<PyAny>>>,
    /// It was used on a stream that may be gone, so only a wait for the device covers its use.
    waits_for_device: AtomicBool,
}

#[pymethods]
impl Block {
    #[new]
    fn new(
        py: Python<'_>,
        pool: u64,
        size: usize,
        alignment: usize,
        device: i32,
        stream: usize,
        stream_owner: Py<PyAny>,
    ) -> PyResult<Self> {
        // SAFETY: the Python caller answers for the stream, and the result can be written.
        let address = call_for(py, |ptr| unsafe {
            pageloom_allocate(pool, size, alignment, device, stream as *mut c_void, 0, ptr)
        })? as usize;
        let (stream_owners, waits_for_device) = (Mutex::new(vec![stream_owner]), false.into());
        Ok(Self(Arc::new(Memory { address, device, pool, stream_owners, waits_for_device })))
    }

    #[getter]
    fn address(&self) -> usize {
        self.0.address
    }

    fn record_stream(
        &self,
        py: Python<'_>,
        stream: usize,
        stream_owner: Py<PyAny>,
    ) -> PyResult<()> {
        let Memory { address, device, stream_owners, .. } = &*self.0;
        // SAFETY: the Python caller answers for the stream.
        call(py, || unsafe {
            pageloom_record_stream(*address as *mut c_void, *device, stream as *mut c_void, 0)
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
}

impl Drop for Memory {
    fn drop(&mut self) {
        let (address, device, waits) =
            (self.address, self.device, *self.waits_for_device.get_mut());
        // These fail only where the block must be left alone: in a forked child, during exit, or
        // when the device is lost.
        let free = move || {
            if !waits || pageloom_synchronize(device) == PAGELOOM_OK {
                // SAFETY: this was the block's last owner.
                unsafe {
                    pageloom_deallocate(
                        address as *mut c_void,
                        PAGELOOM_ALLOCATOR,
                        ptr::null_mut(),
                        ptr::null_mut(),
                    )
                };
            }
        };
        // The last block of a pool takes the pool with it, and that waits too.
        let may_wait = waits || self.pool != PAGELOOM_ALLOCATOR;
        if !may_wait || Python::try_attach(|py| py.detach(free)).is_none() {
            free();
        }
    }
}
