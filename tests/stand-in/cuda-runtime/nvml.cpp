// NVML, which PyTorch asks for the number of devices, and for their processes when memory runs out.

#include <cstdlib>

#include "runtime.hpp"

namespace {
constexpr int NVML_SUCCESS = 0, NVML_ERROR_NOT_SUPPORTED = 3;
}

extern "C" {

int nvmlInit() { return NVML_SUCCESS; }
int nvmlInit_v2() { return NVML_SUCCESS; }

// It does not start the driver, since a process may fork after it.
int nvmlDeviceGetCount_v2(unsigned *count) {
    const char *setting = std::getenv("STAND_IN_DEVICES");
    *count = setting == nullptr ? 2 : std::atoi(setting);
    return NVML_SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cudaDriverGetVersion(version); }

int nvmlDeviceGetHandleByPciBusId_v2(const char *, void **device) {
    *device = nullptr;
    return NVML_SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(void *, unsigned *count, void *) {
    *count = 0;
    return NVML_SUCCESS;
}

// PyTorch insists on finding these.
int nvmlDeviceGetGpuFabricInfoV() { return NVML_ERROR_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return NVML_ERROR_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NVML_ERROR_NOT_SUPPORTED; }

} // extern "C"
