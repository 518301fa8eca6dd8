//! The driver's functions that Pageloom stands in for.
//!
//! The shim of `pageloom run` is compiled from this file too, so it uses nothing but `core`. Handles and
//! pointers that are only passed on are `usize`.

/// Calls the macro `$then` with each function, and with the call that serves it. That call also gets a closure
/// which passes the original arguments to the driver. A `_ptsz` function takes the null stream for the
/// per-thread stream.
#[doc(hidden)]
#[macro_export]
macro_rules! with_each_served_function {
    ($($then:tt)*) => { $($then)*! {
        cuMemAllocAsync(out: *mut u64, size: usize, stream: usize) => blocks::allocate(out, size, None, stream);
        cuMemAllocAsync_ptsz(out: *mut u64, size: usize, stream: usize) => blocks::allocate(out, size, None, per_thread(stream));
        cuMemAllocFromPoolAsync(out: *mut u64, size: usize, pool: usize, stream: usize) => blocks::allocate(out, size, Some(pool), stream);
        cuMemAllocFromPoolAsync_ptsz(out: *mut u64, size: usize, pool: usize, stream: usize) => blocks::allocate(out, size, Some(pool), per_thread(stream));
        cuMemFreeAsync(address: u64, stream: usize) => blocks::free(address, Some(stream));
        cuMemFreeAsync_ptsz(address: u64, stream: usize) => blocks::free(address, Some(per_thread(stream)));
        cuMemFree_v2(address: u64) => blocks::free(address, None);

        cuMemGetInfo_v2(free: *mut usize, total: usize) => room::count_idle_as_free(free);
        cuMemAlloc_v2(out: usize, size: usize) => room::retry_after_a_trim();
        cuMemAllocPitch_v2(out: usize, pitch: usize, width: usize, height: usize, element: u32) => room::retry_after_a_trim();
        cuMemCreate(out: usize, size: usize, properties: usize, flags: u64) => room::retry_after_a_trim();
        cuGraphLaunch(graph: usize, stream: usize) => room::retry_after_a_trim();
        cuGraphLaunch_ptsz(graph: usize, stream: usize) => room::retry_after_a_trim();

        cuMemPoolCreate(out: *mut usize, properties: usize) => pools::create(out, properties);
        cuMemPoolDestroy(pool: usize) => pools::destroy(pool);
        cuMemPoolGetAttribute(pool: usize, attribute: u32, value: *mut u64) => pools::get_attribute(pool, attribute, value);
        cuMemPoolSetAttribute(pool: usize, attribute: u32, value: *const u64) => pools::set_attribute(pool, attribute, value);
        cuMemPoolSetAccess(pool: usize, grants: usize, count: usize) => pools::set_access(pool, grants, count);
        cuMemPoolTrimTo(pool: usize, bytes: usize) => pools::trim_to(pool, bytes);
        cuStreamSynchronize(stream: usize) => room::keep_the_threshold(Some(stream));
        cuStreamSynchronize_ptsz(stream: usize) => room::keep_the_threshold(Some(per_thread(stream)));
        cuEventSynchronize(event: usize) => room::keep_the_threshold(None);
        cuCtxSynchronize() => room::keep_the_threshold_of_the_context();
        cuCtxSynchronize_v2(context: usize) => room::keep_the_threshold_of_the_context();

        cuStreamBeginCapture_v2(stream: usize, mode: u32) => captures::begin(stream);
        cuStreamBeginCapture_v2_ptsz(stream: usize, mode: u32) => captures::begin(per_thread(stream));
        cuStreamBeginCaptureToGraph(stream: usize, graph: usize, nodes: usize, edges: usize, count: usize, mode: u32) => captures::begin(stream);
        cuStreamBeginCaptureToGraph_ptsz(stream: usize, graph: usize, nodes: usize, edges: usize, count: usize, mode: u32) => captures::begin(per_thread(stream));
        cuStreamEndCapture(stream: usize, graph: usize) => captures::end(stream);
        cuStreamEndCapture_ptsz(stream: usize, graph: usize) => captures::end(per_thread(stream));
        cuStreamDestroy_v2(stream: usize) => captures::destroy_stream(stream);
        cuDevicePrimaryCtxReset_v2(device: i32) => contexts::reset(device);

        cuGetProcAddress(name: usize, out: *mut usize, version: i32, flags: u64) => lookup::replace(name, out);
        cuGetProcAddress_v2(name: usize, out: *mut usize, version: i32, flags: u64, status: usize) => lookup::replace(name, out);
    }};
}

/// Defines each function under the driver's name. It calls the function that has `pageloom_` before that name.
#[doc(hidden)]
#[macro_export]
macro_rules! define_under_the_drivers_names {
    ($($name:ident($($argument:ident: $type:ty),*) => $call:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            unsafe extern "C" {
                #[link_name = concat!("pageloom_", stringify!($name))]
                fn serve($($argument: $type),*) -> u32;
            }
            // SAFETY: the caller keeps the contract of the driver's function, which is that of `serve`.
            unsafe { serve($($argument),*) }
        }
    )*};
}
