// PyTorch's debugging switch that turns caching off. Each new tensor is then a cudaMalloc of its own, so
// compute-sanitizer knows its bounds. As in PyTorch, such tensors count in no statistic and against no
// cap.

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

    // Allocates on the current device. Returns null if the device is full even after a trim.
    [[gnu::cold]] void *allocate(size_t size, int device) {
        has_allocated_ = true;
        void *ptr = try_malloc(size);
        if (ptr == nullptr) {
            check(pageloom_trim(device));
            ptr = try_malloc(size);
        }
        return ptr;
    }

    // The switch may have changed since the allocation, so this looks the address up.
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
