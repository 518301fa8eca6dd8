// Hands a sycl::queue to Pageloom. Header only: it needs the SYCL headers of oneAPI 2025.3 or
// later, and neither Level Zero's headers nor a SYCL compiler.
//
//     sycl::queue queue{sycl::gpu_selector_v, sycl::property::queue::in_order{}};
//     const auto native = pageloom::native_queue(queue);
//
// `*native` is what SyclBackend::adopt, SyclBackend::adopt_queue and pageloom_adopt_sycl_queue take.
// Keep `native` for as long as Pageloom uses the queue. See docs/reference/sycl.md.

#ifndef PAGELOOM_SYCL_HPP
#define PAGELOOM_SYCL_HPP

#include <cstdint>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <variant>

#include <sycl/sycl.hpp>

// A Level Zero queue, and how it keeps in step with the application's. In Rust it is
// pageloom::backends::SyclQueue.
struct pageloom_sycl_queue {
    void *context;
    void *device;
    void *queue;
    std::int32_t is_immediate_list;
    bool (*follow)(void *data);
    bool (*lead)(void *data);
    void *data;
};

namespace pageloom {
namespace detail {

// Pageloom cannot use the Level Zero handle of the application's own queue. It would go past the
// runtime's lock, and past work that the runtime holds in a batch or has sent to a copy engine. So
// it gets a companion queue in the same context, and barriers keep the two in order.
class Companion {
  public:
    explicit Companion(const sycl::queue &queue)
        // Unless a queue profiles, the runtime answers a barrier with the event of the last command
        // that it knows. That event misses what Pageloom has queued since.
        : application_(queue),
          own_(queue.get_context(), queue.get_device(),
               {sycl::property::queue::in_order{}, sycl::property::queue::enable_profiling{},
                sycl::ext::intel::property::queue::immediate_command_list{}}) {
        constexpr auto level_zero = sycl::backend::ext_oneapi_level_zero;
        const auto handle = sycl::get_native<level_zero>(own_);
        if (!std::holds_alternative<ze_command_list_handle_t>(handle)) {
            throw std::runtime_error("Pageloom needs a device that has immediate command lists");
        }
        native = {sycl::get_native<level_zero>(own_.get_context()),
                  sycl::get_native<level_zero>(own_.get_device()),
                  std::get<ze_command_list_handle_t>(handle),
                  1,
                  [](void *self) { return static_cast<Companion *>(self)->follow(); },
                  [](void *self) { return static_cast<Companion *>(self)->lead(); },
                  this};
    }

    Companion(const Companion &) = delete;
    Companion &operator=(const Companion &) = delete;

    pageloom_sycl_queue native;

  private:
    bool follow() noexcept { return order(true); }
    bool lead() noexcept { return order(false); }

    bool order(bool both_ways) noexcept try {
        // A barrier would become a node of the graph, and cover nothing now.
        if (application_.ext_oneapi_get_state() ==
            sycl::ext::oneapi::experimental::queue_state::recording) {
            return false;
        }
        // A barrier that waits for another queue has a new event. Any other may be answered with an
        // old one, which the first adapter of 2025.3 then releases once too often.
        const sycl::event joined =
            application_.ext_oneapi_submit_barrier({own_.ext_oneapi_submit_barrier()});
        if (both_ways) {
            own_.ext_oneapi_submit_barrier({joined});
        }
        return true;
    } catch (const std::exception &error) {
        std::fprintf(stderr, "pageloom: cannot order two queues: %s\n", error.what());
        return false;
    }

    sycl::queue application_;
    sycl::queue own_;
};

} // namespace detail

// The result keeps the queue alive. It throws std::invalid_argument unless the queue is in order
// and runs on Level Zero.
inline std::shared_ptr<const pageloom_sycl_queue> native_queue(const sycl::queue &queue) {
    if (queue.get_backend() != sycl::backend::ext_oneapi_level_zero) {
        throw std::invalid_argument(
            "Pageloom can adopt only a queue that runs on Level Zero (for one on CUDA, give its "
            "native stream to the cuda backend)");
    }
    if (!queue.is_in_order()) {
        throw std::invalid_argument("Pageloom can adopt only an in-order queue");
    }
    const auto companion = std::make_shared<detail::Companion>(queue);
    return {companion, &companion->native};
}

} // namespace pageloom

#endif
