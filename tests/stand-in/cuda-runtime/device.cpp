// Entering a call, errors, and what is said of the devices.

#include <cstdlib>
#include <string>
#include <utility>

#include "runtime.hpp"

namespace stand_in {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

CUcontext primary_context(int device) {
    CUcontext context = nullptr;
    check(cuDevicePrimaryCtxRetain(&context, device));
    return context;
}

} // namespace

CUresult driver_call(const Body &body) try {
    const std::lock_guard lock(lasting<std::recursive_mutex>());
    body();
    return CUDA_SUCCESS;
} catch (const Failure &failure) {
    return static_cast<CUresult>(failure.code);
}

cudaError_t runtime_query(const Body &body) {
    static const CUresult started = cuInit(0);
    const auto code = static_cast<cudaError_t>(started != 0 ? started : driver_call(body));
    if (code != cudaSuccess && code != cudaErrorNotReady) {
        last_error = code;
    }
    return code;
}

cudaError_t runtime_call(const Body &body) {
    return runtime_query([&] {
        CUcontext context = nullptr;
        check(cuCtxGetCurrent(&context));
        if (context == nullptr) {
            check(cuCtxSetCurrent(primary_context(0)));
        }
        body();
    });
}

int current_device() {
    int device = 0;
    return cuCtxGetDevice(&device) == CUDA_SUCCESS ? device : 0;
}

void wait_for_device(int device) {
    check(cuCtxPushCurrent(primary_context(device)));
    const CUresult waited = DRIVERS_OWN(cuCtxSynchronize)();
    check(cuCtxPopCurrent(nullptr));
    check(waited);
}

} // namespace stand_in

using namespace stand_in;

extern "C" {

// `pageloom run` finds the driver by looking up cuInit. Without this definition it would find the
// stand-in driver, and Pageloom's calls would bypass this library.
CUresult cuInit(unsigned flags) { return DRIVERS_OWN(cuInit)(flags); }

cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceCount(int *count) {
    return runtime_query([&] { check(cuDeviceGetCount(count)); });
}

cudaError_t cudaGetDevice(int *device) {
    return runtime_query([&] { *device = current_device(); });
}

cudaError_t cudaSetDevice(int device) {
    return runtime_query([&] { check(cuCtxSetCurrent(primary_context(device))); });
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
    return runtime_query(
        [&] { check(cuDeviceGetAttribute(value, CUdevice_attribute(attribute), device)); });
}

// PyTorch picks its kernels, and sizes their grids, by the figures of an H100.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    return runtime_query([&] {
        cudaDeviceProp &it = *properties = {};
        check(cuDeviceGetName(it.name, sizeof it.name, device));
        check(cuDeviceTotalMem(&it.totalGlobalMem, device));
        it.pciBusID = device;
        it.major = 9;
        it.warpSize = 32;
        it.multiProcessorCount = 132;
        it.maxThreadsPerBlock = 1024;
        it.maxThreadsPerMultiProcessor = 2048;
    });
}

// With STAND_IN_NO_PEERS set, the devices are like two GeForce cards.
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    return runtime_query([&] {
        check(cuDeviceCanAccessPeer(can, device, peer));
        *can = *can && std::getenv("STAND_IN_NO_PEERS") == nullptr;
    });
}

// The stand-in driver lets every device reach every plain allocation.
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return runtime_call([] {}); }

cudaError_t cudaDeviceSynchronize() {
    return runtime_call([] {
        check(cuCtxSynchronize());
        stand_in_pause(false);
    });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
    return runtime_query([&] {
        *function = driver_function(name);
        if (result != nullptr) {
            *result = cudaDriverEntryPointSuccess;
        }
    });
}

} // extern "C"
