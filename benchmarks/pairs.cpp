// Times PyTorch's current allocator through its C++ interface, for pattern_runner.py.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <array>
#include <barrier>
#include <chrono>
#include <random>
#include <thread>
#include <vector>

// Each thread has a stream, and replaces one of 16 blocks at random, again and again. The result is
// the time that a thread takes for an allocation and a free, after as long a run to warm up.
extern "C" double nanoseconds_a_pair(int thread_count, int least_bytes, int most_bytes) {
    constexpr int ROUNDS = 10, PAIRS = 4096;
    std::barrier gate(thread_count + 1);
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < thread_count; ++thread) {
        threads.emplace_back([&, thread] {
            c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool());
            std::array<c10::DataPtr, 16> blocks;
            std::mt19937 dice(thread);
            std::vector<std::pair<size_t, size_t>> requests(PAIRS);
            for (auto &[slot, size] : requests) {
                slot = dice() % blocks.size();
                size = std::uniform_int_distribution(least_bytes, most_bytes)(dice);
            }
            for (int round = 1; round <= 2 * ROUNDS; ++round) {
                for (const auto &[slot, size] : requests) {
                    blocks[slot] = c10::cuda::CUDACachingAllocator::get()->allocate(size);
                }
                if (round % ROUNDS == 0) {
                    gate.arrive_and_wait();
                }
            }
        });
    }
    gate.arrive_and_wait();
    const auto start = std::chrono::steady_clock::now();
    gate.arrive_and_wait();
    const std::chrono::duration<double, std::nano> taken = std::chrono::steady_clock::now() - start;
    return taken.count() / (ROUNDS * PAIRS);
}
