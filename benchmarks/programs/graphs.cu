// Threads that allocate on their per-thread streams, in and between the launches of a graph that
// allocates too. For any_program.py. With --keep, the release threshold of the driver's pool is raised.

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

constexpr unsigned THREADS = 4, ROUNDS = 400;

void check(cudaError_t code) {
    if (code != cudaSuccess) {
        fprintf(stderr, "%s\n", cudaGetErrorName(code));
        _Exit(1);
    }
}

__global__ void scramble(unsigned *words, unsigned seed) {
    const unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
    words[at] = (at + seed) * 2654435761u;
}

__global__ void add(const unsigned *words, unsigned *sum) {
    const unsigned word = __reduce_add_sync(~0u, words[blockIdx.x * blockDim.x + threadIdx.x] >> 7);
    if (threadIdx.x % 32 == 0) {
        atomicAdd(sum, word);
    }
}

void use_a_block(unsigned kib, unsigned seed, unsigned *sum) {
    unsigned *words;
    check(cudaMallocAsync(&words, size_t{kib} << 10, nullptr));
    scramble<<<kib, 256>>>(words, seed);
    add<<<kib, 256>>>(words, sum);
    check(cudaFreeAsync(words, nullptr));
}

void work(unsigned number, unsigned *result) {
    unsigned *sum;
    check(cudaMallocAsync(&sum, sizeof *sum, nullptr));
    check(cudaMemsetAsync(sum, 0, sizeof *sum));

    cudaGraph_t graph;
    cudaGraphExec_t launchable;
    check(cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeThreadLocal));
    use_a_block(8 << 10, number, sum);
    check(cudaStreamEndCapture(cudaStreamPerThread, &graph));
    check(cudaGraphInstantiate(&launchable, graph));

    for (unsigned round = 0; round < ROUNDS; ++round) {
        use_a_block(1 + (round * 7919 + number * 104729) % (64 << 10), round, sum);
        check(cudaGraphLaunch(launchable, nullptr));
        if (round % 8 == 0) {
            check(cudaStreamSynchronize(nullptr));
        }
    }
    check(cudaMemcpy(result, sum, sizeof *sum, cudaMemcpyDeviceToHost));
    check(cudaFree(sum));
}

int main(int count, char **) {
    check(cudaSetDevice(0));
    if (count > 1) {
        cudaMemPool_t pool;
        uint64_t most = UINT64_MAX;
        check(cudaDeviceGetDefaultMemPool(&pool, 0));
        check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &most));
    }
    const auto start = std::chrono::steady_clock::now();
    unsigned results[THREADS], checksum = 0;
    std::vector<std::thread> threads;
    for (unsigned number = 0; number < THREADS; ++number) {
        threads.emplace_back(work, number, &results[number]);
    }
    for (unsigned number = 0; number < THREADS; ++number) {
        threads[number].join();
        checksum = checksum * 31 + results[number];
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    printf("{\"result\": %u, \"seconds\": %.3f}\n", checksum, seconds.count());
}
