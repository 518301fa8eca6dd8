// Tells NCCL's trackers about the memory that it can register. PyTorch calls each such range a segment.

#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "common.hpp"

namespace pageloom {

class Trackers {
  public:
    using Tracker = c10::cuda::CUDACachingAllocator::AllocatorTraceTracker;
    using TraceEntry = c10::CachingDeviceAllocator::TraceEntry;

    // Segments of one kind: blocks or chunks. A chunk and its first block have the same address, so each
    // kind has its own table.
    class Segments {
      public:
        explicit Segments(Trackers &owner) : owner_(owner) {}

        void allocated(void *ptr, size_t size, c10::DeviceIndex device, void *stream,
                       c10::MempoolId_t pool) {
            const TraceEntry entry(TraceEntry::SEGMENT_ALLOC, device, reinterpret_cast<size_t>(ptr),
                                   rounded(size), stream, pool, 0);
            std::unique_lock lock(owner_.mutex_);
            all_.emplace(ptr, Segment{entry, ++owner_.count_});
            has_any_ = true;
            const std::vector<Tracker> told = owner_.trackers_;
            lock.unlock();
            for (const Tracker &tracker : told) {
                tracker(entry);
            }
        }

        // The segment's number, or -1. Every rank must register its segments in the order of these
        // numbers.
        int32_t number_of(void *ptr) {
            const std::lock_guard lock(owner_.mutex_);
            return all_.count(ptr) == 0 ? -1 : all_.at(ptr).number;
        }

        void freeing(void *ptr) {
            if (!has_any_) {
                return;
            }
            std::unique_lock lock(owner_.mutex_);
            auto found = all_.extract(ptr);
            has_any_ = !all_.empty();
            const auto told = found.empty() ? std::vector<Tracker>{} : owner_.trackers_;
            lock.unlock();
            for (const Tracker &tracker : told) {
                TraceEntry &entry = found.mapped().entry;
                // Queued work may still need the registration.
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

        Trackers &owner_;
        std::unordered_map<void *, Segment> all_;
        std::atomic<bool> has_any_ = false;
    };

    // The blocks of a resource's pool, and the chunks of a pool with an upstream.
    Segments blocks{*this}, chunks{*this};

    void attach(Tracker tracker) {
        const std::lock_guard lock(mutex_);
        trackers_.push_back(std::move(tracker));
    }

  private:
    std::mutex mutex_;
    int32_t count_ = 0;
    std::vector<Tracker> trackers_;
};

// Never destroyed, since segments can be freed at any point during exit.
inline Trackers &trackers = *new Trackers;

} // namespace pageloom
