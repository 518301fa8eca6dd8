// PyTorch's XPUPluggableAllocator, built on the hooks of xpu_hooks.hpp. This file adds the statistics and
// the emptyCache that the class lacks. It has no allocation policy of its own.

#define PAGELOOM_XPU

#include <pthread.h>

#include <array>

#include "counts.hpp"
#include "release.hpp"
#include "xpu_hooks.hpp"

namespace pageloom {
namespace {

namespace pluggable = torch::xpu::XPUPluggableAllocator;
using c10::DeviceIndex;

// One for each device. They are never destroyed, since tensors can be freed at any point during exit.
auto &counts = *new std::array<Counts, 64>;

// A forked child of a process that has used the GPU frees nothing, since it may have inherited a held
// lock.
bool is_forked_child = false;

// A freed block's reuse must also wait for queues that never allocate, so Pageloom must know all of
// PyTorch's queues. PyTorch has a pool of queues for each priority, and hands them out round-robin.
void adopt_all_queues(int device) {
    const auto [least, greatest] = c10::xpu::XPUStream::priority_range();
    for (int priority = least; priority >= greatest; --priority) {
        const c10::xpu::XPUStream first = c10::xpu::getStreamFromPool(priority, device);
        c10::xpu::XPUStream next = first;
        do {
            xpu::Queues::all().stream_of(device, next.queue());
            next = c10::xpu::getStreamFromPool(priority, device);
        } while (next != first);
    }
}

void *allocate_block(size_t size, int device, sycl::queue *queue) try {
    static std::array<std::once_flag, 64> first_uses;
    std::call_once(first_uses.at(device), adopt_all_queues, device);
    void *ptr = xpu::allocate(size, device, queue);
    if (ptr != nullptr) {
        counts[device].allocated(size);
    }
    return ptr;
} catch (const xpu::Failure &failure) {
    TORCH_CHECK(failure.is_out_of_memory(), "Pageloom: ", failure.what());
    counts[device].ran_out();
    // Batch-size finders match the first words of this message.
    C10_THROW_ERROR(OutOfMemoryError, c10::str("XPU out of memory. Tried to allocate ",
                                               c10::CachingAllocator::format_size(size),
                                               ". Pageloom: ", failure.what()));
}

void free_block(void *ptr, size_t size, int device, sycl::queue *) {
    if (xpu::deallocate(ptr)) {
        counts[device].freed(size);
    }
}

bool is_used(DeviceIndex device) { return xpu::Queues::all().has_one_on(device); }

pageloom_stats stats_if_used(DeviceIndex device) {
    pageloom_stats now{};
    if (is_used(device)) {
        check(pageloom_get_stats(PAGELOOM_ALLOCATOR, device, &now, sizeof now));
    }
    return now;
}

Counts &counts_of(DeviceIndex device) {
    c10::xpu::check_device_index(device);
    return counts.at(device);
}

void deallocate(void *ptr);

class Allocator final : public release::XpuAllocator {
  public:
    Allocator() : XpuAllocator(allocate_block, free_block) {}

    // The base class's deleter uses a global that is destroyed during exit.
    c10::DeleterFnPtr raw_deleter() const override { return &deallocate; }

    // The base class would refuse the second of two empty blocks, since both are null.
    void raw_delete(void *ptr) override {
        if (ptr != nullptr && !is_forked_child) {
            XPUPluggableAllocator::raw_delete(ptr);
        }
    }

    void recordStream(const c10::DataPtr &ptr, c10::Stream stream) override {
        // A tensor's memory need not come from this allocator.
        if (ptr.get() != nullptr && ptr.get_deleter() == &deallocate) {
            xpu::record_stream(ptr.get(), stream.device_index(), c10::xpu::XPUStream(stream));
        }
    }

    // A MemPool's destructor passes its id. On XPU, Pageloom holds no memory for a MemPool.
    void emptyCache(c10::MempoolId_t pool) override {
        if (pool == c10::MempoolId_t{}) {
            check(pageloom_trim(PAGELOOM_OPEN_DEVICES));
        }
    }

    Counts::DeviceStats getDeviceStats(DeviceIndex device) override {
        return counts_of(device).read(stats_if_used(device));
    }

    void resetAccumulatedStats(DeviceIndex device) override {
        counts_of(device).reset_accumulated(stats_if_used(device));
    }

    void resetPeakStats(DeviceIndex device) override {
        counts_of(device).reset_peaks();
        if (is_used(device)) {
            check(pageloom_reset_peaks(device));
        }
    }
};

const auto &instance = *new std::shared_ptr<Allocator>(new Allocator);

// It runs in destructors, so it throws nothing.
void deallocate(void *ptr) try {
    instance->raw_delete(ptr);
} catch (const std::exception &error) {
    std::fprintf(stderr, "pageloom: cannot free %p: %s\n", ptr, error.what());
}

} // namespace
} // namespace pageloom

// `device` is valid, since PyTorch has just read its statistics.
extern "C" void pageloom_torch_last_spill_figures(int device, uint64_t *figures) {
    pageloom::counts[device].copy_spill_figures(figures);
}

// Returns null, or why PyTorch keeps its own allocator.
extern "C" const char *pageloom_torch_install() {
    if (c10::xpu::XPUCachingAllocator::get()->initialized()) {
        return "its present allocator is in use already; install Pageloom before any other";
    }
    pthread_atfork(nullptr, nullptr,
                   [] { pageloom::is_forked_child = pageloom::instance->initialized(); });
    pageloom::pluggable::changeCurrentAllocator(pageloom::instance);
    // torch.accelerator finds the allocator here.
    c10::SetAllocator(c10::kXPU, pageloom::instance.get(), pageloom::release::ALLOCATOR_PRIORITY);
    return nullptr;
}
