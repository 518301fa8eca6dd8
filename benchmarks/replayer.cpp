// Times an allocator on the events of compare.py: `replayer ALLOCATOR LIVE_BYTES TASK < EVENTS`.
//
// Each input line is a slot, a stream's number, a size, and 1 for an allocation or 0 for a free. The
// output is one JSON object. The task `passes` replays with no cap, `cap` finds the tightest cap that
// completes, `target` does so from the one that Pageloom aims for, and `hard` replays with no cap and
// then finds the tightest for one pass.

#include <c10/cuda/CUDACachingAllocator.h>
#include <cuda_runtime_api.h>
#include <pageloom.h>

#ifdef WITH_RMM
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#endif

#include <chrono>
#include <cstdint>
#include <iostream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using Clock = std::chrono::steady_clock;

constexpr int PASSES = 8, HARD_PASSES = 5;
constexpr double CAPS[] = {1.01, 1.02, 1.05, 1.1, 1.2, 1.4};

void must(cudaError_t status) {
    if (status != cudaSuccess) {
        (void)cudaGetLastError();
        throw std::runtime_error(cudaGetErrorString(status));
    }
}

std::pair<size_t, size_t> free_and_total() {
    size_t free, total;
    must(cudaMemGetInfo(&free, &total));
    return {free, total};
}

// Each allocator starts empty, under a cap, and gives everything back when it ends.

struct Pageloom {
    explicit Pageloom(size_t cap) {
        check(pageloom_set_cap(0, cap) == PAGELOOM_OK && pageloom_reset_peaks(0) == PAGELOOM_OK);
    }
    ~Pageloom() { pageloom_trim(0); }
    void *allocate(size_t size, cudaStream_t stream) {
        void *block = pageloom_malloc(size, 0, stream);
        check(block != nullptr);
        return block;
    }
    void free(void *block, size_t size, cudaStream_t stream) { pageloom_free(block, size, 0, stream); }
    size_t peak_held() {
        pageloom_stats stats;
        check(pageloom_get_stats(PAGELOOM_ALLOCATOR, 0, &stats, sizeof stats) == PAGELOOM_OK);
        return stats.peak_held_bytes;
    }
    static void check(bool has_worked) {
        if (!has_worked) {
            throw std::runtime_error(pageloom_last_error());
        }
    }
};

struct Torch {
    explicit Torch(size_t cap) {
        caching::init(1);
        caching::resetPeakStats(0);
        caching::setMemoryFraction(double(cap) / double(free_and_total().second), 0);
    }
    ~Torch() { caching::emptyCache(); }
    void *allocate(size_t size, cudaStream_t stream) { return caching::raw_alloc_with_stream(size, stream); }
    void free(void *block, size_t, cudaStream_t) { caching::raw_delete(block); }
    size_t peak_held() { return caching::getDeviceStats(0).reserved_bytes[0].peak; }
};

struct Async {
    cudaMemPool_t pool;

    explicit Async(size_t cap) {
        cudaMemPoolProps properties{};
        properties.allocType = cudaMemAllocationTypePinned;
        properties.location = {cudaMemLocationTypeDevice, 0};
        // It grows by 32 MiB at a time.
        properties.maxSize = cap >> 25 << 25;
        must(cudaMemPoolCreate(&pool, &properties));
        // By default it gives its memory back at each synchronisation, which no framework allows.
        uint64_t never = UINT64_MAX;
        must(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &never));
    }
    ~Async() { cudaMemPoolDestroy(pool); }
    void *allocate(size_t size, cudaStream_t stream) {
        void *block;
        must(cudaMallocFromPoolAsync(&block, size, pool, stream));
        return block;
    }
    void free(void *block, size_t, cudaStream_t stream) { must(cudaFreeAsync(block, stream)); }
    size_t peak_held() {
        uint64_t bytes;
        must(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &bytes));
        return bytes;
    }
};

#ifdef WITH_RMM
// With no cap it grows as it needs to. Under one it takes all at once, which suits it best.
struct Rmm {
    rmm::mr::pool_memory_resource pool;

    explicit Rmm(size_t cap) : pool(make(cap / 256 * 256, cap == free_and_total().second)) {}
    static rmm::mr::pool_memory_resource make(size_t cap, bool is_whole_device) {
        using Pool = rmm::mr::pool_memory_resource;
        return is_whole_device ? Pool(rmm::mr::cuda_memory_resource{}, 0)
                               : Pool(rmm::mr::cuda_memory_resource{}, cap, cap);
    }
    void *allocate(size_t size, cudaStream_t stream) { return pool.allocate(stream, size, 256); }
    void free(void *block, size_t size, cudaStream_t stream) { pool.deallocate(stream, block, size, 256); }
    size_t peak_held() { return pool.pool_size(); }
};
#endif

struct Event {
    uint32_t slot, stream;
    uint64_t size : 63, is_allocation : 1;
};

std::vector<Event> read_events() {
    std::vector<Event> events;
    for (uint64_t slot, stream, size, kind; std::cin >> slot >> stream >> size >> kind;) {
        events.push_back({uint32_t(slot), uint32_t(stream), size, kind});
    }
    return events;
}

// One replay of the events, with streams and blocks of its own.
class Player {
  public:
    explicit Player(const std::vector<Event> &events) : events_(events) {
        for (const Event &event : events) {
            blocks_.resize(std::max<size_t>(blocks_.size(), event.slot + 1));
            if (event.stream == streams_.size()) {
                must(cudaStreamCreateWithFlags(&streams_.emplace_back(), cudaStreamNonBlocking));
            }
        }
    }

    // Returns its seconds. If it throws, it has freed every block.
    template <class Allocator> double pass(Allocator &allocator) {
        const auto start = Clock::now();
        const Event *event = events_.data();
        try {
            for (; event != events_.data() + events_.size(); ++event) {
                if (event->is_allocation) {
                    blocks_[event->slot] = allocator.allocate(event->size, streams_[event->stream]);
                } else {
                    free(allocator, *event);
                }
            }
        } catch (const std::exception &) {
            for (; event != events_.data() + events_.size(); ++event) {
                if (!event->is_allocation && blocks_[event->slot] != nullptr) {
                    free(allocator, *event);
                }
            }
            must(cudaDeviceSynchronize());
            throw;
        }
        return std::chrono::duration<double>(Clock::now() - start).count();
    }

  private:
    template <class Allocator> void free(Allocator &allocator, const Event &event) {
        allocator.free(std::exchange(blocks_[event.slot], nullptr), event.size, streams_[event.stream]);
    }

    const std::vector<Event> &events_;
    std::vector<cudaStream_t> streams_;
    std::vector<void *> blocks_;
};

template <class Allocator> void print_passes(Allocator &allocator, Player &player, int count) {
    std::string seconds;
    const int64_t free = free_and_total().first;
    for (int pass = 0; pass < count; ++pass) {
        seconds += (pass == 0 ? "" : ", ") + std::to_string(player.pass(allocator) * 1e3) + "e-3";
        must(cudaDeviceSynchronize());
    }
    std::cout << "\"seconds\": [" << seconds << "], \"held\": " << allocator.peak_held()
              << ", \"taken\": " << free - int64_t(free_and_total().first);
}

// Also times `passes` more under that cap.
template <class Allocator> void tightest_cap(Player &player, size_t live, double least, int passes) {
    for (const double ratio : CAPS) {
        if (ratio < least) {
            continue;
        }
        try {
            Allocator allocator(ratio * live);
            player.pass(allocator);
            must(cudaDeviceSynchronize());
            if (allocator.peak_held() <= ratio * live) {
                if (passes > 0) {
                    print_passes(allocator, player, passes);
                }
                std::cout << ", \"cap\": " << ratio;
                return;
            }
        } catch (const std::exception &) {
            // The next cap is looser.
        }
    }
}

template <class Allocator> void run(size_t live, const std::string &task) {
    const std::vector<Event> events = read_events();
    Player player(events);
    std::cout << '{';
    if (task == "cap" || task == "target") {
        tightest_cap<Allocator>(player, live, task == "target" && live <= 8ul << 30 ? 1.05 : 1.01, 3);
    } else if (task == "hard") {
        {
            Allocator allocator(free_and_total().second);
            print_passes(allocator, player, HARD_PASSES);
        }
        tightest_cap<Allocator>(player, live, 1.02, 0);
    } else {
        Allocator allocator(free_and_total().second);
        print_passes(allocator, player, PASSES);
    }
    std::cout << '}' << std::endl;
}

} // namespace

int main(int argc, char **argv) {
    const std::string name = argc == 4 ? argv[1] : "";
    void (*chosen)(size_t, const std::string &) = name == "pageloom" ? run<Pageloom>
                                                  : name == "torch"  ? run<Torch>
                                                  : name == "async"  ? run<Async>
#ifdef WITH_RMM
                                                  : name == "rmm" ? run<Rmm>
#endif
                                                                  : nullptr;
    if (chosen == nullptr) {
        std::cerr << "usage: replayer pageloom|torch|async|rmm LIVE_BYTES TASK < EVENTS\n";
        return 2;
    }
    must(cudaSetDevice(0));
    chosen(std::stoull(argv[2]), argv[3]);
    // PyTorch's allocator is not made to be torn down outside Python.
    std::_Exit(0);
}
