// Allocates under a cap, runs out of memory, and goes on. It runs on any backend.
//
//     cargo build --release -p pageloom-c
//     cc bindings/c/examples/blocks.c -Ibindings/c/include -Ltarget/release -lpageloom

#include <pageloom.h>
#include <stdio.h>
#include <stdlib.h>

#define MIB ((size_t)1 << 20)

static void expect(int holds) {
    if (!holds) {
        fprintf(stderr, "failed: %s\n", pageloom_last_error());
        exit(1);
    }
}

int main(void) {
    void *stream = NULL; // the default stream
    expect(pageloom_configure("cap=256MiB") == PAGELOOM_OK);

    void *low = pageloom_malloc(100 * MIB, 0, stream);
    void *middle = pageloom_malloc(20 * MIB, 0, stream);
    void *high = pageloom_malloc(100 * MIB, 0, stream);
    expect(low && middle && high);

    expect(pageloom_malloc(180 * MIB, 0, stream) == NULL);
    expect(pageloom_last_status() == PAGELOOM_OUT_OF_MEMORY);
    printf("%s\n", pageloom_last_error());

    // The two freed blocks are not adjacent, but their pages can still serve one block.
    pageloom_free(low, 100 * MIB, 0, stream);
    pageloom_free(high, 100 * MIB, 0, stream);
    void *both = pageloom_malloc(180 * MIB, 0, stream);
    expect(both != NULL);

    pageloom_stats stats;
    expect(pageloom_get_stats(PAGELOOM_ALLOCATOR, 0, &stats, sizeof stats) == PAGELOOM_OK);
    expect(stats.live_bytes == 200 * MIB && stats.peak_held_bytes <= 256 * MIB);
    printf("%zu MiB live, %zu MiB held\n", (size_t)stats.live_bytes / MIB, (size_t)stats.held_bytes / MIB);

    pageloom_free(both, 180 * MIB, 0, stream);
    pageloom_free(middle, 20 * MIB, 0, stream);
    return 0;
}
