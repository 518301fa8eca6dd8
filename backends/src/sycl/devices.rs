//! The devices and contexts of a backend, and the wrappers of an application's handles.

use std::ptr::{from_mut, null, null_mut};
use std::sync::RwLock;

use pageloom_hal::{Error, Result, StreamHandle};
use unified_runtime_sys::*;

use super::SyclQueue;
use super::loader::{self, Loaded};
use crate::intel::{Handle, LazyContext, call, made};

/// The bare calls of Unified Runtime.
pub struct SyclRuntime {
    pub(super) api: &'static UnifiedRuntime,
    loaded: &'static Loaded,
    /// One for each platform.
    contexts: Vec<LazyContext<ur_context_handle_t_>>,
    /// Each with its place in `contexts`.
    pub(super) devices: Vec<(Handle<ur_device_handle_t_>, usize)>,
    /// The application's Level Zero context and device.
    adopted: Option<[usize; 2]>,
    /// Read by each call that takes an event from the runtime's cache, and written by a release.
    pub(super) event_reuse: RwLock<()>,
}

impl SyclRuntime {
    pub(super) fn load() -> Result<Self> {
        let loaded = loader::load()?;
        let (mut contexts, mut devices) = (Vec::new(), Vec::new());
        for gpus in loaded.platforms()? {
            devices.extend(gpus.into_iter().map(|gpu| (Handle(gpu), contexts.len())));
            contexts.push(LazyContext::new(None));
        }
        Ok(Self {
            api: &loaded.api,
            loaded,
            contexts,
            devices,
            adopted: None,
            event_reuse: RwLock::new(()),
        })
    }

    /// # Safety
    ///
    /// The queue's context is live, and outlives the result.
    pub(super) unsafe fn adopt(queue: &SyclQueue) -> Result<Self> {
        let loaded = loader::load()?;
        // The adapter knows a native device only once it has listed its own.
        loaded.platforms()?;
        let (api, adapter) = (&loaded.api, loaded.adapter.0);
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
            })?;
            let context = made(|out| {
                call!(
                    api,
                    urContextCreateWithNativeHandle(native[0], adapter, 1, &device, borrowed, out)
                )
            })?;
            (Handle(device), LazyContext::new(Some(context)))
        };
        Ok(Self {
            api,
            loaded,
            contexts: vec![context],
            devices: vec![(device, 0)],
            adopted: Some(native),
            event_reuse: RwLock::new(()),
        })
    }

    pub(super) fn device(&self, device: u32) -> ur_device_handle_t {
        self.devices[device as usize].0.0
    }

    pub(super) fn is_first_adapter(&self) -> bool {
        self.loaded.adapter_version == 1
    }

    pub(super) fn platform(&self, device: u32) -> usize {
        self.devices[device as usize].1
    }

    pub(super) fn context(&self, device: u32) -> Result<ur_context_handle_t> {
        let platform = self.platform(device);
        self.contexts[platform].get(|| {
            let members = self.devices.iter().filter(|member| member.1 == platform);
            let members: Vec<_> = members.map(|member| member.0.0).collect();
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
    pub(super) fn queue_properties(&self, immediate: bool) -> ur_queue_properties_t {
        let submission = if immediate { UR_QUEUE_FLAG_SUBMISSION_IMMEDIATE.0 } else { 0 };
        // Unless a queue profiles, the first adapter answers a barrier with the event of its own
        // last command. That event misses whatever the application has queued since.
        let real_barriers =
            if self.is_first_adapter() { UR_QUEUE_FLAG_PROFILING_ENABLE.0 } else { 0 };
        let (stype, flags) = (UR_STRUCTURE_TYPE_QUEUE_PROPERTIES, submission | real_barriers);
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
        let mut properties = self.queue_properties(queue.is_immediate_list == 1);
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
