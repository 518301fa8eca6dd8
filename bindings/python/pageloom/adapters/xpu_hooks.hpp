// The hooks of PyTorch's XPUPluggableAllocator, in terms of pageloom.h. They need SYCL and not
// PyTorch, so tests/sycl-program can run them where there is no build of PyTorch for Intel's GPUs.

#pragma once

#include <pageloom.h>
#include <pageloom_sycl.hpp>

#include <atomic>
#include <cstdio>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <unordered_set>

namespace pageloom::xpu {

// A call of pageloom.h that has failed.
struct Failure : std::runtime_error {
    explicit Failure(pageloom_status code) : runtime_error(pageloom_last_error()), status(code) {}
    Failure(pageloom_status code, const std::string &message) : runtime_error(message), status(code) {}

    bool is_out_of_memory() const {
        return status == PAGELOOM_OUT_OF_MEMORY || status == PAGELOOM_OUT_OF_ADDRESS_SPACE;
    }

    pageloom_status status;
};

inline void require(pageloom_status status) {
    if (status != PAGELOOM_OK) {
        throw Failure(status);
    }
}

// The queues that Pageloom has adopted. None is ever destroyed, so each is a PAGELOOM_LASTING_STREAM.
class Queues {
  public:
    // Never destroyed, since other libraries' globals can free tensors at any point during exit.
    static Queues &all() {
        static Queues *const instance = new Queues;
        return *instance;
    }

    void *stream_of(int device, const sycl::queue &queue) {
        {
            const std::shared_lock lock(mutex_);
            if (const auto found = adopted_.find(queue); found != adopted_.end()) {
                return found->second.stream;
            }
        }
        const std::lock_guard lock(mutex_);
        if (adopted_.count(queue) == 0) {
            Adopted adopted{native_queue(queue), nullptr};
            require(pageloom_adopt_sycl_queue(device, adopted.native.get(), &adopted.stream));
            adopted_.emplace(queue, std::move(adopted));
            devices_.insert(device);
        }
        return adopted_.at(queue).stream;
    }

    // Whether a queue of `device` was adopted. Before that, any other call about `device` would open the
    // device outside the application's context.
    bool has_one_on(int device) {
        const std::shared_lock lock(mutex_);
        return devices_.count(device) != 0;
    }

  private:
    struct Adopted {
        std::shared_ptr<const pageloom_sycl_queue> native;
        void *stream;
    };

    std::shared_mutex mutex_;
    // The key is the queue and not its address, since an external queue's address can be reused for
    // another.
    std::unordered_map<sycl::queue, Adopted> adopted_;
    std::unordered_set<int> devices_;
};

// The device that has had the process's first block, or -1.
inline std::atomic<int> only_device{-1};

// PyTorch copies directly between two GPUs, even after enabling their peer access has failed. The driver then
// imports a mapping once, and goes on using that page after it has moved.
inline void require_the_only_device(int device) {
    int first = -1;
    if (!only_device.compare_exchange_strong(first, device) && first != device) {
        throw Failure(PAGELOOM_UNSUPPORTED,
                      "this process has blocks on XPU " + std::to_string(first) + ", and cannot use XPU " +
                          std::to_string(device) +
                          " too: Intel's driver would copy wrong bytes between the two. Use one "
                          "process for each GPU");
    }
}

// Throws on failure, since PyTorch would accept a null pointer as a tensor's memory.
inline void *allocate(size_t size, int device, sycl::queue *queue) {
    void *ptr = nullptr;
    if (size != 0) {
        void *stream = Queues::all().stream_of(device, *queue);
        require_the_only_device(device);
        require(pageloom_allocate(PAGELOOM_ALLOCATOR, size, 0, device, stream,
                                  PAGELOOM_LASTING_STREAM, &ptr));
    }
    return ptr;
}

// Returns whether a block was freed. It runs in destructors, so it throws nothing. It does not take the
// queue that PyTorch passes to the hook, since an external queue may have been destroyed by now.
inline bool deallocate(void *ptr) noexcept {
    if (ptr == nullptr) {
        return false;
    }
    const pageloom_status status = pageloom_deallocate(ptr, PAGELOOM_ALLOCATOR, nullptr, nullptr);
    // During exit and in a forked child, the block is left alone.
    if (status != PAGELOOM_OK && status != PAGELOOM_DEVICE_LOST) {
        std::fprintf(stderr, "pageloom: cannot free %p: %s\n", ptr, pageloom_last_error());
    }
    return status == PAGELOOM_OK;
}

// `device` is the queue's device.
inline void record_stream(void *ptr, int device, sycl::queue *queue) {
    void *stream = Queues::all().stream_of(device, *queue);
    require(pageloom_record_stream(ptr, device, stream, PAGELOOM_LASTING_STREAM));
}

} // namespace pageloom::xpu
