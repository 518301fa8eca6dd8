// The IPC handles with which PyTorch sends CUDA tensors between processes. For a block in Pageloom's
// pages, the handle is a ticket. For plain memory, the handle has PyTorch's own format.

#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <cuda.h>

#include <mutex>
#include <string>
#include <vector>

#include "common.hpp"

namespace pageloom::sharing {

using c10::cuda::CUDACachingAllocator::ShareableHandle;

// PyTorch's own allocator reads a handle's first byte as a version, so it refuses a ticket as too new.
inline bool is_a_ticket(const std::string &handle) { return handle.starts_with("pageloom"); }

// Makes a handle that any PyTorch can open: version 2, then 'c' for memory from cudaMalloc.
// `why_no_ticket` is the error message if the memory is of another kind.
inline ShareableHandle share_plain([[maybe_unused]] void *ptr, const std::string &why_no_ticket) {
#ifdef USE_ROCM
    // HIP gives a handle for any pointer, and the kernel's driver fails later if the memory is not plain.
    TORCH_CHECK(false, "Pageloom: ", why_no_ticket, ". Send a clone() of the tensor");
#else
    void *function = nullptr;
    C10_CUDA_CHECK(cudaGetDriverEntryPointByVersion("cuMemGetAddressRange", &function, 12000,
                                                    cudaEnableDefault, nullptr));
    const auto range_of = reinterpret_cast<decltype(&cuMemGetAddressRange)>(function);
    const auto address = reinterpret_cast<CUdeviceptr>(ptr);
    CUdeviceptr base = 0;
    size_t size = 0;
    cudaIpcMemHandle_t handle;
    if (range_of(&base, &size, address) != CUDA_SUCCESS ||
        cudaIpcGetMemHandle(&handle, reinterpret_cast<void *>(base)) != cudaSuccess) {
        (void)cudaGetLastError();
        TORCH_CHECK(false, "Pageloom: ", why_no_ticket, ". Send a clone() of the tensor");
    }
    return {static_cast<ptrdiff_t>(address - base),
            "\2c" + std::string(handle.reserved, sizeof handle.reserved)};
#endif
}

// The export does not wait: PyTorch orders the receiver after the sender's stream, with an event.
inline ShareableHandle share(void *ptr) {
    void *const base = owner_of(ptr).base;
    if (base == nullptr) {
        return share_plain(ptr, "the memory is neither a block of Pageloom's nor a plain allocation");
    }
    char ticket[PAGELOOM_TICKET_SIZE];
    const pageloom_status status =
        pageloom_export(base, PAGELOOM_EXPORT_IN_PLACE | PAGELOOM_EXPORT_ONCE, ticket);
    if (status == PAGELOOM_UNSUPPORTED) {
        return share_plain(ptr, pageloom_last_error());
    }
    check(status);
    return {static_cast<char *>(ptr) - static_cast<char *>(base), ticket};
}

// Whether a ticket is enough to keep the memory at `ptr` intact for its receivers. That holds for a block
// of a shareable pool, and for an exportable block that this adapter frees. Any other library may reuse
// its block without freeing it.
inline bool is_kept_by_a_ticket(const void *ptr, bool is_freed_by_pageloom) {
    const pageloom_owner owner = owner_of(ptr);
    if (ptr == nullptr || owner.base != ptr) {
        return false;
    }
    char unused[PAGELOOM_TICKET_SIZE];
    return (owner.flags & PAGELOOM_EXPORTABLE) != 0 ||
           (is_freed_by_pageloom &&
            pageloom_export(owner.base, PAGELOOM_EXPORT_IN_PLACE, unused) == PAGELOOM_OK);
}

// The tickets that were made for one storage.
struct Tickets {
    void add(const char *ticket) {
        const std::lock_guard lock(mutex);
        all.emplace_back(ticket);
    }

    std::mutex mutex;
    std::vector<std::string> all;
};

// PyTorch calls this once every receiver has released the storage, or has declined it.
inline void withdraw(void *context) {
    const std::unique_ptr<Tickets> tickets(static_cast<Tickets *>(context));
    for (const std::string &ticket : tickets->all) {
        pageloom_withdraw(ticket.c_str());
    }
}

// PyTorch holds each sent storage that no ticket keeps alive, and frees it only when asked. This asks,
// and returns whether any storage was freed.
inline bool free_released_storages() {
    bool has_freed = false;
    for (const std::string &name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
        has_freed |= c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
    }
    return has_freed;
}

// This process's number for the device of a ticket's block.
inline int device_of(const std::string &ticket) {
    int device = -1;
    check(pageloom_ticket_device(ticket.c_str(), &device));
    return device < 0 ? c10::cuda::current_device() : device;
}

// Imports a ticket's block. The current device gets access to the block, as under PyTorch's own
// allocator.
inline std::shared_ptr<void> open(const std::string &ticket, int device) {
    if (const int current = c10::cuda::current_device(); current != device) {
        check(pageloom_add_peer(device, current));
    }
    void *ptr = nullptr;
    size_t size = 0;
    check(pageloom_import(ticket.c_str(), device, 0, &ptr, &size));
    // The free fails only during exit or in a forked child, where nothing is left to do.
    return {ptr, [](void *ptr) { pageloom_deallocate(ptr, PAGELOOM_ALLOCATOR, nullptr, nullptr); }};
}

} // namespace pageloom::sharing
