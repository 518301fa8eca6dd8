//! `pageloom._native`: the C functions, for the typed Python package around it.
//!
//! This module never calls the allocator directly, since another copy of the library may own the
//! process's allocators. No call that can wait holds the GIL.

mod block;
mod dlpack;
mod error;
mod functions;
mod tag_scope;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::block::{Account, Block};
    #[pymodule_export]
    use crate::dlpack::dlpack_capsule;
    #[pymodule_export]
    use crate::functions::{
        add_peer, backend, begin_capture, begin_no_spill, bring_home, choose_tag, command,
        configure, end_capture, end_no_spill, end_turn, export, free_saved, growable_commit,
        growable_decommit, growable_info, growable_resize, move_tag, order_streams, owner_of,
        pool_create, pool_create_over, pool_destroy, pool_drain, pool_for_stream, require_backend,
        require_device_order, reset_peaks, set_cap, sleep, stats, synchronize, tag_bytes,
        ticket_device, trim, try_turn, usage, version, wake,
    };
    #[pymodule_export]
    use crate::tag_scope::TagScope;

    /// Adds the C header's constants, without the prefix `PAGELOOM_`.
    #[pymodule_init]
    fn add_constants(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        use pyo3::types::PyModuleMethods;
        macro_rules! add {
            ($($name:ident),*) => {
                $(module.add(&stringify!($name)["PAGELOOM_".len()..], pageloom_abi::$name)?;)*
            };
        }
        add!(
            PAGELOOM_ALLOCATOR,
            PAGELOOM_ALL_THREADS,
            PAGELOOM_AT_ONCE,
            PAGELOOM_DROP_CONTENTS,
            PAGELOOM_EXPORT_IN_PLACE,
            PAGELOOM_EXPORT_ONCE,
            PAGELOOM_FREE_SAVED,
            PAGELOOM_MAY_BE_EMPTY,
            PAGELOOM_ON_HOST,
            PAGELOOM_OPEN_DEVICES,
            PAGELOOM_OTHER_THREADS_IDLE,
            PAGELOOM_POOL_FIXED,
            PAGELOOM_POOL_PLAIN,
            PAGELOOM_POOL_SHAREABLE,
            PAGELOOM_POOL_WHOLE,
            PAGELOOM_READ_ONLY,
            PAGELOOM_TRANSIENT_STREAM,
            PAGELOOM_WITH_FIXED_POOLS
        );
        Ok(())
    }
}
