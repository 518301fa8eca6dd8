// PyTorch's switch for debugging, which makes each new tensor an allocation of the driver's own, so
// that compute-sanitizer knows its bounds. As in PyTorch, no statistic and no cap counts those.

#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/util/env.h>

#include <atomic>

#include "common.hpp"

namespace pageloom {

class Uncached {
  public:
    void set(bool is_on) { is_on_ = is_on; }
    bool is_on() const { return is_on_ || is_forced_; }

    // On the current device. Null if that is full even without Pageloom's idle pages.
    [[gnu::cold]] void *allocate(size_t size, int device) {
        has_allocated_ = true;
        void *ptr = try_malloc(size);
        if (ptr == nullptr) {
            check(pageloom_trim(device));
            ptr = try_malloc(size);
        }
        return ptr;
    }

    // A block can outlive the switch, so its address decides.
    bool owns(const void *ptr) const {
        pageloom_owner owner;
        return has_allocated_ && pageloom_owner_of(ptr, &owner, sizeof owner) == PAGELOOM_OK &&
               owner.base == nullptr;
    }

    // The driver waits for the whole device first.
    [[gnu::cold]] static void free(void *ptr) {
        if (const cudaError_t error = cudaFree(ptr); error != cudaErrorCudartUnloading) {
            C10_CUDA_CHECK(error);
        }
    }

  private:
    static void *try_malloc(size_t size) {
        void *ptr = nullptr;
        const cudaError_t error = cudaMalloc(&ptr, size);
        if (error == cudaErrorMemoryAllocation) {
            (void)cudaGetLastError();
            return nullptr;
        }
        C10_CUDA_CHECK(error);
        return ptr;
    }

    const bool is_forced_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING").value_or(false);
    std::atomic<bool> is_on_ = false;
    std::atomic<bool> has_allocated_ = false;
};

} // namespace pageloom
