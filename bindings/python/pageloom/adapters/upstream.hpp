// The upstream of a custom pool, which supplies its segments: a MemPool's allocator, or cudaMalloc.

#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <utility>

#include "common.hpp"
#include "trackers.hpp"

namespace pageloom {

// It is never deleted, since blocks can outlive their pool.
struct Upstream {
    using Allocator = std::shared_ptr<c10::cuda::CUDACachingAllocator::CUDAAllocator>;

    // Null stands for cudaMalloc.
    Allocator allocator;
    c10::DeviceIndex device;
    c10::MempoolId_t id;

    pageloom_pool create_pool(bool splits) {
        const auto allocate = [](void *self, size_t size) {
            void *ptr = nullptr;
            static_cast<Upstream *>(self)->call([&](Upstream &it) { it.allocate(size, ptr); });
            return ptr;
        };
        const auto deallocate = [](void *self, void *ptr, size_t) {
            static_cast<Upstream *>(self)->call([&](Upstream &it) { it.deallocate(ptr); });
        };
        const uint32_t flags =
            PAGELOOM_UNDER_CAP | PAGELOOM_OUTSIDE_TAGS | (splits ? 0 : PAGELOOM_NO_SPLIT);
        pageloom_pool pool = 0;
        check(pageloom_pool_create_custom_with(allocate, deallocate, this, device, flags, &pool));
        return pool;
    }

    // Runs `request` with growth turned off, so that it can use only its pool's free blocks.
    static pageloom_status without_growth(const auto &request) {
        const bool could_grow = std::exchange(can_grow, false);
        const pageloom_status status = request();
        can_grow = could_grow;
        return status;
    }

  private:
    static inline thread_local bool can_grow = true;

    // `ptr` is set before a tracker can throw, so that the segment is not lost.
    void allocate(size_t size, void *&ptr) {
        if (!can_grow) {
            return;
        }
        if (allocator != nullptr) {
            ptr = allocator->raw_alloc(size);
        } else if (cudaMalloc(&ptr, size) != cudaSuccess) {
            ptr = nullptr;
        }
        if (ptr == nullptr) {
            // Clear the error, or the runtime would report it again after the next kernel.
            (void)cudaGetLastError();
        } else {
            trackers.chunks.allocated(ptr, size, device, c10::cuda::getCurrentCUDAStream(), id);
        }
    }

    void deallocate(void *ptr) {
        trackers.chunks.freeing(ptr);
        if (allocator != nullptr) {
            allocator->raw_delete(ptr);
        } else {
            C10_CUDA_CHECK(cudaFree(ptr));
        }
    }

    template <typename Action> void call(Action action) noexcept try {
        const c10::cuda::CUDAGuard on_device(device);
        const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
        action(*this);
    } catch (const std::exception &error) {
        std::fprintf(stderr, "pageloom: a pool's own allocator has failed: %s\n", error.what());
    }
};

} // namespace pageloom
