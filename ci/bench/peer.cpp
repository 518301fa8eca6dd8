// Times a peer allocator on the events of compare.py: `peer torch|async PASSES`.
//
// Each input line is a slot, a stream's number, and a size, or -1 for a free. It prints the seconds
// of each pass, and then the peak of the bytes that the allocator held.

#include <c10/cuda/CUDACachingAllocator.h>
#include <cuda_runtime.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

void must(cudaError_t status) {
  if (status != cudaSuccess) {
    std::cerr << cudaGetErrorString(status) << '\n';
    std::_Exit(1);
  }
}

struct Event {
  size_t slot;
  cudaStream_t stream;
  int64_t size;
};

struct Torch {
  Torch() { caching::init(1); }
  void* allocate(size_t size, cudaStream_t stream) { return caching::raw_alloc_with_stream(size, stream); }
  void free(void* block, cudaStream_t) { caching::raw_delete(block); }
  uint64_t peak_held() { return caching::getDeviceStats(0).reserved_bytes[0].peak; }
};

struct Async {
  cudaMemPool_t pool;

  // By default the pool gives its memory back at each synchronisation, which no framework allows.
  Async() {
    uint64_t never = UINT64_MAX;
    must(cudaDeviceGetDefaultMemPool(&pool, 0));
    must(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &never));
  }
  void* allocate(size_t size, cudaStream_t stream) {
    void* block;
    must(cudaMallocAsync(&block, size, stream));
    return block;
  }
  void free(void* block, cudaStream_t stream) { must(cudaFreeAsync(block, stream)); }
  uint64_t peak_held() {
    uint64_t bytes;
    must(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &bytes));
    return bytes;
  }
};

std::vector<Event> read_events() {
  std::vector<Event> events;
  std::vector<cudaStream_t> streams;
  Event event;
  for (size_t number; std::cin >> event.slot >> number >> event.size; events.push_back(event)) {
    if (number == streams.size()) {
      must(cudaStreamCreateWithFlags(&streams.emplace_back(), cudaStreamNonBlocking));
    }
    event.stream = streams[number];
  }
  return events;
}

template <class Allocator>
void replay(const std::vector<Event>& events, int passes) {
  Allocator allocator;
  std::vector<void*> blocks(events.size());
  for (int pass = 0; pass < passes; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    for (const Event& event : events) {
      if (event.size < 0) {
        allocator.free(blocks[event.slot], event.stream);
      } else {
        blocks[event.slot] = allocator.allocate(event.size, event.stream);
      }
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    must(cudaDeviceSynchronize());
    std::cout << seconds.count() << '\n';
  }
  std::cout << allocator.peak_held() << std::endl;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: peer torch|async PASSES < EVENTS\n";
    return 2;
  }
  must(cudaSetDevice(0));
  (std::string(argv[1]) == "torch" ? replay<Torch> : replay<Async>)(read_events(), std::stoi(argv[2]));
  // PyTorch's allocator is not made to be torn down outside Python.
  std::_Exit(0);
}
