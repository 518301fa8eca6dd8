// PyTorch's statistics. "Allocated" counts only PyTorch's tensors. "Reserved" counts all that Pageloom
// holds, since other frameworks use the same pages.

#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <thread>

#include "common.hpp"

namespace pageloom {

// Each allocation and free holds this lock for a few additions. It costs one atomic exchange, while a
// std::mutex costs two exchanges and two function calls.
class SpinLock {
  public:
    void lock() {
        for (int delay = FIRST_DELAY; is_held_.exchange(true, std::memory_order_acquire);) {
            if (delay > LAST_DELAY) {
                std::this_thread::yield();
                continue;
            }
            for (int turn = 0; turn < delay; ++turn) {
                std::atomic_signal_fence(std::memory_order_seq_cst);
            }
            delay *= 2;
        }
    }

    void unlock() { is_held_.store(false, std::memory_order_release); }

  private:
    // The delays are iterations of an empty loop. A waiter backs off for microseconds, so that the counts
    // stay in one core's cache for a while. After the last delay the waiter yields, since the holder has
    // probably been preempted.
    static constexpr int FIRST_DELAY = 1 << 12, LAST_DELAY = 1 << 18;

    std::atomic<bool> is_held_ = false;
};

// Sets a statistic that is only sampled to its current value, `now`.
inline void follow(c10::CachingAllocator::Stat &stat, int64_t now) {
    now > stat.current ? stat.increase(now - stat.current) : stat.decrease(stat.current - now);
}

class Counts {
  public:
    using DeviceStats = c10::CachingDeviceAllocator::DeviceStats;
    using Stat = c10::CachingAllocator::Stat;

    void allocated(size_t size) { change<&Stat::increase>(size); }
    void freed(size_t size) { change<&Stat::decrease>(size); }

    void ran_out() {
        const std::lock_guard lock(mutex_);
        ++stats_.num_ooms;
    }

    void emptied() {
        const std::lock_guard lock(mutex_);
        ++stats_.num_sync_all_streams;
    }

    DeviceStats read(const pageloom_stats &now) {
        const std::lock_guard lock(mutex_);
        DeviceStats all = stats_;
        all.active = all.allocation;
        all.active_bytes = all.allocated_bytes;
        all.active_bytes[ALL].increase(now.deferred_bytes);
        peak_page_count_ = std::max(peak_page_count_, now.page_count);
        all.reserved_bytes[ALL] = stat(now.held_bytes, now.peak_held_bytes, start_.held_bytes,
                                       now.created_bytes - start_.created_bytes);
        all.segment[ALL] = stat(now.page_count, peak_page_count_, start_.page_count,
                                now.created_count - start_.created_count);
        split(all.reserved_bytes, small_bytes_, large_bytes_peak_, now.held_small_bytes);
        split(all.segment, small_pages_, large_pages_peak_, now.held_small_bytes / SMALL_PAGE);
        all.num_alloc_retries = now.retry_count - start_.retry_count;
        all.num_sync_all_streams += all.num_alloc_retries;
        all.num_device_alloc = all.segment[ALL].allocated;
        all.num_device_free = all.segment[ALL].freed;
        all.max_split_size = -1;
        spill_ = {now.spilled_bytes, now.peak_spilled_bytes, now.spill_count - start_.spill_count};
        return all;
    }

    // The spilled bytes, their peak and their count, as of the last `read`.
    void copy_spill_figures(uint64_t *figures) {
        const std::lock_guard lock(mutex_);
        std::copy(spill_.begin(), spill_.end(), figures);
    }

    void reset_accumulated(const pageloom_stats &now) {
        const std::lock_guard lock(mutex_);
        for_each(&Stat::reset_accumulated);
        stats_.num_ooms = stats_.num_sync_all_streams = 0;
        small_bytes_.reset_accumulated();
        small_pages_.reset_accumulated();
        start_ = now;
    }

    void reset_peaks() {
        const std::lock_guard lock(mutex_);
        for_each(&Stat::reset_peak);
        peak_page_count_ = large_bytes_peak_ = large_pages_peak_ = 0;
        small_bytes_.reset_peak();
        small_pages_.reset_peak();
    }

  private:
    enum { ALL, SMALL, LARGE };

    static constexpr int64_t SMALL_PAGE = 2 << 20;

    // Divides `pools[ALL]` into PyTorch's small and large pools. The small pool is sampled only when the
    // statistics are read, which is enough because it seldom changes.
    static void split(auto &pools, Stat &small, int64_t &large_peak, int64_t small_now) {
        follow(small, small_now);
        const Stat &all = pools[ALL];
        large_peak = std::max({large_peak, all.current - small_now, all.peak - small.peak});
        pools[SMALL] = small;
        pools[LARGE] = {all.current - small_now, large_peak, all.allocated - small.allocated,
                        all.freed - small.freed};
    }

    static Stat stat(int64_t current, int64_t peak, int64_t at_start, int64_t gained) {
        return {current, peak, gained, at_start + gained - current};
    }

    template <void (Stat::*by)(size_t)> void change(size_t size) {
        const std::lock_guard lock(mutex_);
        for (const int pool : {ALL, size <= 1 << 20 ? SMALL : LARGE}) {
            (stats_.allocation[pool].*by)(1);
            (stats_.allocated_bytes[pool].*by)(rounded(size));
            (stats_.requested_bytes[pool].*by)(size);
        }
    }

    void for_each(void (Stat::*action)()) {
        for (auto *pools : {&stats_.allocation, &stats_.allocated_bytes, &stats_.requested_bytes}) {
            for (Stat &each : *pools) {
                (each.*action)();
            }
        }
    }

    SpinLock mutex_;
    DeviceStats stats_;
    // Pageloom's figures when the totals were last reset.
    pageloom_stats start_{};
    // The highest page count that `read` has seen.
    uint64_t peak_page_count_ = 0;
    Stat small_bytes_, small_pages_;
    int64_t large_bytes_peak_ = 0, large_pages_peak_ = 0;
    std::array<uint64_t, 3> spill_{};
};

} // namespace pageloom
