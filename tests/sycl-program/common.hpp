// What both programs use.

#pragma once

#include <cstdlib>
#include <stdexcept>
#include <vector>

#include <sycl/sycl.hpp>

using Bytes = std::vector<unsigned char>;

constexpr std::size_t len = 8 << 20;

inline const sycl::property::queue::in_order in_order;
inline const sycl::ext::intel::property::queue::immediate_command_list immediate;
inline const sycl::ext::intel::property::queue::no_immediate_command_list batched;

// The second adapter has batched queues only on a driver with a call that the stand-in lacks.
inline sycl::property_list batched_if_possible() {
    const char *second_adapter = std::getenv("UR_LOADER_USE_LEVEL_ZERO_V2");
    if (second_adapter != nullptr && *second_adapter == '1') {
        return {in_order};
    }
    return {in_order, batched};
}

inline Bytes pattern(unsigned char seed) {
    Bytes bytes(len);
    for (std::size_t at = 0; at < len; ++at) {
        bytes[at] = static_cast<unsigned char>(at % 251 + seed);
    }
    return bytes;
}

inline void require(bool holds, const char *fact) {
    if (!holds) {
        throw std::runtime_error(fact);
    }
}
