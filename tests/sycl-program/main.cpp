// A SYCL program that hands Pageloom its queue. `run` builds and runs it.

#include <cstdio>

#include <pageloom_sycl.hpp>

#include "common.hpp"

extern "C" {
struct Guest;
Guest *guest_start(const pageloom_sycl_queue *queue, std::size_t len, unsigned char **address);
bool guest_increment(Guest *guest);
bool guest_reuse(Guest *guest);
void guest_end(Guest *guest);
}

namespace {

void share(sycl::queue queue) {
    const auto native = pageloom::native_queue(queue);
    const Bytes sent = pattern(0), incremented = pattern(1);
    Bytes received(len), late(len);
    unsigned char *block = nullptr;
    Guest *guest = guest_start(native.get(), len, &block);
    require(guest != nullptr, "Pageloom adopts the queue");

    queue.memcpy(block, sent.data(), len);
    queue.memcpy(received.data(), block, len).wait();
    require(received == sent, "the queue reads back what it wrote to Pageloom's memory");

    queue.memcpy(block, sent.data(), len);
    queue.memcpy(block, incremented.data(), len);
    require(guest_increment(guest), "Pageloom copies on the queue");
    queue.memcpy(received.data(), block, len).wait();
    require(received == pattern(2), "Pageloom's copies keep the queue's order");

    queue.memcpy(received.data(), block, len);
    queue.memcpy(late.data(), block, len);
    require(guest_reuse(guest), "another stream takes the pages");
    queue.wait();
    require(late == pattern(2), "the pages wait for the queue's work");

    guest_end(guest);
    unsigned char *own = sycl::malloc_device<unsigned char>(len, queue);
    queue.memcpy(own, sent.data(), len);
    queue.memcpy(received.data(), own, len).wait();
    sycl::free(own, queue);
    require(received == sent, "the queue and its context outlive Pageloom");
}

void refuse(const sycl::queue &queue) {
    try {
        pageloom::native_queue(queue);
    } catch (const std::invalid_argument &) {
        return;
    }
    require(false, "a queue that is out of order is refused");
}

} // namespace

int main() try {
    refuse(sycl::queue{sycl::gpu_selector_v});
    share(sycl::queue{sycl::gpu_selector_v, {in_order, immediate}});
    share(sycl::queue{sycl::gpu_selector_v, batched_if_possible()});
    share(sycl::queue{sycl::gpu_selector_v, in_order});
} catch (const std::exception &error) {
    std::fprintf(stderr, "failed: %s\n", error.what());
    return 1;
}
