// The runtime's streams and events, which are the driver's.

#include "runtime.hpp"

using namespace stand_in;

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    return runtime_call([&] { *least = 0, *greatest = -5; });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return runtime_call([&] { check(cuStreamCreate(stream, flags)); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int) {
    return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return runtime_call([&] { check(cuStreamDestroy(stream)); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return runtime_call([&] { check(cuStreamSynchronize(stream)); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return runtime_call([&] { check(cuStreamWaitEvent(stream, event, flags)); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return runtime_call([&] { check(cuEventCreate(event, flags)); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    return runtime_call([&] { check(cuEventDestroy(event)); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return runtime_call([&] { check(cuEventRecord(event, stream)); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return runtime_call([&] { check(cuEventQuery(event)); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return runtime_call([&] { check(cuEventSynchronize(event)); });
}

// No event crosses processes. The sender waits for it, and the receiver gets one that has passed.
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t *handle, cudaEvent_t event) {
    *handle = {};
    return cudaEventSynchronize(event);
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t) {
    return cudaEventCreateWithFlags(event, 0);
}

} // extern "C"
