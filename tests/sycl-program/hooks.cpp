// Calls the hooks of the PyTorch adapter as PyTorch does: with in-order queues of one context, from
// several threads. `run` builds and runs it.

#include <cstdlib>
#include <future>
#include <optional>

#include <xpu_hooks.hpp>

#include "common.hpp"

namespace {

namespace xpu = pageloom::xpu;

sycl::queue new_queue(int device, const sycl::property_list &properties = {in_order}) {
    const sycl::platform platform(sycl::gpu_selector_v);
    static const sycl::context context(platform.get_devices());
    return {context, platform.get_devices().at(device), properties};
}

pageloom_stats stats() {
    pageloom_stats now;
    xpu::require(pageloom_get_stats(PAGELOOM_ALLOCATOR, 0, &now, sizeof now));
    return now;
}

// The status that `work` has failed with.
template <typename Work> pageloom_status failure_of(Work work) try {
    work();
    return PAGELOOM_OK;
} catch (const xpu::Failure &failure) {
    return failure.status;
}

// It comes first: a backend cannot be chosen twice.
void the_host_backend_is_refused() {
    sycl::queue queue = new_queue(0);
    setenv("PAGELOOM_BACKEND", "host", 1);
    require(failure_of([&] { xpu::allocate(1, 0, &queue); }) == PAGELOOM_INVALID_ARGUMENT &&
                !xpu::Queues::all().has_one_on(0),
            "the host backend is refused");
    unsetenv("PAGELOOM_BACKEND");
}

void each_device_holds_bytes() {
    for (const int device : {1, 0}) {
        require(!xpu::Queues::all().has_one_on(device), "a device is opened only when it is used");
        sycl::queue queue = new_queue(device);
        if (device == 0) {
            require(failure_of([&] { xpu::allocate(len, 0, &queue); }) == PAGELOOM_UNSUPPORTED,
                    "a second device is refused");
            // The rest runs as in another process.
            xpu::only_device = -1;
        }
        const Bytes sent = pattern(device);
        Bytes received(len);
        void *block = xpu::allocate(len, device, &queue);
        queue.memcpy(block, sent.data(), len);
        queue.memcpy(received.data(), block, len).wait();
        require(received == sent && xpu::deallocate(block), "a queue reads back what it wrote");
    }
}

void bad_requests_throw_and_change_nothing() {
    sycl::queue queue = new_queue(0), stranger = new_queue(1);
    require(xpu::allocate(0, 0, &queue) == nullptr && !xpu::deallocate(nullptr),
            "an empty block is null");
    void *block = xpu::allocate(len, 0, &queue);
    require(failure_of([&] { xpu::allocate(len, 0, &queue); }) == PAGELOOM_OUT_OF_MEMORY,
            "out of memory throws");
    require(failure_of([&] { xpu::allocate(1, 0, &stranger); }) == PAGELOOM_INVALID_ARGUMENT,
            "another device's queue is refused");
    require(failure_of([&] { xpu::record_stream(block, 1, &stranger); }) ==
                PAGELOOM_INVALID_ARGUMENT,
            "a block cannot be recorded on another device's queue");
    require(stats().live_bytes == len && xpu::deallocate(block), "the failures changed nothing");
    require(xpu::deallocate(xpu::allocate(len, 0, &queue)), "the job goes on");
}

// The cap is one block, so `taker` gets the pages that `reader` has yet to read.
void pages_wait_for_a_late_read(sycl::queue owner, sycl::queue reader, sycl::queue taker) {
    const Bytes first = pattern(1), second = pattern(2);
    Bytes early(len), late(len);
    void *block = xpu::allocate(len, 0, &owner);
    owner.memcpy(block, first.data(), len).wait();
    reader.memcpy(early.data(), block, len);
    reader.memcpy(late.data(), block, len);
    if (reader != owner) {
        xpu::record_stream(block, 0, &reader);
    }
    xpu::deallocate(block);

    block = xpu::allocate(len, 0, &taker);
    taker.memcpy(block, second.data(), len).wait();
    reader.wait();
    require(late == first && xpu::deallocate(block), "pages wait for the work before their free");
}

void a_queue_may_go_before_its_block() {
    std::optional<sycl::queue> queue = new_queue(0);
    void *block = xpu::allocate(len, 0, &*queue);
    void *stream = xpu::Queues::all().stream_of(0, *queue);
    queue.emplace(new_queue(0));
    require(xpu::Queues::all().stream_of(0, *queue) != stream && xpu::deallocate(block),
            "another queue at the same address is another stream");
}

// As the autograd engine does, two threads submit to each queue, while others allocate and free.
void threads_share_queues() {
    constexpr int thread_count = 4;
    xpu::require(pageloom_set_cap(0, 2 * thread_count * len));
    sycl::queue queues[] = {new_queue(0), new_queue(0, batched_if_possible())};
    const auto work = [&](int thread) {
        std::vector<int> sent(100), received(sent.size());
        for (size_t step = 0; step < sent.size(); ++step) {
            sycl::queue &queue = queues[(thread + step) % 2];
            const size_t size = len / (1 + step % 4);
            char *block = static_cast<char *>(xpu::allocate(size, 0, &queue));
            sent[step] = 1000 * (thread + 1) + step;
            queue.memcpy(block, &sent[step], sizeof(int));
            queue.memcpy(&received[step], block, sizeof(int));
            xpu::deallocate(block);
        }
        queues[0].wait();
        queues[1].wait();
        require(received == sent, "no thread's block is overwritten by another's");
    };
    std::vector<std::future<void>> threads;
    for (int thread = 0; thread < thread_count; ++thread) {
        threads.push_back(std::async(std::launch::async, work, thread));
    }
    for (std::future<void> &thread : threads) {
        thread.get();
    }
}

} // namespace

int main() try {
    the_host_backend_is_refused();
    each_device_holds_bytes();
    xpu::require(pageloom_set_cap(0, len));
    bad_requests_throw_and_change_nothing();
    for (const auto &properties : std::initializer_list<sycl::property_list>{
             {in_order}, {in_order, immediate}, batched_if_possible()}) {
        const sycl::queue one = new_queue(0, properties), other = new_queue(0, properties);
        pages_wait_for_a_late_read(one, one, other);
        pages_wait_for_a_late_read(one, other, one);
    }
    require(stats().device_wait_count > 0, "a queue was made to wait on the device");
    a_queue_may_go_before_its_block();
    threads_share_queues();
    xpu::require(pageloom_trim(0));
    xpu::require(pageloom_trim(1));
    require(stats().held_bytes == 0, "everything is given back");
} catch (const std::exception &error) {
    std::fprintf(stderr, "failed: %s\n", error.what());
    return 1;
}
