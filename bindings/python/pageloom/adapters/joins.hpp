// PyTorch's setting graph_capture_record_stream_reuse. In a capture, a freed block that other streams have
// used is reused once its own stream has waited for them.
//
// No event can be asked about during a capture, so this follows the edges of the graph instead. It keeps
// the recorded streams and the free from Pageloom until the streams have joined, or the capture has ended.

#pragma once

#include <c10/cuda/CUDAStream.h>

#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "common.hpp"
#include "pools.hpp"
#include "release.hpp"

namespace pageloom {

class Joins {
  public:
    bool is_empty() const { return is_empty_; }

    void allocated(void *ptr, cudaStream_t stream) {
        std::vector<cudaGraphNode_t> ends;
        if (c10::cuda::CUDACachingAllocator::CUDAAllocatorConfig::graph_capture_record_stream_reuse()) {
            if (const auto id = release::capture_ends(stream, ends)) {
                const std::lock_guard lock(mutex_);
                captured_[{id, stream}].live[ptr];
                is_empty_ = false;
            }
        }
    }

    // Notes that the block at `ptr` is used on `stream`, and says whether it is one of a capture.
    bool records(void *ptr, c10::cuda::CUDAStream stream) {
        return with_live_block(ptr, [&](const Key &, Captured &, Block &block) {
            block.users.push_back(stream);
            return true;
        });
    }

    // Says whether the free of the block at `ptr` must wait for `take_joined`.
    bool keeps(void *ptr) {
        return with_live_block(ptr, [&](const Key &key, Captured &captured, Block &live) {
            Block block = std::move(live);
            captured.live.erase(ptr);
            const auto is_in_the_capture = [&](cudaStream_t user) {
                return release::capture_ends(user, block.last_uses) == key.first;
            };
            if (block.users.empty() || !std::ranges::all_of(block.users, is_in_the_capture)) {
                hand_over(ptr, block);
                return false;
            }
            captured.freed[ptr] = std::move(block);
            return true;
        });
    }

    // The kept blocks that can be freed now: those of `stream` that have joined, and all whose capture
    // has ended.
    std::vector<void *> take_joined(cudaStream_t stream) {
        const std::lock_guard lock(mutex_);
        std::vector<void *> joined;
        for (auto each = captured_.begin(); each != captured_.end();) {
            auto &[key, captured] = *each;
            std::vector<cudaGraphNode_t> ends;
            const bool has_ended = release::capture_ends(key.second, ends) != key.first;
            if (!has_ended && key.second == stream && !captured.freed.empty()) {
                captured.reach(std::move(ends));
            }
            std::erase_if(captured.freed, [&](const auto &entry) {
                const auto is_reached = [&](cudaGraphNode_t node) { return each->second.reached.contains(node); };
                if (has_ended) {
                    hand_over(entry.first, entry.second);
                } else if (!std::ranges::all_of(entry.second.last_uses, is_reached)) {
                    return false;
                }
                joined.push_back(entry.first);
                return true;
            });
            if (!has_ended) {
                ++each;
                continue;
            }
            for (const auto &[ptr, block] : captured.live) {
                hand_over(ptr, block);
            }
            each = captured_.erase(each);
        }
        is_empty_ = captured_.empty();
        return joined;
    }

  private:
    // A capture's id, and one of its streams.
    using Key = std::pair<unsigned long long, cudaStream_t>;

    struct Block {
        std::vector<c10::cuda::CUDAStream> users;
        // The users' last nodes at the free.
        std::vector<cudaGraphNode_t> last_uses;
    };

    // The blocks of one stream in one capture.
    struct Captured {
        std::map<void *, Block> live, freed;
        // The nodes that the stream's next work comes after.
        std::set<cudaGraphNode_t> reached;

        void reach(std::vector<cudaGraphNode_t> nodes) {
            while (!nodes.empty()) {
                const cudaGraphNode_t node = nodes.back();
                nodes.pop_back();
                if (reached.insert(node).second) {
                    std::ranges::copy(release::dependencies_of(node), std::back_inserter(nodes));
                }
            }
        }
    };

    // Tells Pageloom of the block's recorded streams. The status is ignored, since this can run in a free.
    static void hand_over(void *ptr, const Block &block) {
        for (const c10::cuda::CUDAStream &user : block.users) {
            pageloom_record_stream(ptr, user.device_index(), user.stream(),
                                   flags_of(user) & ~PAGELOOM_TRANSIENT_STREAM);
        }
    }

    bool with_live_block(void *ptr, const auto &action) {
        if (!is_empty_) {
            const std::lock_guard lock(mutex_);
            for (auto &[key, captured] : captured_) {
                if (const auto found = captured.live.find(ptr); found != captured.live.end()) {
                    return action(key, captured, found->second);
                }
            }
        }
        return false;
    }

    std::mutex mutex_;
    std::map<Key, Captured> captured_;
    std::atomic<bool> is_empty_ = true;
};

} // namespace pageloom
