//! The devices and contexts of a backend, and the wrappers of an application's handles.

use std::ptr::{from_mut, null, null_mut};
use std::sync::{OnceLock, RwLock};

use pageloom_hal::{Error, ErrorKind, Result, StreamHandle};
use unified_runtime_sys::*;

use super::adapter::Adapter;
use super::loader;
use super::{ONLY_LEVEL_ZERO, SyclQueue};
use crate::call::{call, made};
use crate::intel::{Handle, LazyContext};

/// The bare calls of Unified Runtime.
pub struct SyclRuntime {
    pub(super) api: &'static UnifiedRuntime,
    contexts: Vec<LazyContext<ur_context_handle_t_>>,
    pub(super) gpus: Vec<Gpu>,
    /// The application's Level Zero context and device.
    adopted: Option<[usize; 2]>,
    /// Read by each call that takes an event from the runtime's cache, and written by a release
    /// on the first Level Zero adapter.
    pub(super) event_reuse: RwLock<()>,
}

pub(super) struct Gpu {
    handle: Handle<ur_device_handle_t_>,
    pub(super) adapter: &'static Adapter,
    /// Its place in `SyclRuntime::contexts`.
    pub(super) context: usize,
    /// What the trial of its access calls found.
    pub(super) keeps_access: OnceLock<bool>,
}

impl Gpu {
    fn new(handle: ur_device_handle_t, adapter: &'static Adapter, context: usize) -> Self {
        Self { handle: Handle(handle), adapter, context, keeps_access: OnceLock::new() }
    }
}

impl SyclRuntime {
    /// An adapter whose driver fails takes only its own GPUs away.
    pub(super) fn load() -> Result<Self> {
        let loaded = loader::load()?;
        let (mut contexts, mut gpus, mut reasons) = (Vec::new(), Vec::new(), Vec::new());
        for adapter in &loaded.adapters {
            let (groups, reason) = match adapter.gpus(&loaded.api) {
                Ok(groups) => (groups, "none".into()),
                Err(error) => (Vec::new(), error.to_string()),
            };
            reasons.push(format!("{adapter}: {reason}"));
            for group in groups {
                gpus.extend(group.into_iter().map(|gpu| Gpu::new(gpu, adapter, contexts.len())));
                contexts.push(LazyContext::new(None));
            }
        }
        if gpus.is_empty() {
            let message = format!(
                "the SYCL runtime finds no GPU with virtual memory ({})",
                reasons.join("; ")
            );
            return Err(Error::new(ErrorKind::DriverMissing, message));
        }
        Ok(Self { api: &loaded.api, contexts, gpus, adopted: None, event_reuse: RwLock::new(()) })
    }

    /// # Safety
    ///
    /// The queue's context is live, and outlives the result.
    pub(super) unsafe fn adopt(queue: &SyclQueue) -> Result<Self> {
        let loaded = loader::load()?;
        let api = &loaded.api;
        let level_zero = match loaded.adapters.iter().find(|adapter| adapter.is_level_zero()) {
            // The adapter knows a native device only once it has listed its own.
            Some(adapter) if !adapter.gpus(api)?.is_empty() => adapter,
            _ => {
                let message = format!("the SYCL runtime has no Level Zero GPU: {ONLY_LEVEL_ZERO}");
                return Err(Error::new(ErrorKind::DriverMissing, message));
            }
        };
        let adapter = level_zero.handle.0;
        let native = [queue.context as usize, queue.device as usize];
        let stype = UR_STRUCTURE_TYPE_CONTEXT_NATIVE_PROPERTIES;
        let borrowed = &ur_context_native_properties_t {
            stype,
            pNext: null_mut(),
            isNativeHandleOwned: false,
        };
        // SAFETY: the adapter only looks the device up, and the caller answers for the context.
        let (device, context) = unsafe {
            let device = made(|out| {
                call!(api, urDeviceCreateWithNativeHandle(native[1], adapter, null(), out))
            })
            .map_err(|error| error.context(ONLY_LEVEL_ZERO))?;
            let context = made(|out| {
                call!(
                    api,
                    urContextCreateWithNativeHandle(native[0], adapter, 1, &device, borrowed, out)
                )
            })?;
            (device, LazyContext::new(Some(context)))
        };
        Ok(Self {
            api,
            contexts: vec![context],
            gpus: vec![Gpu::new(device, level_zero, 0)],
            adopted: Some(native),
            event_reuse: RwLock::new(()),
        })
    }

    pub(super) fn gpu(&self, device: u32) -> &Gpu {
        &self.gpus[device as usize]
    }

    pub(super) fn device(&self, device: u32) -> ur_device_handle_t {
        self.gpu(device).handle.0
    }

    pub(super) fn context(&self, device: u32) -> Result<ur_context_handle_t> {
        let place = self.gpu(device).context;
        self.contexts[place].get(|| {
            let members = self.gpus.iter().filter(|gpu| gpu.context == place);
            let members: Vec<_> = members.map(|gpu| gpu.handle.0).collect();
            // SAFETY: the runtime reads that many devices, and writes one handle.
            made(|out| unsafe {
                call!(
                    self.api,
                    urContextCreate(members.len() as u32, members.as_ptr(), null(), out)
                )
            })
        })
    }

    /// The properties of every queue: in order, with nothing held back in a batch.
    pub(super) fn queue_properties(&self, device: u32, immediate: bool) -> ur_queue_properties_t {
        let (adapter, mut flags) = (self.gpu(device).adapter, 0);
        if immediate && adapter.is_level_zero() {
            flags |= UR_QUEUE_FLAG_SUBMISSION_IMMEDIATE.0;
        }
        // Unless a queue profiles, this adapter answers a barrier with the event of its own last
        // command. That event misses whatever the application has queued since.
        if adapter.is_level_zero_v1() {
            flags |= UR_QUEUE_FLAG_PROFILING_ENABLE.0;
        }
        let stype = UR_STRUCTURE_TYPE_QUEUE_PROPERTIES;
        ur_queue_properties_t { stype, pNext: null_mut(), flags }
    }

    /// A queue of the runtime's on the application's own, which it does not own.
    ///
    /// # Safety
    ///
    /// The queue is live, and outlives the result.
    pub(super) unsafe fn wrap(&self, queue: &SyclQueue) -> Result<StreamHandle> {
        if self.adopted != Some([queue.context as usize, queue.device as usize]) {
            let message = "the queue is not of the context and device that this backend adopted";
            return Err(Error::invalid(message));
        }
        let (context, device, native) = (self.context(0)?, self.device(0), queue.queue as usize);
        let mut is_immediate = queue.is_immediate_list;
        let mut kind = ur_queue_native_desc_t {
            stype: UR_STRUCTURE_TYPE_QUEUE_NATIVE_DESC,
            pNext: null(),
            pNativeData: from_mut(&mut is_immediate).cast(),
        };
        let mut properties = self.queue_properties(0, queue.is_immediate_list == 1);
        properties.pNext = from_mut(&mut kind).cast();
        let borrowed = &ur_queue_native_properties_t {
            stype: UR_STRUCTURE_TYPE_QUEUE_NATIVE_PROPERTIES,
            pNext: from_mut(&mut properties).cast(),
            isNativeHandleOwned: false,
        };
        // SAFETY: the caller answers for the queue, and the runtime reads the chain of properties.
        let wrapper = made(|out| unsafe {
            call!(self.api, urQueueCreateWithNativeHandle(native, context, device, borrowed, out))
        });
        Ok(StreamHandle(wrapper? as u64))
    }
}
