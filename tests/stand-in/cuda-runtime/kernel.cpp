// What nvcc's code calls to register and launch a kernel. Three of PyTorch's are known, by name.

#include <cstdio>
#include <string_view>
#include <unordered_map>

#include "runtime.hpp"

namespace stand_in {
namespace {

// The mangled name of each.
using Kernels = std::unordered_map<const void *, const char *>;

// Of the launch that this thread is about to make.
thread_local struct {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
} configuration;

template <typename Type> Type argument(void **arguments, int number) {
    return *static_cast<Type *>(arguments[number]);
}

// The size of an element, if `name` is that of a contiguous fill with a built-in type, or else 0.
size_t element_size_of_fill(std::string_view name) {
    constexpr std::string_view FUNCTOR = "FillFunctorI";
    const size_t functor = name.find(FUNCTOR);
    if (functor == name.npos || name.find("vectorized_elementwise_kernel") == name.npos) {
        return 0;
    }
    switch (name[functor + FUNCTOR.size()]) {
    case 'a': case 'b': case 'h': return 1;
    case 's': return 2;
    case 'f': case 'i': return 4;
    case 'd': case 'l': return 8;
    default: return 0;
    }
}

void launch(const void *kernel, void **arguments, CUstream stream) {
    require(lasting<Kernels>().contains(kernel), cudaErrorInvalidDeviceFunction);
    const std::string_view name = lasting<Kernels>().at(kernel);
    if (const size_t size = element_size_of_fill(name)) {
        fill(argument<void *>(arguments, 2), arguments[1], size, argument<int>(arguments, 0), stream);
    } else if (name.find("spin_kernel") != name.npos) {
        // torch.cuda._sleep. Until cudaDeviceSynchronize, work runs only when it is waited for.
        submit(stream, [](CUstream) { stand_in_pause(true); });
    } else if (name.find("set_conditional_handle") != name.npos) {
        const auto handle = argument<cudaGraphConditionalHandle>(arguments, 0);
        submit(stream, [handle, value = argument<const bool *>(arguments, 1)](CUstream on) {
            check(DRIVERS_OWN(cuStreamSynchronize)(on));
            condition_of(handle) = *value;
        });
    } else {
        std::fprintf(stderr, "stand-in: cannot run the kernel %s\n", name.data());
        throw Failure{cudaErrorNotSupported};
    }
}

} // namespace
} // namespace stand_in

using namespace stand_in;

extern "C" {

void *__cudaRegisterFatBinary(void *binary) { return binary; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(void *, const void *kernel, const char *, const char *name) {
    driver_call([&] { lasting<Kernels>()[kernel] = name; });
}

cudaError_t __cudaGetKernel(const void **handle, const void *kernel) {
    *handle = kernel;
    return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    configuration = {grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes,
                                       cudaStream_t *stream) {
    *grid = configuration.grid;
    *block = configuration.block;
    *shared_bytes = configuration.shared_bytes;
    *stream = configuration.stream;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *kernel, dim3, dim3, void **arguments, size_t,
                               cudaStream_t stream) {
    return runtime_call([&] { launch(kernel, arguments, stream); });
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3, dim3, void **arguments, size_t,
                             cudaStream_t stream) {
    return runtime_call([&] { launch(kernel, arguments, stream); });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *launched, const void *kernel,
                                void **arguments) {
    return runtime_call([&] { launch(kernel, arguments, launched->stream); });
}

} // extern "C"
