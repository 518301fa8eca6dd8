// Tells NCCL of the memory that it can register: each block of a pool that stays put is a segment.

#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <mutex>
#include <unordered_map>

#include "common.hpp"

namespace pageloom {

class Trackers {
  public:
    using Tracker = c10::cuda::CUDACachingAllocator::AllocatorTraceTracker;
    using TraceEntry = c10::CachingDeviceAllocator::TraceEntry;

    void attach(Tracker tracker) {
        const std::lock_guard lock(mutex_);
        trackers_.push_back(std::move(tracker));
    }

    void allocated(void *ptr, size_t size, c10::DeviceIndex device, void *stream,
                   c10::MempoolId_t pool) {
        const TraceEntry entry(TraceEntry::SEGMENT_ALLOC, device, reinterpret_cast<size_t>(ptr),
                               rounded(size), stream, pool, 0);
        std::unique_lock lock(mutex_);
        segments_.emplace(ptr, entry);
        has_segments_ = true;
        const std::vector<Tracker> trackers = trackers_;
        lock.unlock();
        for (const Tracker &tracker : trackers) {
            tracker(entry);
        }
    }

    // `wait` lets the work finish that needs the registration.
    template <typename Wait> void freeing(void *ptr, Wait wait) {
        if (!has_segments_) {
            return;
        }
        std::unique_lock lock(mutex_);
        auto found = segments_.extract(ptr);
        has_segments_ = !segments_.empty();
        const std::vector<Tracker> trackers = found.empty() ? std::vector<Tracker>{} : trackers_;
        lock.unlock();
        for (const Tracker &tracker : trackers) {
            wait(found.mapped().device_);
            found.mapped().action_ = TraceEntry::SEGMENT_FREE;
            tracker(found.mapped());
        }
    }

  private:
    std::mutex mutex_;
    std::vector<Tracker> trackers_;
    std::unordered_map<void *, TraceEntry> segments_;
    std::atomic<bool> has_segments_ = false;
};

} // namespace pageloom
