//! The calls for streams, fences and copies.

use pageloom_hal::{
    Address, CopyBackend, FenceHandle, Result, Rows, StreamBackend, StreamHandle, StreamInfo,
};

use super::pages::Pages;
use super::queues::{Queues, Work};
use super::{HostBackend, State};

impl HostBackend {
    fn with_queues<T>(
        &self,
        device: u32,
        call: impl FnOnce(&mut Queues, &Pages) -> Result<T>,
    ) -> Result<T> {
        let State { pages, queues } = &mut *self.state(device)?;
        call(queues, pages)
    }

    /// Lets `run` force work to run, and then runs what that has made due.
    fn wait(&self, device: u32, run: impl FnOnce(&mut Queues, &Pages) -> Result<()>) -> Result<()> {
        self.with_queues(device, |queues, pages| {
            run(queues, pages)?;
            queues.run_due(pages);
            queues.check_fault()
        })
    }

    /// # Safety
    ///
    /// The host's side of a copy stays valid until the copy has run.
    unsafe fn push(&self, device: u32, stream: StreamHandle, work: Work) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with_queues(device, |queues, pages| unsafe {
            queues.push(device, stream, work, pages)
        })
    }
}

// SAFETY: a fence is a count of its stream's work, and has passed when that much has run.
unsafe impl StreamBackend for HostBackend {
    fn create_stream(&self, device: u32) -> Result<StreamHandle> {
        Ok(self.state(device)?.queues.create_stream())
    }

    unsafe fn destroy_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        self.state(device)?.queues.destroy_stream(stream)
    }

    unsafe fn describe_stream(&self, device: u32, stream: StreamHandle) -> Result<StreamInfo> {
        self.state(device)?.queues.end_of(stream).map(|_| StreamInfo::new(stream.0))
    }

    unsafe fn is_capturing(&self, device: u32, stream: StreamHandle) -> Result<bool> {
        self.state(device)?.queues.end_of(stream).map(|_| false)
    }

    unsafe fn synchronize_stream(&self, device: u32, stream: StreamHandle) -> Result<()> {
        self.wait(device, |queues, pages| {
            queues.end_of(stream).map(|end| queues.run_to(end, pages))
        })
    }

    fn synchronize_device(&self, device: u32) -> Result<()> {
        self.wait(device, |queues, pages| {
            queues.run_device(device, pages);
            Ok(())
        })
    }

    fn create_fence(&self, device: u32) -> Result<FenceHandle> {
        Ok(self.state(device)?.queues.create_fence())
    }

    unsafe fn destroy_fence(&self, device: u32, fence: FenceHandle) -> Result<()> {
        self.state(device)?.queues.destroy_fence(fence)
    }

    unsafe fn record_fence(
        &self,
        device: u32,
        fence: FenceHandle,
        stream: StreamHandle,
    ) -> Result<()> {
        self.with_queues(device, |queues, pages| {
            queues.fence(fence)?;
            // SAFETY: a mark is no copy.
            unsafe { queues.push(device, stream, Work::Mark, pages) }?;
            *queues.fence(fence)? = Some(queues.end_of(stream)?);
            Ok(())
        })
    }

    unsafe fn record_device_fence(&self, device: u32, fence: FenceHandle) -> Result<()> {
        self.with_queues(device, |queues, pages| {
            queues.fence(fence)?;
            *queues.fence(fence)? = Some(queues.end_of_device(device, pages)?);
            Ok(())
        })
    }

    unsafe fn query_fence(&self, device: u32, fence: FenceHandle) -> Result<bool> {
        let queues = &mut self.state(device)?.queues;
        queues.check_fault()?;
        Ok((*queues.fence(fence)?).is_none_or(|point| queues.has_passed(point)))
    }

    unsafe fn poll_awaited_fence(&self, device: u32, fence: FenceHandle) -> Result<bool> {
        self.tick();
        // SAFETY: the caller's promise.
        unsafe { self.query_fence(device, fence) }
    }

    unsafe fn wait_on_host(&self, device: u32, fence: FenceHandle) -> Result<()> {
        self.wait(device, |queues, pages| {
            if let Some(point) = *queues.fence(fence)? {
                queues.run_to(point, pages);
            }
            Ok(())
        })
    }

    unsafe fn wait_on_stream(
        &self,
        device: u32,
        stream: StreamHandle,
        fence: FenceHandle,
    ) -> Result<()> {
        self.with_queues(device, |queues, pages| match *queues.fence(fence)? {
            // SAFETY: a wait is no copy.
            Some(point) => unsafe { queues.push(device, stream, Work::Wait(point), pages) },
            None => Ok(()),
        })
    }
}

// SAFETY: a queue runs its work in order, and each copy checks its addresses when it runs.
unsafe impl CopyBackend for HostBackend {
    unsafe fn copy_to_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Rows,
        from: *const u8,
    ) -> Result<()> {
        // SAFETY: the caller keeps `from` valid until the copy has run.
        unsafe { self.push(device, stream, Work::ToDevice { to, from: from.expose_provenance() }) }
    }

    unsafe fn copy_to_host(
        &self,
        device: u32,
        stream: StreamHandle,
        to: *mut u8,
        from: Rows,
    ) -> Result<()> {
        // SAFETY: the caller keeps `to` valid until the copy has run.
        unsafe { self.push(device, stream, Work::ToHost { to: to.expose_provenance(), from }) }
    }

    unsafe fn copy_on_device(
        &self,
        device: u32,
        stream: StreamHandle,
        to: Address,
        from: Address,
        len: usize,
    ) -> Result<()> {
        // SAFETY: this copy has no side on the host.
        unsafe { self.push(device, stream, Work::OnDevice { to, from, len }) }
    }
}
