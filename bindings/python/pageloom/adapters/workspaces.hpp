// The cuBLAS workspaces that PyTorch allocates at the first matrix product, and keeps for all later ones.
//
// If a workspace slept with a tag, every later product would fault. PyTorch does not mark these requests,
// so the adapter recognises them by the functions on the call stack.

#pragma once

#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "common.hpp"

namespace pageloom {

class Workspaces {
  public:
    // Whether the calling thread is making a workspace, and has a tag.
    static bool is_making_one_under_a_tag() {
        uint32_t flags = 0;
        check(pageloom_tag_flags(&flags));
        return (flags & PAGELOOM_TAGGED) != 0 && is_making_one();
    }

    // The pool is never destroyed, since a graph may use a workspace after PyTorch has freed the
    // workspace.
    pageloom_pool pool(int device) {
        std::call_once(made_,
                       [&] { check(pageloom_pool_create(PAGELOOM_POOL_FIXED_AWAKE, device, &pool_)); });
        return pool_;
    }

  private:
    struct Function {
        const char *start;
        size_t size;
    };

    [[gnu::cold]] static bool is_making_one() {
        static const std::vector<Function> makers = find_makers();
        void *frames[8];
        return std::any_of(frames, frames + backtrace(frames, std::size(frames)), [](void *frame) {
            return std::ranges::any_of(makers, [&](const Function &maker) {
                return size_t(static_cast<const char *>(frame) - maker.start) <= maker.size;
            });
        });
    }

    // The functions of at::cuda that allocate a workspace. Each release has only some of them.
    static std::vector<Function> find_makers() {
        std::vector<Function> found;
        void *const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
        for (const char *name :
             {"_ZN2at4cuda24getCurrentCUDABlasHandleEv", "_ZN2at4cuda24getCurrentCUDABlasHandleEb",
              "_ZN2at4cuda22getCUDABlasLtWorkspaceEv", "_ZN2at4cuda22getCUDABlasLtWorkspaceEm",
              "_ZN2at4cuda25allocateCUDABlasWorkspaceEm"}) {
            void *const start = library == nullptr ? nullptr : dlsym(library, name);
            Dl_info info;
            void *symbol = nullptr;
            if (start != nullptr && dladdr1(start, &info, &symbol, RTLD_DL_SYMENT) && symbol) {
                found.push_back({static_cast<char *>(start), static_cast<ElfW(Sym) *>(symbol)->st_size});
            }
        }
        return found;
    }

    std::once_flag made_;
    pageloom_pool pool_ = PAGELOOM_ALLOCATOR;
};

} // namespace pageloom
