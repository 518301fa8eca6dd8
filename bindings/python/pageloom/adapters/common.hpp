// Helpers that all parts of the adapters use.

#pragma once

#include <c10/util/Exception.h>

#include <pageloom.h>

#include <vector>

namespace pageloom {

inline void check(pageloom_status status) {
    TORCH_CHECK(status == PAGELOOM_OK, "Pageloom: ", pageloom_last_error());
}

// The size of a block, as both PyTorch and Pageloom round it.
inline size_t rounded(size_t size) { return (size + 511) / 512 * 512; }

inline pageloom_owner owner_of(const void *ptr) {
    pageloom_owner owner;
    check(pageloom_owner_of(ptr, &owner, sizeof owner));
    return owner;
}

struct Extent {
    void *ptr;
    size_t size;
    pageloom_pool pool;
    void *stream;
    bool is_small;
    std::vector<pageloom_block> blocks;
};

inline std::vector<Extent> extents(int device) {
    std::vector<Extent> all;
    const auto add = [](void *context, const pageloom_extent *each) noexcept {
        static_cast<std::vector<Extent> *>(context)->push_back(
            {each->ptr, each->size, each->pool, each->stream, each->is_for_small_blocks,
             {each->blocks, each->blocks + each->block_count}});
    };
    check(pageloom_walk(device, add, &all));
    return all;
}

} // namespace pageloom
