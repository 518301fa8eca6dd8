// The blocks whose addresses a captured graph may hold. Which ones it does hold, only its kernels
// know, so all count that were live when its capture ended.

#pragma once

#include <c10/core/Allocator.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "common.hpp"

namespace pageloom {

class Captured {
  public:
    void add(c10::MempoolId_t graph_pool, const std::vector<Extent> &extents) {
        const std::lock_guard lock(mutex_);
        for (const Extent &extent : extents) {
            for (const pageloom_block &block : extent.blocks) {
                auto &pools = pools_[block.ptr];
                if (std::find(pools.begin(), pools.end(), graph_pool) == pools.end()) {
                    pools.push_back(graph_pool);
                }
            }
        }
        has_any_ = !pools_.empty();
    }

    void freeing(void *ptr) {
        if (has_any_) {
            const std::lock_guard lock(mutex_);
            pools_.erase(ptr);
            has_any_ = !pools_.empty();
        }
    }

    std::vector<c10::MempoolId_t> graph_pools_of(void *ptr) {
        const std::lock_guard lock(mutex_);
        return pools_.count(ptr) == 0 ? std::vector<c10::MempoolId_t>{} : pools_[ptr];
    }

  private:
    std::mutex mutex_;
    std::unordered_map<void *, std::vector<c10::MempoolId_t>> pools_;
    std::atomic<bool> has_any_ = false;
};

} // namespace pageloom
