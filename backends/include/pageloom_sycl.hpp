// Hands a sycl::queue to Pageloom. Header only: it needs the SYCL headers of oneAPI 2025.3 or
// later, and neither Level Zero's headers nor a SYCL compiler.
//
//     sycl::queue queue{sycl::gpu_selector_v, sycl::property::queue::in_order{}};
//     pageloom_sycl_queue native = pageloom::native_queue(queue);
//
// `native` is what SyclBackend::adopt and SyclBackend::adopt_queue take. Pageloom owns none of its
// handles, so the queue must outlive their use.
//
// Pageloom orders its memory only against work that has reached those handles, and the runtime's
// first Level Zero adapter can hold work back. See "Adoption" in docs/backends.md.

#ifndef PAGELOOM_SYCL_HPP
#define PAGELOOM_SYCL_HPP

#include <cstdint>
#include <stdexcept>
#include <variant>

#include <sycl/sycl.hpp>

// The Level Zero handles behind a queue. In Rust it is pageloom::backends::SyclQueue.
struct pageloom_sycl_queue {
    void *context;
    void *device;
    void *queue;
    std::int32_t is_immediate_list;
};

namespace pageloom {

// Throws std::invalid_argument unless the queue is in order and runs on Level Zero.
inline pageloom_sycl_queue native_queue(const sycl::queue &queue) {
    constexpr auto level_zero = sycl::backend::ext_oneapi_level_zero;
    if (queue.get_backend() != level_zero) {
        throw std::invalid_argument("Pageloom can adopt only a queue that runs on Level Zero");
    }
    if (!queue.is_in_order()) {
        throw std::invalid_argument("Pageloom can adopt only an in-order queue");
    }
    const auto native = sycl::get_native<level_zero>(queue);
    return {
        sycl::get_native<level_zero>(queue.get_context()),
        sycl::get_native<level_zero>(queue.get_device()),
        std::visit([](auto *handle) -> void * { return handle; }, native),
        std::holds_alternative<ze_command_list_handle_t>(native),
    };
}

} // namespace pageloom

#endif
