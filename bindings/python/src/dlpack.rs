//! Blocks as DLPack capsules, in the layouts of DLPack 1.0 and of the versions before it.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::block::{Block, Memory};

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
}

trait Managed {
    /// The name of a capsule that no consumer has taken.
    const NAME: &CStr;
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
}

impl Managed for Unversioned {
    const NAME: &CStr = c"dltensor";
}

/// `managed` is the first field, so the pointer that the consumer gets is also a pointer to the `Export`.
#[repr(C)]
struct Export<M> {
    managed: M,
    memory: Arc<Memory>,
    shape_and_strides: Vec<i64>,
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the start of an `Export` that `capsule` leaked, and DLPack deletes only once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

unsafe extern "C" fn delete_unless_taken<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule, and holds the GIL. A consumer that takes a capsule renames it.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}

fn capsule<M: Managed>(py: Python<'_>, export: Export<M>) -> PyResult<Bound<'_, PyAny>> {
    let managed = Box::into_raw(Box::new(export)).cast::<M>();
    // SAFETY: the name is static, and the export is ours again if there is no capsule.
    unsafe {
        let capsule =
            ffi::PyCapsule_New(managed.cast(), M::NAME.as_ptr(), Some(delete_unless_taken::<M>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete(managed))
    }
}

/// Makes a capsule for a contiguous array. The caller has checked that the array lies within the block.
#[pyfunction]
pub fn dlpack_capsule<'py>(
    block: &Bound<'py, Block>,
    device: (i32, i32),
    dtype: (u8, u8),
    shape: Vec<i64>,
    versioned: bool,
    read_only: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let ((device_type, device_id), (type_code, type_bits)) = (device, dtype);
    let (py, memory, ndim) = (block.py(), Arc::clone(&block.get().0), shape.len());
    let strides = (1..=ndim).map(|axis| {
        shape[axis..].iter().fold(1, |stride: i64, &len| stride.saturating_mul(len.max(1)))
    });
    let shape_and_strides: Vec<_> = shape.iter().copied().chain(strides).collect();
    let tensor = Tensor {
        data: memory.address as *mut c_void,
        device_type,
        device_id,
        ndim: ndim as i32,
        type_code,
        type_bits,
        type_lanes: 1,
        shape: shape_and_strides.as_ptr(),
        strides: shape_and_strides[ndim..].as_ptr(),
        byte_offset: 0,
    };
    let context = ptr::null_mut();
    if versioned {
        // Bit 0 of the flags marks the array as read-only.
        let flags = read_only.into();
        let managed = Versioned { version: [1, 0], context, deleter: delete, flags, tensor };
        return capsule(py, Export { managed, memory, shape_and_strides });
    }
    let managed = Unversioned { tensor, context, deleter: delete };
    capsule(py, Export { managed, memory, shape_and_strides })
}
