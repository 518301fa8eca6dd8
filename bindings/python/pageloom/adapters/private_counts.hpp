// The reserved bytes of each of PyTorch's private pools on one device, for its statistics.

#pragma once

#include <map>
#include <mutex>

#include "counts.hpp"
#include "pools.hpp"

namespace pageloom {

class PrivateCounts {
  public:
    using Stat = c10::CachingAllocator::Stat;

    // A pool is listed for as long as it has memory. All of that memory counts as PyTorch's large pool.
    template <typename DeviceStats> void add_to(DeviceStats &stats, int device, Pools &pools) {
        if constexpr (requires { stats.reserved_bytes_by_private_pools; }) {
            std::map<c10::MempoolId_t, int64_t> now;
            for (const auto &[pool, held] : pools.have_been_used() ? held_bytes(device) : Held{}) {
                if (const c10::MempoolId_t id = pools.id_of(pool); id != c10::MempoolId_t{}) {
                    now[id] += held;
                }
            }
            const std::lock_guard lock(mutex_);
            std::erase_if(seen_, [&](const auto &each) { return now.count(each.first) == 0; });
            for (const auto &[id, held] : now) {
                follow(seen_[id], held);
                stats.reserved_bytes_by_private_pools[id] = {seen_[id], Stat{}, seen_[id]};
            }
        }
    }

    void for_each(void (Stat::*action)()) {
        const std::lock_guard lock(mutex_);
        for (auto &[id, stat] : seen_) {
            (stat.*action)();
        }
    }

  private:
    using Held = std::map<pageloom_pool, int64_t>;

    static Held held_bytes(int device) {
        Held all;
        const auto add = [](void *context, const pageloom_usage *each) noexcept {
            (*static_cast<Held *>(context))[each->pool] = each->held_bytes;
        };
        check(pageloom_walk_pools(device, add, &all));
        return all;
    }

    std::mutex mutex_;
    std::map<c10::MempoolId_t, Stat> seen_;
};

} // namespace pageloom
