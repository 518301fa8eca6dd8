// All that differs between the releases of PyTorch. The adapters are written for the newest, and
// this fills in what an older one lacks. Define PAGELOOM_XPU first for Intel's GPUs.

#pragma once

#include <torch/headeronly/version.h>

#ifdef PAGELOOM_XPU
#include <torch/csrc/xpu/XPUPluggableAllocator.h>
#else
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#endif

#include <optional>
#include <vector>

#define PAGELOOM_BEFORE(major, minor) (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR < major * 100 + minor)

namespace pageloom::release {

// From 2.12 PyTorch registers its own allocator with a priority of 1, and ignores a lower one.
constexpr uint8_t ALLOCATOR_PRIORITY = UINT8_MAX;

#ifdef PAGELOOM_XPU

struct XpuAllocator : torch::xpu::XPUPluggableAllocator::XPUPluggableAllocator {
    using XPUPluggableAllocator::XPUPluggableAllocator;

#if PAGELOOM_BEFORE(2, 15)
    // Later releases have their own, which also corrects the free bytes of some devices.
    std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
        const sycl::device &device = c10::xpu::get_raw_device(index);
        TORCH_CHECK(device.has(sycl::aspect::ext_intel_free_memory),
                    "the driver of this device does not tell how much memory is free");
        return {device.get_info<sycl::ext::intel::info::device::free_memory>(),
                device.get_info<sycl::info::device::global_mem_size>()};
    }
#endif
};

#else

// The nodes that a capturing stream's next work comes after. Returns the capture's id, or 0 if there is none.
inline unsigned long long capture_ends(cudaStream_t stream, std::vector<cudaGraphNode_t> &ends) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    const cudaGraphNode_t *nodes = nullptr;
    size_t count = 0;
#if CUDART_VERSION >= 13000
    const cudaError_t error = cudaStreamGetCaptureInfo(stream, &status, &id, nullptr, &nodes, nullptr, &count);
#else
    const cudaError_t error = cudaStreamGetCaptureInfo_v2(stream, &status, &id, nullptr, &nodes, &count);
#endif
    if (error != cudaSuccess || status != cudaStreamCaptureStatusActive) {
        (void)(error == cudaSuccess ? error : cudaGetLastError());
        return 0;
    }
    ends.insert(ends.end(), nodes, nodes + count);
    return id;
}

// The nodes that end before `node` begins. An edge with data, as a dependent launch has, gives none.
inline std::vector<cudaGraphNode_t> dependencies_of(cudaGraphNode_t node) {
    size_t count = 0;
    const auto get = [&](cudaGraphNode_t *nodes) {
#if CUDART_VERSION >= 13000
        return cudaGraphNodeGetDependencies(node, nodes, nullptr, &count) == cudaSuccess;
#else
        return cudaGraphNodeGetDependencies(node, nodes, &count) == cudaSuccess;
#endif
    };
    std::vector<cudaGraphNode_t> nodes(get(nullptr) ? count : 0);
    if (nodes.size() != count || (count > 0 && !get(nodes.data()))) {
        (void)cudaGetLastError();
        nodes.clear();
    }
    return nodes;
}

// Whether PyTorch calls markCaptureBegin and markCaptureEnd. If not, a capture must be guessed from
// the routing of allocations to its pool.
constexpr bool MARKS_CAPTURES = !PAGELOOM_BEFORE(2, 13);

// The action of a history entry that annotates a block, if the release has one.
#if PAGELOOM_BEFORE(2, 14)
constexpr std::optional<c10::CachingDeviceAllocator::TraceEntry::Action> ANNOTATE;
#else
constexpr std::optional ANNOTATE = c10::CachingDeviceAllocator::TraceEntry::ANNOTATE;
#endif

using HandleType = c10::cuda::CUDACachingAllocator::Expandable_Segments_Handle_Type;

// Declares the methods that an older release lacks, so that the adapter can override them. That release
// never calls them.
struct CudaAllocator : c10::cuda::CUDACachingAllocator::CUDAAllocator {
#if PAGELOOM_BEFORE(2, 12)
    using OomRejectionObserver = std::function<void(int64_t, size_t, size_t, size_t)>;
    virtual void attachOomRejectionObserver(OomRejectionObserver) = 0;
    virtual std::shared_ptr<c10::GatheredContext> getContextForPointer(const void *) = 0;
#endif
#if PAGELOOM_BEFORE(2, 13)
    virtual void markCaptureBegin(c10::DeviceIndex) = 0;
    virtual void markCaptureEnd(c10::DeviceIndex) = 0;
    virtual c10::DataPtr allocateWithAddress(size_t, void *) = 0;
#endif
#if PAGELOOM_BEFORE(2, 14)
    virtual bool supportsUserMetadata() = 0;
    virtual void annotateMemory(const void *, const std::string &) = 0;
#endif
#if PAGELOOM_BEFORE(2, 16)
    virtual void restoreExpandableSegment(c10::DeviceIndex, cudaStream_t, c10::MempoolId_t, bool, size_t,
                                          size_t, size_t, HandleType,
                                          const std::vector<std::pair<size_t, size_t>> &) = 0;
#endif
};

#endif

} // namespace pageloom::release

#undef PAGELOOM_BEFORE
