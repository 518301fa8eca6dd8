// What Numba and cuda.core call, through NVIDIA's Python bindings of the driver.

#include <string>

#include "runtime.hpp"

using namespace stand_in;

void *stand_in::driver_function(const char *name) {
    for (const char *version : {"_v2", ""}) {
        if (void *found = dlsym(RTLD_DEFAULT, (std::string(name) + version).c_str())) {
            return found;
        }
    }
    return reinterpret_cast<void *>(+[] { return CUDA_ERROR_NOT_SUPPORTED; });
}

extern "C" {

CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult *result) {
    *function = driver_function(name);
    if (result != nullptr) {
        *result = CU_GET_PROC_ADDRESS_SUCCESS;
    }
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    return static_cast<CUresult>(cudaDeviceGetStreamPriorityRange(least, greatest));
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int) {
    return cuStreamCreate(stream, flags);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    const auto [target, source] = std::pair(reinterpret_cast<void *>(to), reinterpret_cast<void *>(from));
    return static_cast<CUresult>(cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, stream));
}

CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char byte, size_t count, CUstream stream) {
    return static_cast<CUresult>(cudaMemsetAsync(reinterpret_cast<void *>(start), byte, count, stream));
}

} // extern "C"
