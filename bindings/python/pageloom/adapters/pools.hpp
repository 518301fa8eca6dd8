// PyTorch's private pools of one device, and which allocations go to them.

#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "common.hpp"
#include "release.hpp"
#include "upstream.hpp"

namespace pageloom {

// PyTorch never destroys its own streams, whose ids are 0 or odd. Any other stream has its pointer as its
// id: an external stream, a green context's or a conditional node's. A tensor may outlive such a stream.
inline uint32_t flags_of(c10::cuda::CUDAStream stream) {
    return stream.id() == 0 || stream.id() % 2 != 0 ? PAGELOOM_LASTING_STREAM
                                                    : PAGELOOM_TRANSIENT_STREAM;
}

inline cudaStreamCaptureStatus capture_status(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    if (cudaStreamIsCapturing(stream, &status) != cudaSuccess) {
        (void)cudaGetLastError();
    }
    return status;
}

inline bool is_capturing(cudaStream_t stream) {
    return capture_status(stream) != cudaStreamCaptureStatusNone;
}

struct Route {
    c10::MempoolId_t id{};
    pageloom_pool pool = PAGELOOM_ALLOCATOR;
    // Whether blocks that are freed during a capture are deferred until this pool is destroyed. It is
    // false for a pool with the user's allocator: servers enter such a pool in the middle of a capture,
    // and never destroy it.
    bool is_keeper = false;
    // Whether the pool is a resource from pageloom.torch.mem_pool. Each of its blocks is a segment for
    // NCCL.
    bool is_bound = false;
    // Whether it sleeps with a tag.
    bool can_sleep = false;
};

class Pools {
  public:
    using Filter = std::function<bool(cudaStream_t)>;

    // The stream of a guessed capture, in a release of PyTorch that does not call markCaptureBegin.
    using Capture = std::optional<c10::cuda::CUDAStream>;

    // The captures in progress, on all devices.
    static inline std::atomic<int> capture_count = 0;

    // Whether a new pool with no allocator of its own, such as a graph's, takes its memory from
    // cudaMalloc.
    static inline std::atomic<bool> are_plain = false;

    // Adds a user to the pool `id`, and creates the pool at its first use. A new pool takes its memory
    // from `allocator`, unless that is null.
    Route retain(c10::DeviceIndex device, c10::MempoolId_t id, Upstream::Allocator allocator) {
        const std::lock_guard lock(mutex_);
        if (pools_.count(id) == 0) {
            Pool made{{id, PAGELOOM_ALLOCATOR, allocator == nullptr}};
            if (allocator != nullptr || (are_plain && !is_under_a_tag())) {
                made.upstream = new Upstream{std::move(allocator), device, id};
                made.route.pool = made.upstream->create_pool(true);
            } else {
                check(pageloom_pool_create(PAGELOOM_POOL_FIXED, device, &made.route.pool));
                made.route.can_sleep = is_under_a_tag();
            }
            pools_[id] = made;
            ids_[made.route.pool] = id;
        }
        ++pools_[id].use_count;
        return pools_[id].route;
    }

    // Gives each block of the pool `id` a segment to itself. The pool has no blocks yet.
    void stop_splitting(c10::DeviceIndex device, c10::MempoolId_t id) {
        std::unique_lock lock(mutex_);
        Pool &pool = at(id);
        pool.upstream = pool.upstream != nullptr ? pool.upstream : new Upstream{nullptr, device, id};
        const pageloom_pool unused = std::exchange(pool.route.pool, pool.upstream->create_pool(false));
        pool.route.can_sleep = false;
        ids_[pool.route.pool] = id;
        lock.unlock();
        check(pageloom_pool_destroy(unused));
    }

    void set_lending(c10::MempoolId_t id, bool lends) {
        const std::lock_guard lock(mutex_);
        // Every MemPool's destructor turns lending off, so an unknown `id` is no error then.
        if (lends && at(id).route.can_sleep) {
            TORCH_WARN("Pageloom: use_on_oom has no effect on a MemPool that sleeps with a tag, since a "
                       "tensor that borrowed from the pool would sleep too");
        } else if (lends || pools_.count(id) != 0) {
            at(id).lends = lends;
        }
    }

    // The pools whose free blocks serve an ordinary request that has run out of memory.
    std::vector<Route> lenders() {
        const std::lock_guard lock(mutex_);
        std::vector<Route> routes;
        for (const auto &[id, pool] : pools_) {
            if (pool.lends) {
                routes.push_back(pool.route);
            }
        }
        return routes;
    }

    // Makes `id`, which has no blocks yet, refer to `pool`. The caller keeps `pool` alive.
    void bind(c10::MempoolId_t id, pageloom_pool pool) {
        std::unique_lock lock(mutex_);
        const pageloom_pool unused = at(id).route.pool;
        at(id).route = {id, pool, false, true};
        ids_[pool] = id;
        lock.unlock();
        check(pageloom_pool_destroy(unused));
    }

    void release(c10::MempoolId_t id) {
        std::unique_lock lock(mutex_);
        const Pool pool = at(id);
        if (--at(id).use_count == 0) {
            pools_.erase(id);
            lock.unlock();
            // The status is ignored: graphs are also destroyed during exit, when this call fails
            // harmlessly.
            if (!pool.route.is_bound) {
                pageloom_pool_destroy(pool.route.pool);
            }
        }
    }

    void begin(int device, c10::MempoolId_t id, Filter filter, Capture capture) {
        end_failed_captures();
        const Route route = retain(device, id, nullptr);
        if (capture) {
            begin_capture(device);
        }
        const std::lock_guard lock(mutex_);
        routes_.insert(routes_.begin(), {route, std::move(filter), capture, std::this_thread::get_id()});
        has_routes_ = true;
    }

    // Lets a request that would fail take the idle memory of a pool that has never served a graph. A pool
    // that lends its blocks keeps its memory for that.
    void note_use(c10::MempoolId_t id, bool is_for_a_graph) {
        std::unique_lock lock(mutex_);
        at(id).has_had_a_graph |= is_for_a_graph;
        const Pool pool = at(id);
        lock.unlock();
        if (!pool.route.is_bound) {
            check(pageloom_pool_set_has_graphs(pool.route.pool, pool.has_had_a_graph || pool.lends));
        }
    }

    void end(c10::MempoolId_t id) {
        const std::lock_guard lock(mutex_);
        const auto is_it = [&](const Routing &each) { return each.route.id == id; };
        const auto found = std::find_if(routes_.begin(), routes_.end(), is_it);
        TORCH_CHECK(found != routes_.end() || failed_.erase(id) != 0,
                    "endAllocateToPool: not currently recording to mempool_id");
        if (found != routes_.end()) {
            end(found);
        }
    }

    void mark_begin(int device) {
        begin_capture(device);
        const std::lock_guard lock(mutex_);
        ++mark_count_;
    }

    void mark_end(int device) {
        const std::lock_guard lock(mutex_);
        // A graph's destructor calls this even if mark_begin has failed.
        if (mark_count_ != 0) {
            --mark_count_;
            end_capture(device);
        }
    }

    // Before 2.13, PyTorch does not report the end of a capture that has failed. Only the thread that
    // began a capture checks it. Another thread cannot tell a failed capture from one that is about to
    // start or to be ended.
    void end_failed_captures() {
        const auto has_failed = [](const Routing &each) {
            return each.capture && each.thread == std::this_thread::get_id() &&
                   flags_of(*each.capture) == PAGELOOM_LASTING_STREAM &&
                   !is_capturing(*each.capture);
        };
        if (!release::MARKS_CAPTURES && capture_count != 0) {
            const std::lock_guard lock(mutex_);
            if (const auto found = std::ranges::find_if(routes_, has_failed); found != routes_.end()) {
                failed_.insert(found->route.id);
                end(found);
            }
        }
    }

    // Where an allocation on `stream` goes.
    Route route(cudaStream_t stream) {
        end_failed_captures();
        return first_route(stream, false);
    }

    pageloom_pool graph_pool(cudaStream_t stream) { return first_route(stream, true).pool; }

    pageloom_pool find(c10::MempoolId_t id) {
        const std::lock_guard lock(mutex_);
        return at(id).route.pool;
    }

    int use_count(c10::MempoolId_t id) {
        const std::lock_guard lock(mutex_);
        return pools_.count(id) == 0 ? 0 : pools_[id].use_count;
    }

    bool is_bound(c10::MempoolId_t id) {
        const std::lock_guard lock(mutex_);
        return pools_.count(id) != 0 && pools_[id].route.is_bound;
    }

    // Whether `id` was a pool of this device, and its last user has released it.
    bool was_destroyed(c10::MempoolId_t id) {
        const std::lock_guard lock(mutex_);
        // Search from the newest pool, since a job may have created one for each of its steps.
        const auto is_it = [&](const auto &each) { return each.second == id; };
        return pools_.count(id) == 0 && std::any_of(ids_.rbegin(), ids_.rend(), is_it);
    }

    bool have_been_used() {
        const std::lock_guard lock(mutex_);
        return !ids_.empty();
    }

    c10::MempoolId_t id_of(pageloom_pool pool) {
        const std::lock_guard lock(mutex_);
        return ids_.count(pool) == 0 ? c10::MempoolId_t{} : ids_[pool];
    }

  private:
    struct Pool {
        Route route;
        int use_count = 0;
        Upstream *upstream = nullptr;
        bool lends = false;
        bool has_had_a_graph = false;
    };

    struct Routing {
        Route route;
        Filter filter;
        Capture capture;
        std::thread::id thread;
    };

    static void begin_capture(int device) {
        check(pageloom_begin_capture(device));
        ++capture_count;
    }

    static void end_capture(int device) {
        --capture_count;
        check(pageloom_end_capture(device));
    }

    void end(std::vector<Routing>::iterator routing) {
        const Capture capture = routing->capture;
        routes_.erase(routing);
        has_routes_ = !routes_.empty();
        if (capture) {
            end_capture(capture->device_index());
        }
    }

    // Whether a new pool should sleep with a tag. Such a pool must use Pageloom's pages, not cudaMalloc.
    static bool is_under_a_tag() {
        uint32_t flags = 0;
        check(pageloom_tag_flags(&flags));
        return (flags & PAGELOOM_WITH_FIXED_POOLS) != 0;
    }

    Pool &at(c10::MempoolId_t id) {
        TORCH_CHECK(pools_.count(id) != 0, "there is no pool (", id.first, ", ", id.second, ")");
        return pools_[id];
    }

    Route first_route(cudaStream_t stream, bool must_be_a_keeper) {
        if (has_routes_) {
            const std::lock_guard lock(mutex_);
            for (const auto &[route, filter, capture, thread] : routes_) {
                if ((route.is_keeper || !must_be_a_keeper) && filter(stream)) {
                    return route;
                }
            }
        }
        return {};
    }

    std::mutex mutex_;
    std::map<c10::MempoolId_t, Pool> pools_;
    // Includes released pools, whose blocks may still be live.
    std::map<pageloom_pool, c10::MempoolId_t> ids_;
    std::set<c10::MempoolId_t> failed_;
    int mark_count_ = 0;
    // The newest comes first.
    std::vector<Routing> routes_;
    std::atomic<bool> has_routes_ = false;
};

} // namespace pageloom
