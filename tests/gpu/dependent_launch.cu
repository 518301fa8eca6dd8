// A dependent kernel reuses its predecessor's page through a second address. Prints the number of wrong words.
// With any argument the dependent kernel does not wait, which must give wrong words.

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

#define MUST(call) ((call) == 0 ? void() : (std::fprintf(stderr, "%s failed\n", #call), std::exit(2)))

constexpr size_t BYTES = 2 << 20, WORDS = BYTES / 4;
constexpr int ROUNDS = 2000;

__device__ size_t first_word() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ size_t stride() { return gridDim.x * blockDim.x; }

// The freed block's last user. It lets the next kernel start at once.
__global__ void write_late(volatile unsigned *words, unsigned value) {
    cudaTriggerProgrammaticLaunchCompletion();
    for (int pass = 0; pass < 8; ++pass) {
        for (size_t at = first_word(); at < WORDS; at += stride()) {
            words[at] = value + words[at] % 2 * 2;
        }
    }
}

__global__ void reuse(unsigned *words, unsigned value, bool waits) {
    if (waits) {
        cudaGridDependencySynchronize();
    }
    for (size_t at = first_word(); at < WORDS; at += stride()) {
        words[at] = value;
    }
}

__global__ void count_wrong(const unsigned *words, unsigned value, unsigned long long *wrong) {
    cudaGridDependencySynchronize();
    for (size_t at = first_word(); at < WORDS; at += stride()) {
        if (words[WORDS - 1 - at] != value) {
            atomicAdd(wrong, 1);
        }
    }
}

int main(int count, char **) {
    unsigned long long *wrong;
    MUST(cudaMallocManaged(&wrong, sizeof *wrong));
    *wrong = 0;
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle page;
    CUdeviceptr start;
    MUST(cuMemCreate(&page, BYTES, &properties, 0));
    MUST(cuMemAddressReserve(&start, 2 * BYTES, 0, 0, 0));
    MUST(cuMemMap(start, BYTES, 0, page, 0));
    MUST(cuMemMap(start + BYTES, BYTES, 0, page, 0));
    MUST(cuMemSetAccess(start, 2 * BYTES, &access, 1));

    cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
    dependent.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t launch{dim3(64), dim3(256), 0, nullptr, &dependent, 1};
    MUST(cudaStreamCreate(&launch.stream));
    for (unsigned round = 0; round < ROUNDS; ++round) {
        unsigned *before = reinterpret_cast<unsigned *>(start + round % 2 * BYTES);
        unsigned *after = reinterpret_cast<unsigned *>(start + (round + 1) % 2 * BYTES);
        write_late<<<64, 256, 0, launch.stream>>>(before, 4 * round);
        MUST(cudaLaunchKernelEx(&launch, reuse, after, 4 * round + 1, count == 1));
        MUST(cudaLaunchKernelEx(&launch, count_wrong, after, 4 * round + 1, wrong));
    }
    MUST(cudaDeviceSynchronize());
    std::printf("%llu\n", *wrong);
}
