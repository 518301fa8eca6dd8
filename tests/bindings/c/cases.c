// Tests of the C library on the host backend, whose blocks a program can touch: `cases NAME`.

#define _GNU_SOURCE
#include <malloc.h>
#include <pageloom.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define STREAM(number) ((void *)(uintptr_t)(number))

#define CHECK(condition)                                                                     \
    do {                                                                                     \
        if (!(condition)) {                                                                  \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, pageloom_last_error()); \
            _exit(1);                                                                        \
        }                                                                                    \
    } while (0)
#define OK(call) CHECK((call) == PAGELOOM_OK)
#define REFUSED(call, words) \
    CHECK((call) == PAGELOOM_INVALID_ARGUMENT && strstr(pageloom_last_error(), words))

static pageloom_stats stats(void) {
    pageloom_stats now;
    OK(pageloom_get_stats(PAGELOOM_ALLOCATOR, 0, &now, sizeof now));
    return now;
}

static unsigned char *filled(size_t size, void *stream, int byte) {
    unsigned char *block = pageloom_malloc(size, 0, stream);
    CHECK(block != NULL && (uintptr_t)block % 512 == 0);
    return memset(block, byte, size);
}

static int holds(const unsigned char *block, size_t size, int byte) {
    return size == 0 || (block[0] == byte && memcmp(block, block + 1, size - 1) == 0);
}

static void any_value_names_a_stream(void) {
    const size_t sizes[] = {0, 1, 513, MIB, MIB + 1, 9 * MIB};
    unsigned char *blocks[6];
    for (int at = 0; at < 6; at++) {
        blocks[at] = filled(sizes[at], STREAM(at * 0x1234567), at);
    }
    CHECK(stats().live_block_count == 6);
    for (int at = 0; at < 6; at++) {
        CHECK(holds(blocks[at], sizes[at], at));
        pageloom_free(blocks[at], at % 2 ? sizes[at] : 0, 0, STREAM(UINTPTR_MAX - at));
    }
    OK(pageloom_trim(0));
    CHECK(stats().live_bytes == 0 && stats().held_bytes == 0);
}

static void blocks_spill_and_come_home_and_a_tag_moves(void) {
    size_t left = 1;
    void *none = NULL;
    OK(pageloom_bring_home(0, &left));
    OK(pageloom_configure("cap=16MiB,spill=16MiB"));
    REFUSED(pageloom_bring_home(7, NULL), "device 7");
    unsigned char *batch = filled(12 * MIB, NULL, 1);
    CHECK(pageloom_allocate(PAGELOOM_ALLOCATOR, 8 * MIB, 0, 0, NULL, PAGELOOM_NO_SPILL, &none) ==
          PAGELOOM_OUT_OF_MEMORY);
    OK(pageloom_begin_no_spill());
    CHECK(left == 0 && pageloom_malloc(8 * MIB, 0, NULL) == NULL);
    OK(pageloom_end_no_spill());
    REFUSED(pageloom_end_no_spill(), "was not called");

    unsigned char *spilled = filled(8 * MIB, NULL, 2);
    OK(pageloom_bring_home(0, &left));
    CHECK(left == 4 * MIB && stats().spill_count == 1);
    pageloom_free(batch, 0, 0, NULL);
    OK(pageloom_bring_home(0, &left));
    CHECK(left == 0 && stats().peak_spilled_bytes == 4 * MIB && holds(spilled, 8 * MIB, 2));

    OK(pageloom_choose_tag("cold", PAGELOOM_ON_HOST));
    unsigned char *cold = filled(6 * MIB, NULL, 3);
    CHECK(stats().live_host_bytes == 6 * MIB && stats().spilled_bytes == 0);
    OK(pageloom_move_tag("cold", 0));
    CHECK(stats().live_host_bytes == 0 && holds(cold, 6 * MIB, 3));
    OK(pageloom_choose_tag("warm", 0));
    filled(MIB, NULL, 4);
    REFUSED(pageloom_choose_tag("warm", PAGELOOM_ON_HOST), "lives on the device");
    REFUSED(pageloom_choose_tag(NULL, PAGELOOM_ON_HOST), "needs a name");
}

static void add_live_bytes(void *sum, const pageloom_usage *usage) {
    *(size_t *)sum += usage->tag == NULL && usage->kind == 0 ? usage->live_bytes : 0;
}

static void a_block_for_any_stream_is_reused_only_after_a_wait_for_the_device(void) {
    void *blocks[3];
    size_t live = 0;
    OK(pageloom_trim(PAGELOOM_OPEN_DEVICES));
    for (int at = 0; at < 3; at++) {
        OK(pageloom_allocate_for_any_stream(4 * MIB, 0, &blocks[at]));
        OK(pageloom_walk_pools(PAGELOOM_OPEN_DEVICES, add_live_bytes, &live));
        OK(pageloom_deallocate(blocks[at], PAGELOOM_ALLOCATOR, NULL, NULL));
        CHECK(stats().deferred_bytes == 4 * MIB);
        OK(pageloom_synchronize(0));
    }
    CHECK(blocks[2] == blocks[0] && stats().held_bytes == 4 * MIB && live == 12 * MIB);
    OK(pageloom_trim(PAGELOOM_OPEN_DEVICES));
    CHECK(stats().held_bytes == 0);
}

static void a_wrong_free_changes_nothing(void) {
    unsigned char *kept = filled(4096, NULL, 7), *gone = filled(4096, NULL, 8);
    pageloom_free(gone, 4096, 0, NULL);
    pageloom_free(NULL, 0, 0, NULL);
    CHECK(pageloom_last_status() == PAGELOOM_OK);

    void *wrong[] = {gone, kept + 512, &kept, STREAM(UINTPTR_MAX)};
    for (int at = 0; at < 4; at++) {
        pageloom_free(wrong[at], 4096, 0, NULL);
        REFUSED(pageloom_last_status(), "no live block");
        REFUSED(pageloom_deallocate(wrong[at], PAGELOOM_ALLOCATOR, NULL, NULL), "no live block");
    }
    CHECK(stats().live_bytes == 4096 && filled(4096, NULL, 9) != kept && holds(kept, 4096, 7));
}

static void bad_arguments_are_named(void) {
    void *block = NULL;
    pageloom_pool pool;
    REFUSED(pageloom_configure("colour=red"), "known keys are cap, ");
    REFUSED(pageloom_configure(NULL), "settings");
    CHECK(pageloom_malloc(1, 99, NULL) == NULL && pageloom_malloc(1, -1, NULL) == NULL);
    REFUSED(pageloom_last_status(), "no device -1");
    CHECK(pageloom_malloc(SIZE_MAX, 0, NULL) == NULL);
    CHECK(pageloom_last_status() == PAGELOOM_OUT_OF_MEMORY);
    REFUSED(pageloom_allocate(PAGELOOM_ALLOCATOR, 1, 3, 0, NULL, 0, &block), "alignment");
    REFUSED(pageloom_allocate(PAGELOOM_ALLOCATOR, 1, 0, 0, NULL, 64, &block), "flags");
    REFUSED(pageloom_allocate(PAGELOOM_ALLOCATOR, 1, 0, 0, NULL, 0, NULL), "`ptr`");
    REFUSED(pageloom_allocate(12345, 1, 0, 0, NULL, 0, &block), "no pool 12345");
    REFUSED(pageloom_pool_create(99, 0, &pool), "unknown kind");
    REFUSED(pageloom_end_capture(0), "no capture");
    REFUSED(pageloom_configure("cap=1GiB"), "too late");
    CHECK(block == NULL && stats().held_bytes == 0);
}

static void each_pool_owns_its_blocks(void) {
    for (int kind = PAGELOOM_POOL_FIXED; kind <= PAGELOOM_POOL_PLAIN_SHARED; kind++) {
        pageloom_pool pools[2];
        OK(pageloom_pool_create(kind, 0, &pools[0]));
        OK(pageloom_pool_create_over(pools[0], 0, SIZE_MAX, 0, &pools[1]));
        for (int at = 1; at >= 0; at--) {
            void *block;
            pageloom_owner owner;
            size_t size;
            OK(pageloom_allocate(pools[at], 3000, 0, 0, STREAM(8), 0, &block));
            OK(pageloom_owner_of((char *)block + 2999, &owner, sizeof owner));
            CHECK(owner.base == block && owner.size == 3000 && owner.pool == pools[at]);
            OK(pageloom_pool_destroy(pools[at]));
            CHECK(holds(memset(block, kind, 3000), 3000, kind));
            OK(pageloom_record_stream(block, 0, STREAM(16), 0));
            OK(pageloom_deallocate(block, PAGELOOM_ALLOCATOR, &size, NULL));
            CHECK(size == 3000);
            REFUSED(pageloom_pool_destroy(pools[at]), "no pool");
        }
    }
    OK(pageloom_trim(0));
    CHECK(stats().live_bytes == 0 && stats().held_bytes == 0);
}

static void an_older_struct_is_not_overrun(void) {
    uint64_t words[2] = {0, 77};
    filled(100, NULL, 0);
    OK(pageloom_get_stats(PAGELOOM_ALLOCATOR, 0, (pageloom_stats *)words, sizeof words[0]));
    CHECK(words[0] == 100 && words[1] == 77);
}

static atomic_int is_done;

static void *churn(void *stream) {
    for (size_t turn = 0; turn < 200 || !is_done; turn++) {
        const size_t size = 1 + turn * 104729 % (3 * MIB), ends = size < 64 ? size : 64;
        unsigned char *block = pageloom_malloc(size, 0, stream);
        if (block == NULL) {
            // Only the exit of the process ends the service.
            CHECK(pageloom_last_status() == PAGELOOM_DEVICE_LOST);
            break;
        }
        memset(block + size - ends, (int)(uintptr_t)stream, ends);
        sched_yield();
        CHECK(holds(block + size - ends, ends, (int)(uintptr_t)stream));
        pageloom_free(block, size, 0, stream);
    }
    return NULL;
}

static void threads_get_their_own_bytes(void) {
    pthread_t threads[4];
    is_done = 1;
    for (int at = 0; at < 4; at++) {
        CHECK(pthread_create(&threads[at], NULL, churn, STREAM(at + 1)) == 0);
    }
    for (int at = 0; at < 4; at++) {
        CHECK(pthread_join(threads[at], NULL) == 0);
    }
    CHECK(stats().live_bytes == 0 && stats().peak_live_bytes > 0);
}

static void a_forked_child_leaves_the_parent_alone(void) {
    unsigned char *block = filled(5 * MIB, NULL, 42);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, churn, STREAM(3)) == 0);
    for (int turn = 0; turn < 50; turn++) {
        int status;
        const pid_t child = fork();
        if (child == 0) {
            alarm(60);
            pageloom_free(block, 5 * MIB, 0, NULL);
            CHECK(pageloom_malloc(100, 0, STREAM(3)) == NULL);
            CHECK(pageloom_last_status() == PAGELOOM_DEVICE_LOST);
            CHECK(strstr(pageloom_last_error(), "forked") && pageloom_trim(0) != PAGELOOM_OK);
            exit(0);
        }
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    is_done = 1;
    CHECK(pthread_join(thread, NULL) == 0);
    CHECK(holds(block, 5 * MIB, 42) && stats().live_bytes == 5 * MIB);
}

static void *left_over;

static void free_left_over(void) { pageloom_free(left_over, 0, 0, STREAM(5)); }

// It touches no block that the main thread has, so it runs on any backend.
static void exit_with_live_blocks(void) {
    pageloom_pool pool;
    void *block;
    // Registered first, so it runs after the library's own handler.
    atexit(free_left_over);
    left_over = pageloom_malloc(3 * MIB, 0, NULL);
    OK(pageloom_pool_create(PAGELOOM_POOL_FIXED, 0, &pool));
    OK(pageloom_allocate(pool, MIB, 0, 0, NULL, 0, &block));
    pageloom_free(pageloom_malloc(8 * MIB, 0, NULL), 0, 0, NULL);
    CHECK(left_over != NULL && stats().live_block_count == 2);
}

static void exit_while_a_thread_allocates(void) {
    pthread_t thread;
    exit_with_live_blocks();
    CHECK(pthread_create(&thread, NULL, churn, STREAM(3)) == 0);
    usleep(2000);
}

static void overrun(void) { filled(1024, NULL, 0)[1024] = 1; }

static void use_after_free(void) {
    unsigned char *block = filled(1024, NULL, 0);
    pageloom_free(block, 1024, 0, NULL);
    *(volatile unsigned char *)block = 1;
}

static void a_buffer_grows_a_tag_sleeps_and_a_block_is_shared(void) {
    void *buffer, *copy, *import;
    char ticket[PAGELOOM_TICKET_SIZE];
    pageloom_growable_info info;
    size_t size;
    OK(pageloom_growable_create(64 * MIB, 0, 0, NULL, &buffer));
    OK(pageloom_growable_resize(buffer, 3 * MIB));
    memset(buffer, 1, 3 * MIB);
    OK(pageloom_growable_commit(buffer, 10 * MIB, 1));
    OK(pageloom_growable_decommit(buffer, 0, 2 * MIB));
    OK(pageloom_growable_get_info(buffer, &info, sizeof info));
    CHECK(info.size == 3 * MIB && info.committed_bytes == 4 * MIB);
    CHECK(holds((unsigned char *)buffer + 2 * MIB, MIB, 1));
    pageloom_free(buffer, 0, 0, STREAM(8));
    REFUSED(pageloom_growable_resize(buffer, 0), "no growable buffer");

    OK(pageloom_set_tag("weights"));
    unsigned char *block = filled(MIB, NULL, 2);
    OK(pageloom_set_tag(NULL));
    OK(pageloom_sleep("weights", 0));
    CHECK(stats().sleeping_bytes == MIB);
    OK(pageloom_wake("weights", PAGELOOM_FREE_SAVED));

    REFUSED(pageloom_export(block, 0, ticket), "shareable");
    OK(pageloom_copy_to_shareable(block, &copy));
    pageloom_free(block, MIB, 0, NULL);
    REFUSED(pageloom_sleep("weights", 0), "exported");
    OK(pageloom_export(copy, PAGELOOM_READ_ONLY, ticket));
    REFUSED(pageloom_import(ticket, 0, 0, &import, &size), "reading alone");
    OK(pageloom_import(ticket, 0, PAGELOOM_READ_ONLY, &import, &size));
    pageloom_free(copy, MIB, 0, NULL);
    CHECK(size == MIB && holds(import, MIB, 2));
    pageloom_free(import, 0, 0, NULL);
    CHECK(stats().live_bytes == 0);
}

static void a_fork_shares_whole_pages(void) {
    void *parent, *forked = NULL;
    pageloom_growable_info info;
    OK(pageloom_growable_create(64 * MIB, 0, 0, NULL, &parent));
    OK(pageloom_growable_resize(parent, 5 * MIB));
    memset(parent, 1, 5 * MIB);
    REFUSED(pageloom_growable_fork(parent, 6 * MIB, NULL, &forked), "cannot fork");
    REFUSED(pageloom_growable_fork(parent, MIB, NULL, NULL), "`forked` is null");
    REFUSED(pageloom_growable_fork(&info, MIB, NULL, &forked), "no growable buffer");
    CHECK(forked == NULL && stats().live_bytes == 6 * MIB);

    OK(pageloom_growable_fork(parent, 5 * MIB, STREAM(8), &forked));
    OK(pageloom_growable_get_info(forked, &info, sizeof info));
    CHECK(info.size == 5 * MIB && info.shared_bytes == 4 * MIB && stats().live_bytes == 8 * MIB);
    memset((char *)parent + 4 * MIB, 2, MIB);
    pageloom_free(parent, 0, 0, NULL);
    OK(pageloom_trim(0));
    CHECK(holds(forked, 5 * MIB, 1) && stats().held_bytes == 6 * MIB);
    pageloom_free(forked, 0, 0, STREAM(8));
    OK(pageloom_trim(0));
    CHECK(stats().held_bytes == 0);
}

// A custom pool's functions, which take its chunks from the pool that `context` points to.
static void *take_chunk(void *context, size_t size) {
    void *chunk = NULL;
    OK(pageloom_allocate(*(pageloom_pool *)context, size, 0, 0, STREAM(1), 0, &chunk));
    return chunk;
}

static void give_chunk_back(void *context, void *chunk, size_t size) {
    (void)context, (void)size;
    OK(pageloom_deallocate(chunk, PAGELOOM_ALLOCATOR, NULL, NULL));
}

static void only_its_pool_frees_a_chunk(void) {
    pageloom_pool upstreams[3] = {PAGELOOM_ALLOCATOR}, pool;
    OK(pageloom_pool_create(PAGELOOM_POOL_FIXED, 0, &upstreams[1]));
    OK(pageloom_pool_create(PAGELOOM_POOL_WHOLE, 0, &upstreams[2]));
    for (int at = 0; at < 3; at++) {
        void *first, *second;
        OK(pageloom_pool_create_custom(take_chunk, give_chunk_back, &upstreams[at], 0, &pool));
        OK(pageloom_allocate(pool, 4096, 0, 0, STREAM(1), 0, &first));
        OK(pageloom_allocate(pool, 4096, 0, 0, STREAM(1), 0, &second));
        uint64_t chunk_size = stats().live_bytes;
        pageloom_free(first, 4096, 0, STREAM(1));
        REFUSED(pageloom_deallocate(first, PAGELOOM_ALLOCATOR, NULL, NULL), "freed before");
        CHECK(chunk_size > 0 && stats().live_bytes == chunk_size);
        pageloom_free(second, 4096, 0, STREAM(1));
        OK(pageloom_pool_destroy(pool));
        CHECK(stats().live_bytes == 0);
    }
}

// A custom pool's functions over the host's memory. `context` counts the bytes that they have out.
static void *take_own(void *context, size_t size) {
    *(size_t *)context += size;
    return aligned_alloc(512, size);
}

static void give_own_back(void *context, void *chunk, size_t size) {
    *(size_t *)context -= size;
    free(chunk);
}

// Adds up the extents' sizes, and their blocks.
static void add_up(void *sums, const pageloom_extent *extent) {
    ((size_t *)sums)[0] += extent->size;
    ((size_t *)sums)[1] += extent->block_count;
}

static void a_custom_pool_lists_its_chunks_and_gives_empty_ones_back(void) {
    for (int choice = 0; choice < 4; choice++) {
        const uint32_t flags = (choice & 1 ? PAGELOOM_UNDER_CAP : 0) | (choice & 2 ? PAGELOOM_NO_SPLIT : 0);
        size_t out = 0, sums[2] = {0}, sizes[4] = {3 * MIB, 3 * MIB, 100, 41 * MIB};
        void *blocks[4];
        pageloom_pool pool;
        REFUSED(pageloom_pool_create_custom_with(take_own, give_own_back, &out, 0, 8, &pool), "flag");
        OK(pageloom_pool_create_custom_with(take_own, give_own_back, &out, 0, flags, &pool));
        for (int at = 0; at < 4; at++) {
            OK(pageloom_allocate(pool, sizes[at], 0, 0, STREAM(1), 0, &blocks[at]));
        }
        pageloom_free(blocks[3], 0, 0, STREAM(1));
        OK(pageloom_trim(0));
        OK(pageloom_walk(0, add_up, sums));
        CHECK(out == (flags & PAGELOOM_NO_SPLIT ? 84 : 64) * MIB && sums[0] == out && sums[1] == 3);
        CHECK(stats().held_bytes == (flags & PAGELOOM_UNDER_CAP ? out : 0));

        OK(pageloom_pool_destroy(pool));
        CHECK(out == sums[0] - 42 * MIB);
        pageloom_free(blocks[0], 0, 0, STREAM(1));
        pageloom_free(blocks[1], 0, 0, STREAM(1));
        OK(pageloom_trim(0));
        CHECK(out == 2 * MIB);
        pageloom_free(blocks[2], 0, 0, STREAM(1));
        OK(flags & PAGELOOM_UNDER_CAP ? pageloom_trim(0) : PAGELOOM_OK);
        CHECK(out == 0 && stats().held_bytes == 0 && stats().live_bytes == 0);
    }
}

static void a_chunk_from_the_allocator_is_counted_once(void) {
    pageloom_pool from = PAGELOOM_ALLOCATOR, pool;
    void *block;
    OK(pageloom_pool_create_custom_with(take_chunk, give_chunk_back, &from, 0, PAGELOOM_UNDER_CAP, &pool));
    OK(pageloom_allocate(pool, 12 * MIB, 0, 0, STREAM(1), 0, &block));
    CHECK(stats().held_bytes == 12 * MIB && stats().live_bytes == 12 * MIB);
    pageloom_free(block, 0, 0, STREAM(1));
    OK(pageloom_pool_destroy(pool));
}

static void every_keeper_keeps_every_kind_of_block(void) {
    pageloom_pool from = PAGELOOM_ALLOCATOR, owners[4] = {PAGELOOM_ALLOCATOR}, keeper;
    OK(pageloom_pool_create(PAGELOOM_POOL_FIXED, 0, &owners[1]));
    OK(pageloom_pool_create(PAGELOOM_POOL_WHOLE, 0, &owners[2]));
    OK(pageloom_pool_create_custom(take_chunk, give_chunk_back, &from, 0, &owners[3]));
    for (int at = 0; at < 8; at++) {
        void *kept, *next;
        OK(at < 4 ? pageloom_pool_create(PAGELOOM_POOL_FIXED, 0, &keeper)
                  : pageloom_pool_create_custom(take_chunk, give_chunk_back, &from, 0, &keeper));
        OK(pageloom_allocate(owners[at % 4], 2 * MIB, 0, 0, NULL, 0, &kept));
        memset(kept, 1, 2 * MIB);
        OK(pageloom_deallocate(kept, keeper, NULL, NULL));
        OK(pageloom_synchronize(0));
        OK(pageloom_trim(0));
        OK(pageloom_allocate(owners[at % 4], 2 * MIB, 0, 0, NULL, 0, &next));
        memset(next, 2, 2 * MIB);
        CHECK(holds(kept, 2 * MIB, 1));
        pageloom_free(next, 0, 0, NULL);
        OK(pageloom_pool_destroy(keeper));
    }
    for (int at = 1; at < 4; at++) {
        OK(pageloom_pool_destroy(owners[at]));
    }
    OK(pageloom_trim(0));
    CHECK(stats().held_bytes == 0);
}

static void a_block_of_an_unknown_stream_waits_for_the_device(void) {
    void *block = filled(2 * MIB, NULL, 1);
    uint32_t both = PAGELOOM_LASTING_STREAM | PAGELOOM_TRANSIENT_STREAM;
    REFUSED(pageloom_record_stream(block, 0, NULL, both), "both lasting and transient");
    OK(pageloom_record_stream(block, 0, NULL, PAGELOOM_TRANSIENT_STREAM));
    pageloom_free(block, 0, 0, NULL);
    CHECK(stats().deferred_bytes == 2 * MIB);
    OK(pageloom_synchronize(0));
    CHECK(filled(2 * MIB, NULL, 3) == block);
}

static void an_empty_tag_costs_little_more_than_its_name(void) {
    size_t before = 0;
    for (int number = 0; number < 4000; number++) {
        char name[16];
        before = number == 1000 ? mallinfo2().arena : before;
        snprintf(name, sizeof name, "job %d", number);
        OK(pageloom_set_tag(name));
        pageloom_free(pageloom_malloc(4 * MIB, 0, NULL), 0, 0, NULL);
    }
    CHECK(stats().held_bytes <= 8 * MIB && mallinfo2().arena - before < 3000 * 512);
}

static void choose_the_tag(void) { OK(pageloom_set_tag("chosen")); }

static void a_chooser_runs_before_any_tag_was_set(void) {
    OK(pageloom_set_tag_chooser(choose_the_tag));
    filled(4096, NULL, 1);
    OK(pageloom_sleep("chosen", 0));
    CHECK(stats().sleeping_bytes == 4096);
}

static void crash_after_five_events(void) {
    filled(1000, NULL, 0);
    pageloom_free(filled(4 * MIB, STREAM(8), 0), 0, 0, STREAM(8));
    pageloom_free(filled(2 * MIB, NULL, 0), 0, 0, NULL);
    raise(SIGKILL);
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
    const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        CASE(any_value_names_a_stream),
        CASE(a_wrong_free_changes_nothing),
        CASE(bad_arguments_are_named),
        CASE(each_pool_owns_its_blocks),
        CASE(an_older_struct_is_not_overrun),
        CASE(threads_get_their_own_bytes),
        CASE(a_forked_child_leaves_the_parent_alone),
        CASE(exit_with_live_blocks),
        CASE(exit_while_a_thread_allocates),
        CASE(overrun),
        CASE(use_after_free),
        CASE(a_buffer_grows_a_tag_sleeps_and_a_block_is_shared),
        CASE(blocks_spill_and_come_home_and_a_tag_moves),
        CASE(a_block_for_any_stream_is_reused_only_after_a_wait_for_the_device),
        CASE(a_fork_shares_whole_pages),
        CASE(only_its_pool_frees_a_chunk),
        CASE(a_custom_pool_lists_its_chunks_and_gives_empty_ones_back),
        CASE(a_chunk_from_the_allocator_is_counted_once),
        CASE(every_keeper_keeps_every_kind_of_block),
        CASE(a_block_of_an_unknown_stream_waits_for_the_device),
        CASE(an_empty_tag_costs_little_more_than_its_name),
        CASE(a_chooser_runs_before_any_tag_was_set),
        CASE(crash_after_five_events),
    };
    for (size_t at = 0; argc == 2 && at < sizeof cases / sizeof *cases; at++) {
        if (strcmp(argv[1], cases[at].name) == 0) {
            cases[at].run();
            return 0;
        }
    }
    fprintf(stderr, "usage: cases NAME\n");
    return 2;
}
