// Implements PyTorch's CUDA allocator interface with pageloom.h. It has no allocation policy of its own.

#include <c10/core/StorageImpl.h>
#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/env.h>
#include <c10/util/thread_name.h>

#include <pageloom.h>
#include <pthread.h>

#include <array>
#include <mutex>

#include "counts.hpp"
#include "history.hpp"
#include "joins.hpp"
#include "pools.hpp"
#include "private_counts.hpp"
#include "release.hpp"
#include "sharing.hpp"
#include "trackers.hpp"
#include "uncached.hpp"
#include "workspaces.hpp"

namespace pageloom {
namespace {

using namespace c10::cuda::CUDACachingAllocator;
using c10::CachingAllocator::format_size;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;

// What PyTorch has on one device.
struct Device {
    // The adapter queries Pageloom only about devices in use, since a query creates a CUDA context.
    std::atomic<bool> is_used = false;
    // Every allocation writes `counts`, so it shares no cache line with the fields that are only read.
    alignas(64) Counts counts;
    alignas(64) Pools pools;
    PrivateCounts private_counts;
    History history;
    Workspaces workspaces;
    std::once_flag first_use;
};

struct Request {
    size_t size;
    DeviceIndex device;
    void *stream;
};

struct LiveBlock {
    pageloom_block block;
    void *stream;
};

struct Checkpoint : AllocatorState {
    MempoolId_t pool;
    std::vector<LiveBlock> blocks;
};

void deallocate(void *ptr);

void check_unless_out_of_memory(pageloom_status status) {
    if (status != PAGELOOM_OUT_OF_MEMORY && status != PAGELOOM_OUT_OF_ADDRESS_SPACE) {
        check(status);
    }
}

class Allocator final : public release::CudaAllocator {
  public:
    // PyTorch's own allocator, which opens the IPC handles of plain memory.
    CUDAAllocator *previous = nullptr;

    std::string name() override { return "pageloom"; }

    void init(int device_count) override {
        previous->init(device_count);
        is_initialized_ = true;
    }

    bool initialized() override { return is_initialized_; }
    bool isEnabled() const override { return !uncached_.is_on(); }
    void enable(bool value) override { uncached_.set(!value); }

    // Blocks

    c10::DataPtr allocate(size_t size) override {
        const CUDAStream stream = c10::cuda::getCurrentCUDAStream();
        void *ptr = malloc(size, stream.device_index(), stream, flags_of(stream));
        return {ptr, ptr, &deallocate, stream.device()};
    }

    c10::DeleterFnPtr raw_deleter() const override { return &deallocate; }
    void *raw_alloc(size_t size) override { return allocate(size).release_context(); }

    void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        return malloc(size, c10::cuda::current_device(), stream, PAGELOOM_TRANSIENT_STREAM);
    }

    void raw_delete(void *ptr) override {
        if (ptr == nullptr) {
            return;
        }
        if (uncached_.owns(ptr)) {
            trace(ptr, false);
            return Uncached::free(ptr);
        }
        if (joins_.keeps(ptr)) {
            return;
        }
        // Record the free first: afterwards another thread can get the same address.
        if (is_recording_) {
            for (Device &device : devices_) {
                device.history.freeing(ptr);
            }
        }
        trackers.blocks.freeing(ptr);
        size_t size = 0;
        int index = 0;
        const pageloom_status status = pageloom_deallocate(ptr, capturing_pool(), &size, &index);
        // During exit, the block is left alone.
        if (status != PAGELOOM_DEVICE_LOST) {
            check(status);
            devices_[index].counts.freed(size);
            report(ptr, -static_cast<int64_t>(rounded(size)), index);
        }
    }

    void recordStream(const c10::DataPtr &ptr, CUDAStream stream) override {
        // A tensor's memory need not come from this allocator.
        if (ptr.get() != nullptr && ptr.get_deleter() == &deallocate && !uncached_.owns(ptr.get()) &&
            !joins_.records(ptr.get(), stream)) {
            // A recorded stream must outlive the block, since PyTorch's own allocator also records an
            // event on it at the free.
            check(pageloom_record_stream(ptr.get(), stream.device_index(), stream.stream(),
                                         flags_of(stream) & ~PAGELOOM_TRANSIENT_STREAM));
        }
    }

    void *getBaseAllocation(void *ptr, size_t *size) override {
        const pageloom_owner owner = owner_of(ptr);
        TORCH_CHECK(owner.base != nullptr, "invalid device pointer: ", ptr);
        if (size != nullptr) {
            *size = rounded(owner.size);
        }
        return owner.base;
    }

    // Figures and limits

    DeviceStats getDeviceStats(DeviceIndex index) override {
        Device &each = device(index);
        DeviceStats all = each.counts.read(stats_if_used(index));
        each.private_counts.add_to(all, index, each.pools);
        return all;
    }

    Counts &counts(DeviceIndex index) { return devices_[index].counts; }

    void resetAccumulatedStats(DeviceIndex index) override {
        getDeviceStats(index);
        device(index).counts.reset_accumulated(stats_if_used(index));
        device(index).private_counts.for_each(&Counts::Stat::reset_accumulated);
    }

    void resetPeakStats(DeviceIndex index) override {
        if (device(index).is_used) {
            check(pageloom_reset_peaks(index));
        }
        getDeviceStats(index);
        device(index).counts.reset_peaks();
        device(index).private_counts.for_each(&Counts::Stat::reset_peak);
    }

    // A MemPool's destructor passes its id, and asks for that pool's memory alone.
    void emptyCache(MempoolId_t pool) override {
        const bool is_for_all = pool == MempoolId_t{};
        for (size_t index = 0; index < devices_.size(); ++index) {
            Device &each = devices_[index];
            if (each.is_used && is_for_all) {
                each.pools.end_failed_captures();
                // Sample the statistics now, or they would miss the memory that the trim releases.
                getDeviceStats(index);
                each.counts.emptied();
            } else if (each.is_used && each.pools.was_destroyed(pool)) {
                // The status is ignored, since an exception in a destructor would end the process. The
                // next trim reports a lost device.
                pageloom_reclaim(index);
            }
        }
        if (is_for_all) {
            check(pageloom_trim(PAGELOOM_OPEN_DEVICES));
            for (size_t index = 0; is_recording_ && index < devices_.size(); ++index) {
                devices_[index].history.emptied(index, look_at(index));
            }
        }
    }

    double getMemoryFraction(DeviceIndex index) override {
        const pageloom_stats now = stats(index);
        return static_cast<double>(now.cap_bytes) / static_cast<double>(now.device_bytes);
    }

    void setMemoryFraction(double fraction, DeviceIndex index) override {
        TORCH_CHECK(0 <= fraction && fraction <= 1, "invalid fraction ", fraction);
        check(pageloom_set_cap(index, fraction * static_cast<double>(stats(index).device_bytes)));
    }

    // The largest request that can succeed without a spill. cuDNN sizes its workspace by it.
    void cacheInfo(DeviceIndex index, size_t *largest) override {
        const pageloom_stats now = stats(index);
        // held_bytes can exceed the device's size, if a MemPool's own allocator has unmapped its
        // segments. So only a cap below the device's size is a limit.
        const uint64_t cap = now.cap_bytes < now.device_bytes ? now.cap_bytes : UINT64_MAX;
        const uint64_t most = std::min(cap, now.held_bytes + getMemoryInfo(index).first);
        const uint64_t on_device = now.live_bytes - now.sleeping_bytes - now.live_host_bytes;
        *largest = most - std::min(most, on_device + now.deferred_bytes);
    }

    void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
        const std::lock_guard lock(observers_mutex_);
        observers_.push_back(std::move(observer));
    }

    // These observers are for the setting throw_on_cudamalloc_oom of PyTorch's own allocator, so Pageloom
    // never calls them.
    void attachOomRejectionObserver(OomRejectionObserver) override {}

    // Graphs and pools

    void createOrIncrefPool(DeviceIndex index, MempoolId_t id,
                            std::shared_ptr<CUDAAllocator> upstream) override {
        use(index).pools.retain(index, id, std::move(upstream));
    }

    void beginAllocateToPool(DeviceIndex index, MempoolId_t id,
                             std::function<bool(cudaStream_t)> filter) override {
        // A graph's filter accepts no stream until its capture begins. Any other pool's filter accepts
        // the current stream.
        const CUDAStream stream = c10::cuda::getCurrentCUDAStream(index);
        const bool is_for_a_graph = is_capturing(stream) || !filter(stream);
        // markCaptureBegin would be too late to refuse, since the stream is capturing by then.
        TORCH_CHECK(!is_for_a_graph || !device(index).pools.is_bound(id),
                    "a graph cannot use this pool, which gives the memory of freed blocks back");
        const bool is_guessed = is_for_a_graph && !release::MARKS_CAPTURES;
        use(index).pools.begin(index, id, std::move(filter),
                               is_guessed ? std::optional(stream) : std::nullopt);
        device(index).pools.note_use(id, is_for_a_graph || Pools::capture_count != 0);
    }

    void endAllocateToPool(DeviceIndex index, MempoolId_t id) override {
        device(index).pools.end(id);
        free_joined(nullptr);
    }

    void markCaptureBegin(DeviceIndex index) override { use(index).pools.mark_begin(index); }
    void markCaptureEnd(DeviceIndex index) override { device(index).pools.mark_end(index); }

    void bind_pool(DeviceIndex index, MempoolId_t id, pageloom_pool pool) {
        use(index).pools.bind(id, pool);
    }

    void releasePool(DeviceIndex index, MempoolId_t id) override { device(index).pools.release(id); }

    int getPoolUseCount(DeviceIndex index, MempoolId_t id) override {
        return device(index).pools.use_count(id);
    }

    void setUseOnOOM(DeviceIndex index, MempoolId_t id, bool is_wanted) override {
        device(index).pools.set_lending(id, is_wanted);
    }

    void setNoSplit(DeviceIndex index, MempoolId_t id) override {
        use(index).pools.stop_splitting(index, id);
    }

    bool checkPoolLiveAllocations(DeviceIndex index, MempoolId_t id,
                                  const std::unordered_set<void *> &expected) override {
        const std::vector<LiveBlock> live = live_blocks(index, id);
        const auto is_expected = [&](const LiveBlock &each) { return expected.count(each.block.ptr); };
        return live.size() == expected.size() && std::all_of(live.begin(), live.end(), is_expected);
    }

    std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex index, MempoolId_t id) override {
        auto checkpoint = std::make_shared<Checkpoint>();
        checkpoint->pool = id;
        checkpoint->blocks = live_blocks(index, id);
        return checkpoint;
    }

    CheckpointDelta setCheckpointPoolState(DeviceIndex index,
                                           std::shared_ptr<AllocatorState> state) override {
        const auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
        TORCH_CHECK(checkpoint, "the checkpoint is not Pageloom's");
        const pageloom_pool pool = device(index).pools.find(checkpoint->pool);
        CheckpointDelta delta;
        for (const LiveBlock &each : live_blocks(index, checkpoint->pool)) {
            raw_delete(each.block.ptr);
            delta.ptrs_freed.push_back(each.block.ptr);
        }
        for (const auto &[block, stream] : checkpoint->blocks) {
            check(pageloom_allocate_at(pool, block.ptr, block.size, index, stream,
                                       PAGELOOM_TRANSIENT_STREAM));
            allocated(block.ptr, block.size, index, stream, checkpoint->pool);
            delta.dataptrs_allocd.emplace_back(block.ptr, block.ptr, &deallocate,
                                               c10::Device(c10::kCUDA, index));
        }
        return delta;
    }

    c10::DataPtr allocateWithAddress(size_t size, void *ptr) override {
        const CUDAStream stream = c10::cuda::getCurrentCUDAStream();
        const DeviceIndex index = stream.device_index();
        const Route route = use(index).pools.route(stream);
        TORCH_CHECK(route.pool != PAGELOOM_ALLOCATOR,
                    "Pageloom moves the idle pages of ordinary tensors, so a freed address may have no "
                    "memory: allocate in a MemPool, whose pages stay where they are");
        check(pageloom_allocate_at(route.pool, ptr, size, index, stream, flags_of(stream)));
        allocated(ptr, size, index, stream, route.id);
        return {ptr, ptr, &deallocate, stream.device()};
    }

    void restoreExpandableSegment(DeviceIndex, cudaStream_t, MempoolId_t, bool, size_t, size_t, size_t,
                                  release::HandleType,
                                  const std::vector<std::pair<size_t, size_t>> &) override {
        TORCH_CHECK_NOT_IMPLEMENTED(false, "Pageloom cannot restore an earlier process's segments: it "
                                           "leaves the choice of addresses to the driver");
    }

    // Snapshots

    bool isHistoryEnabled() override { return is_recording_; }

    void recordHistory(bool enabled, CreateContextFn recorder, size_t max_entries,
                       RecordContext when, bool clear,
                       const std::vector<std::string> &skipped) override {
        for (size_t index = 0; index < devices_.size(); ++index) {
            const bool is_used = devices_[index].is_used;
            devices_[index].history.configure({enabled, recorder, max_entries, when}, clear, skipped,
                                              index, is_used ? extents(index) : std::vector<Extent>{},
                                              look_at(index));
        }
        is_recording_ = enabled;
    }

    std::shared_ptr<c10::GatheredContext> getContextForPointer(const void *ptr) override {
        const pageloom_owner owner = owner_of(ptr);
        return owner.base == nullptr ? nullptr : device(owner.device).history.context_of(owner.base);
    }

    void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &metadata) override {
        if (is_recording_) {
            const DeviceIndex index = c10::cuda::current_device();
            device(index).history.mark(index, metadata);
        }
    }

    void pushCompileContext(std::string &name) override { History::compile_contexts.push_back(name); }

    void popCompileContext() override {
        if (!History::compile_contexts.empty()) {
            History::compile_contexts.pop_back();
        }
    }

    bool supportsUserMetadata() override { return true; }
    void setUserMetadata(const std::string &text) override { History::user_metadata = text; }
    std::string getUserMetadata() override { return History::user_metadata; }

    void annotateMemory(const void *ptr, const std::string &text) override {
        const pageloom_owner owner = owner_of(ptr);
        TORCH_CHECK(ptr != nullptr && owner.base == ptr, "no live block starts at ", ptr);
        device(owner.device).history.annotate(owner.base, text);
    }

    SnapshotInfo snapshot(MempoolId_t wanted, bool include_traces) override {
        SnapshotInfo info{};
        for (DeviceIndex index = 0; index < c10::cuda::device_count(); ++index) {
            Device &each = device(index);
            const std::vector<Extent> all = each.is_used ? extents(index) : std::vector<Extent>{};
            if (is_recording_) {
                each.history.record_segments(index, look_at(index), nullptr);
            }
            for (const Extent &extent : all) {
                const MempoolId_t id = each.pools.id_of(extent.pool);
                if (wanted == MempoolId_t{} || wanted == id) {
                    info.segments.push_back(each.history.describe(extent, index, id));
                    info.segments.back().registration_counter = registration_of(extent);
                    info.segments.back().is_expandable = registration_of(extent) < 0;
                }
            }
            if (include_traces) {
                each.history.append_marks_to(info.external_annotations);
            }
            info.device_traces.push_back(include_traces ? each.history.entries()
                                                        : std::vector<TraceEntry>{});
        }
        info.config_metadata.max_split_size = SIZE_MAX;
        info.config_metadata.expandable_segments = true;
        info.config_metadata.last_allocator_settings = c10::CachingAllocator::getAllocatorSettings();
        return info;
    }

    std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex index) override {
        std::vector<StreamSegmentSize> sizes;
        for (const Extent &extent : extents(index)) {
            sizes.emplace_back(static_cast<cudaStream_t>(extent.stream), extent.is_small, extent.size);
        }
        return sizes;
    }

    void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
        TORCH_CHECK_NOT_IMPLEMENTED(
            !c10::utils::check_env("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK").value_or(false),
            "Pageloom's pages move, so they cannot all be registered: unset "
            "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK, and register a pageloom.torch.mem_pool");
        trackers.attach(std::move(tracker));
    }

    // Other devices and processes

    void enablePeerAccess(DeviceIndex accessor, DeviceIndex owner) override {
        const c10::cuda::CUDAGuard guard(accessor);
        const cudaError_t error = cudaDeviceEnablePeerAccess(owner, 0);
        if (error == cudaErrorPeerAccessAlreadyEnabled) {
            (void)cudaGetLastError();
        } else {
            C10_CUDA_CHECK(error);
        }
        const pageloom_status status = pageloom_add_peer(owner, accessor);
        // Without virtual memory the blocks are plain, and the runtime's call above covers them.
        check(status == PAGELOOM_UNSUPPORTED ? PAGELOOM_OK : status);
    }

    cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                            cudaStream_t stream, bool are_peers) override {
        if (are_peers || to_device == from_device) {
            return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
        }
        return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
    }

    void copy_data(void *to, const void *from, size_t size) const override {
        const CUDAStream stream = c10::cuda::getCurrentCUDAStream();
        C10_CUDA_CHECK(cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream));
    }

    ShareableHandle shareIpcHandle(void *ptr) override { return sharing::share(ptr); }

    std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
        if (!sharing::is_a_ticket(handle)) {
            return previous->getIpcDevPtr(std::move(handle));
        }
        const int index = sharing::device_of(handle);
        use(index);
        return sharing::open(handle, index);
    }

  private:
    Device &device(DeviceIndex index) {
        TORCH_CHECK(0 <= index && index < c10::cuda::device_count() && size_t(index) < devices_.size(),
                    "Invalid device argument ", int(index));
        return devices_[index];
    }

    Device &use(DeviceIndex index) {
        // Write the flag only once, so that its cache line stays shared between threads.
        if (size_t(index) >= devices_.size() || !devices_[index].is_used) {
            std::call_once(device(index).first_use, apply_the_configured_fraction, index);
            devices_[index].is_used = true;
        }
        return devices_[index];
    }

    // Applies PyTorch's per_process_memory_fraction, unless Pageloom's cap is already lower, and its
    // garbage_collection_threshold.
    static void apply_the_configured_fraction(DeviceIndex index) {
        using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;
        if (const double threshold = Config::garbage_collection_threshold(); threshold > 0) {
            check(pageloom_set_soft_cap(index, threshold));
        }
        if (const double fraction = CUDAAllocatorConfig::per_process_memory_fraction(); fraction < 1) {
            pageloom_stats now;
            check(pageloom_get_stats(PAGELOOM_ALLOCATOR, index, &now, sizeof now));
            const auto cap = static_cast<uint64_t>(fraction * static_cast<double>(now.device_bytes));
            check(pageloom_set_cap(index, std::min(cap, now.cap_bytes)));
        }
    }

    // The number by which NCCL orders the extent's registration, or -1 if the extent is a run of pages.
    static int32_t registration_of(const Extent &extent) {
        return std::max(trackers.blocks.number_of(extent.ptr), trackers.chunks.number_of(extent.ptr));
    }

    History::Look look_at(DeviceIndex index) {
        return [this, index] {
            std::vector<Segment> all;
            for (const Extent &each : devices_[index].is_used ? extents(index) : std::vector<Extent>{}) {
                const auto start = reinterpret_cast<size_t>(each.ptr);
                const MempoolId_t id = devices_[index].pools.id_of(each.pool);
                all.push_back({start, start + each.size, each.stream, id, registration_of(each) < 0});
            }
            return all;
        };
    }

    pageloom_stats stats(DeviceIndex index) {
        pageloom_stats now;
        use(index);
        check(pageloom_get_stats(PAGELOOM_ALLOCATOR, index, &now, sizeof now));
        return now;
    }

    pageloom_stats stats_if_used(DeviceIndex index) {
        return device(index).is_used ? stats(index) : pageloom_stats{};
    }

    void *malloc(size_t size, DeviceIndex index, cudaStream_t stream, uint32_t flags) {
        if (size == 0) {
            return nullptr;
        }
        if (uncached_.is_on()) {
            return malloc_uncached({size, index, stream});
        }
        free_joined(stream);
        Route route = use(index).pools.route(stream);
        const bool would_sleep = route.pool == PAGELOOM_ALLOCATOR || route.can_sleep;
        if (would_sleep && Workspaces::is_making_one_under_a_tag()) {
            route = {.pool = devices_[index].workspaces.pool(index)};
        }
        thread_local const bool is_autograds = c10::getThreadName().starts_with("pt_autograd");
        flags |= is_autograds ? PAGELOOM_FOR_ANOTHER_THREAD : 0;
        void *ptr = nullptr;
        const auto take_from = [&](const Route &from, bool is_last = false) {
            const bool can_recover = route.pool == PAGELOOM_ALLOCATOR && !is_last;
            const uint32_t spill = can_recover ? PAGELOOM_NO_SPILL : 0;
            return pageloom_allocate(from.pool, size, 0, index, stream, flags | spill, &ptr);
        };
        if (const pageloom_status status = take_from(route); status != PAGELOOM_OK) {
            route = recover(status, route, take_from, {size, index, stream});
        }
        if (route.is_bound) {
            trackers.blocks.allocated(ptr, size, index, stream, route.id);
        }
        if (Pools::capture_count != 0 && route.is_keeper && (flags & PAGELOOM_TRANSIENT_STREAM) == 0) {
            joins_.allocated(ptr, stream);
        }
        allocated(ptr, size, index, stream, route.id);
        return ptr;
    }

    // Frees the blocks of `stream` that `joins_` no longer keeps.
    void free_joined(cudaStream_t stream) {
        if (!joins_.is_empty()) {
            for (void *ptr : joins_.take_joined(stream)) {
                raw_delete(ptr);
            }
        }
    }

    [[gnu::cold]] void *malloc_uncached(const Request &request) {
        void *ptr = uncached_.allocate(request.size, request.device);
        if (ptr == nullptr) {
            out_of_memory(request, "caching is switched off, and the driver has no room");
        }
        trace(ptr, true);
        return ptr;
    }

    // Tries what PyTorch's allocator tries before it gives up, and only then lets the request spill.
    // Returns the route that served the request.
    [[gnu::cold]] Route recover(pageloom_status status, const Route &route, const auto &take_from,
                                const Request &request) {
        check_unless_out_of_memory(status);
        std::string cause = pageloom_last_error();
        if (sharing::free_released_storages() && take_from(route) == PAGELOOM_OK) {
            return route;
        }
        const bool can_borrow = route.pool == PAGELOOM_ALLOCATOR;
        for (const Route &lender : devices_[request.device].pools.lenders()) {
            if (can_borrow && Upstream::without_growth([&] { return take_from(lender); }) == PAGELOOM_OK) {
                return lender;
            }
        }
        if (can_borrow) {
            status = take_from(route, true);
            if (status == PAGELOOM_OK) {
                return route;
            }
            check_unless_out_of_memory(status);
            cause = pageloom_last_error();
        }
        out_of_memory(request, cause);
    }

    void allocated(void *ptr, size_t size, DeviceIndex index, void *stream, MempoolId_t pool) {
        devices_[index].counts.allocated(size);
        if (is_recording_) {
            devices_[index].history.allocated(ptr, size, index, stream, pool, look_at(index));
        }
        report(ptr, static_cast<int64_t>(rounded(size)), index);
    }

    // Tells PyTorch's sanitizer, if it is on.
    static void trace(void *ptr, bool is_allocated) {
        if (const auto *tracer = c10::impl::GPUTrace::get_trace()) {
            const auto address = reinterpret_cast<uintptr_t>(ptr);
            is_allocated ? (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, address)
                         : (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, address);
        }
    }

    // Tells PyTorch's sanitizer and profiler, if they are on.
    void report(void *ptr, int64_t change, DeviceIndex index) {
        trace(ptr, change > 0);
        if (c10::memoryProfilingEnabled()) {
            const DeviceStats now = getDeviceStats(index);
            c10::reportMemoryUsageToProfiler(ptr, change, now.allocated_bytes[0].current,
                                             now.reserved_bytes[0].current, {c10::kCUDA, index});
        }
    }

    [[noreturn]] void out_of_memory(const Request &request, const std::string &cause) {
        const auto [size, index, stream] = request;
        const size_t free = getMemoryInfo(index).first;
        const pageloom_stats now = stats(index);
        devices_[index].counts.ran_out();
        devices_[index].history.ran_out(size, free, index, stream);
        c10::reportOutOfMemoryToProfiler(size, now.live_bytes, now.held_bytes, {c10::kCUDA, index});
        std::unique_lock lock(observers_mutex_);
        const std::vector<OutOfMemoryObserver> observers = observers_;
        lock.unlock();
        for (const OutOfMemoryObserver &observer : observers) {
            observer(index, size, now.cap_bytes, free);
        }
        // PyTorch uses this wording for a size so large that it must be a mistake.
        const std::string asked = size >= size_t{1} << 60 ? "more than 1EB memory" : format_size(size);
        // Batch-size finders match the first words of this message.
        C10_THROW_ERROR(OutOfMemoryError,
                        c10::str("CUDA out of memory. Tried to allocate ",
                                 asked, ". GPU ", int(index), " has a total capacity of ",
                                 format_size(now.device_bytes), " of which ", format_size(free),
                                 " is free. Pageloom: ", cause));
    }

    // The pool of the graph that this thread is capturing, if any. That graph may use any block that is
    // freed during the capture.
    pageloom_pool capturing_pool() {
        if (Pools::capture_count == 0) {
            return PAGELOOM_ALLOCATOR;
        }
        const CUDAStream stream = c10::cuda::getCurrentCUDAStream();
        return capture_status(stream) == cudaStreamCaptureStatusActive
                   ? devices_[stream.device_index()].pools.graph_pool(stream)
                   : PAGELOOM_ALLOCATOR;
    }

    std::vector<LiveBlock> live_blocks(DeviceIndex index, MempoolId_t id) {
        const pageloom_pool pool = device(index).pools.find(id);
        std::vector<LiveBlock> live;
        for (const Extent &extent : extents(index)) {
            for (size_t at = 0; extent.pool == pool && at < extent.blocks.size(); ++at) {
                live.push_back({extent.blocks[at], extent.stream});
            }
        }
        return live;
    }

    std::array<Device, 64> devices_;
    std::atomic<bool> is_initialized_ = false;
    std::atomic<bool> is_recording_ = false;
    Joins joins_;
    Uncached uncached_;
    std::mutex observers_mutex_;
    std::vector<OutOfMemoryObserver> observers_;
};

// Never destroyed, since other libraries' globals can free tensors at any point during exit.
Allocator *const instance = new Allocator;

// A forked child of a process that has used CUDA frees nothing, since it may have inherited a held lock.
bool is_forked_child = false;

// It runs in destructors, so it throws nothing.
void deallocate(void *ptr) try {
    if (!is_forked_child) {
        instance->raw_delete(ptr);
    }
} catch (const std::exception &error) {
    std::fprintf(stderr, "pageloom: cannot free %p: %s\n", ptr, error.what());
}

// Returns null, or why `action` has failed.
template <typename Action> const char *failure_of(Action action) try {
    action();
    return nullptr;
} catch (const c10::Error &error) {
    thread_local std::string cause;
    return (cause = error.what_without_backtrace()).c_str();
} catch (const std::exception &) {
    return "the adapter has thrown an exception";
}

} // namespace
} // namespace pageloom

// Returns false after a failure. The storage then takes PyTorch's own path, which reports the cause.
extern "C" bool pageloom_torch_is_kept_by_a_ticket(const c10::StorageImpl *storage) {
    bool is_kept = false;
    pageloom::failure_of([&] {
        const bool is_ours = storage->data_ptr().get_deleter() == &pageloom::deallocate;
        is_kept = pageloom::sharing::is_kept_by_a_ticket(storage->data(), is_ours);
    });
    return is_kept;
}

// Makes `alias`, a storage that owns no memory, withdraw a list of tickets when it is freed. Returns that
// list, for pageloom_torch_add_ticket.
extern "C" void *pageloom_torch_make_alias(c10::StorageImpl *alias) {
    auto *const tickets = new pageloom::sharing::Tickets;
    const c10::DataPtr &old = alias->data_ptr();
    alias->set_data_ptr_noswap({old.get(), tickets, &pageloom::sharing::withdraw, old.device()});
    return tickets;
}

extern "C" void pageloom_torch_add_ticket(pageloom::sharing::Tickets *tickets, const char *ticket) {
    tickets->add(ticket);
}

// Makes PyTorch read its environment variables now. PyTorch itself reports a bad value, at the first
// tensor.
extern "C" void pageloom_torch_read_settings() {
    pageloom::failure_of([] { c10::cuda::CUDACachingAllocator::CUDAAllocatorConfig::instance(); });
}

// `device` is valid, since PyTorch has just read its statistics.
extern "C" void pageloom_torch_last_spill_figures(int device, uint64_t *figures) {
    pageloom::instance->counts(device).copy_spill_figures(figures);
}

extern "C" void pageloom_torch_set_plain_graph_pools(bool are_plain) {
    pageloom::Pools::are_plain = are_plain;
}

extern "C" const char *pageloom_torch_bind_pool(int device, uint64_t high, uint64_t low, uint64_t pool) {
    return pageloom::failure_of([&] { pageloom::instance->bind_pool(device, {high, low}, pool); });
}

// Returns null, or why PyTorch keeps its own allocator.
extern "C" const char *pageloom_torch_install() {
    auto &current = c10::cuda::CUDACachingAllocator::allocator;
    if (current.load()->initialized()) {
        return "its present allocator is in use already; install Pageloom before any other";
    }
    pthread_atfork(nullptr, nullptr,
                   [] { pageloom::is_forked_child = pageloom::instance->initialized(); });
    pageloom::instance->previous = current.exchange(pageloom::instance);
    // torch.accelerator finds the allocator here.
    c10::SetAllocator(c10::kCUDA, pageloom::instance, pageloom::release::ALLOCATOR_PRIORITY);
    return nullptr;
}
