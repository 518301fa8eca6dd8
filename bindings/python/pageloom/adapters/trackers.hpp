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
        segments_.emplace(ptr, Segment{entry, ++count_});
        has_segments_ = true;
        const std::vector<Tracker> trackers = trackers_;
        lock.unlock();
        for (const Tracker &tracker : trackers) {
            tracker(entry);
        }
    }

    // Every rank must register its segments in one order, which is that of these numbers.
    int32_t number_of(void *ptr) {
        const std::lock_guard lock(mutex_);
        return segments_.count(ptr) == 0 ? -1 : segments_.at(ptr).number;
    }

    void freeing(void *ptr) {
        if (!has_segments_) {
            return;
        }
        std::unique_lock lock(mutex_);
        auto found = segments_.extract(ptr);
        has_segments_ = !segments_.empty();
        const std::vector<Tracker> trackers = found.empty() ? std::vector<Tracker>{} : trackers_;
        lock.unlock();
        for (const Tracker &tracker : trackers) {
            TraceEntry &entry = found.mapped().entry;
            // Queued work may need the registration.
            pageloom_synchronize(entry.device_);
            entry.action_ = TraceEntry::SEGMENT_FREE;
            tracker(entry);
        }
    }

  private:
    struct Segment {
        TraceEntry entry;
        int32_t number;
    };

    std::mutex mutex_;
    int32_t count_ = 0;
    std::vector<Tracker> trackers_;
    std::unordered_map<void *, Segment> segments_;
    std::atomic<bool> has_segments_ = false;
};

} // namespace pageloom
