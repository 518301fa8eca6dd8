// Pageloom: a GPU allocator that moves idle pages to where they are needed. See docs/reference/c.md.
// Made by ci/header from bindings/c/abi; do not edit.
//
// Any thread can call any function. A call that fails leaves its cause in pageloom_last_error().
// It changes nothing, except that a sleep or a move can stop partway. Repeat such a call.

#ifndef PAGELOOM_H
#define PAGELOOM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A flag of `pageloom_allocate`: the request fails as out of memory instead of spilling to the host. The
// flag marks a first attempt, so a recorded trace leaves the failure out.
#define PAGELOOM_NO_SPILL 1028

// A flag of `pageloom_allocate`: the calling thread works only while another thread waits for it, as
// autograd's threads do. So `pageloom_move_tag` and `pageloom_bring_home` do not count the calling
// thread as one that may be using the memory.
#define PAGELOOM_FOR_ANOTHER_THREAD 8388608

// A flag of a custom pool: its chunks count in the device's statistics. They also count against the cap,
// if the cap is below the device's size. Idle pages are released to make room for them. A chunk that is
// still in use when the pool is destroyed is released only by a later trim.
#define PAGELOOM_UNDER_CAP 1048577

// A flag of a custom pool: each block has a chunk to itself.
#define PAGELOOM_NO_SPLIT 2097154

// A flag of a custom pool: its blocks do not prevent a tag from sleeping, and never sleep themselves.
#define PAGELOOM_OUTSIDE_TAGS 4194308

// A flag of `pageloom_owner`: `pageloom_export` accepts the block without `PAGELOOM_EXPORT_IN_PLACE`.
#define PAGELOOM_EXPORTABLE 1

// Stands for every device that the process has used. Only functions that mention it accept it.
#define PAGELOOM_OPEN_DEVICES -2

// A flag of `pageloom_export` and `pageloom_import`: the importer can only read.
#define PAGELOOM_READ_ONLY 131073

// A flag of `pageloom_export`: the ticket is for one importer. It keeps the memory alive until it is
// imported or withdrawn, even if the block is freed first. Use it for a block that is sent through a
// queue.
#define PAGELOOM_EXPORT_ONCE 262146

// A flag of `pageloom_export`: exports any block in the allocator's pages, including a block of a tag or
// of a fixed pool. A block of a shareable pool is accepted too, and any other gives
// `PAGELOOM_UNSUPPORTED`. An importer maps whole pages, so it can reach the block's neighbours. The
// export does not wait.
//
// Any number of importers can use the ticket, for as long as the block is live or an importer maps it.
// With `PAGELOOM_EXPORT_ONCE`, the ticket also keeps the block alive until its first import.
#define PAGELOOM_EXPORT_IN_PLACE 524292

// The size of a buffer that holds any ticket, including its terminating zero.
#define PAGELOOM_TICKET_SIZE 256

// A flag: the stream is never destroyed. Without this flag, Pageloom records a fence when the stream's
// last live block is freed, and later asks the driver whether the handle still names the same stream.
#define PAGELOOM_LASTING_STREAM 257

// A flag: the stream may be destroyed before its blocks are freed. So Pageloom uses the stream only in a
// call that passes it in, and in an export. Other streams reuse its freed memory only after all work
// that is queued on the device.
#define PAGELOOM_TRANSIENT_STREAM 514

// A flag of `pageloom_choose_tag`: sets the process's tag, which applies to each thread that has not
// chosen a tag of its own.
#define PAGELOOM_ALL_THREADS 2049

// A flag of `pageloom_choose_tag`: a fixed pool that is made under the tag sleeps with it.
#define PAGELOOM_WITH_FIXED_POOLS 4098

// A flag of `pageloom_choose_tag` and `pageloom_move_tag`: the tag lives on the host. Its blocks have
// device addresses, and are backed by host pages. Work on them gives the same results, but is many times
// slower.
#define PAGELOOM_ON_HOST 8196

// A flag of `pageloom_sleep`: the contents are not saved, and are unspecified after the wake.
#define PAGELOOM_DROP_CONTENTS 16385

// A flag of `pageloom_sleep`: a tag that holds nothing is not reported on standard error.
#define PAGELOOM_MAY_BE_EMPTY 32770

// A flag of `pageloom_wake`: frees the host memory that held the saved contents. By default that memory
// is kept for the next sleep.
#define PAGELOOM_FREE_SAVED 65537

// A flag of `pageloom_move_tag` and `pageloom_bring_home_with`: the caller has made sure that no other
// thread uses the memory during the call.
#define PAGELOOM_OTHER_THREADS_IDLE 16777216

// A result of `pageloom_tag_flags`: a tag is in force.
#define PAGELOOM_TAGGED 33554432

// A flag of `pageloom_begin_turn`: no page is brought back from the host, and no other process's turn is waited for.
// Work on the pages that are on the host gives the same results, but is many times slower.
#define PAGELOOM_AT_ONCE 67108864

// `PAGELOOM_OK`, or what went wrong. Later releases may add codes.
typedef int32_t pageloom_status;

// Names a pool. No number is used twice.
typedef uint64_t pageloom_pool;

// Returns `size` bytes of device memory, aligned to 512, or null. Any stream must be able to use the
// memory at once.
typedef void *(*pageloom_allocate_fn)(void *context, size_t size);

// Frees memory that came from the pool's `pageloom_allocate_fn`. No work uses the memory any more.
typedef void (*pageloom_deallocate_fn)(void *context, void *ptr, size_t size);

// A growable buffer's sizes. Later releases may add fields at the end.
typedef struct pageloom_growable_info {
  // The size that it was last resized to.
  size_t size;
  // The size of its pages.
  size_t page_size;
  // The bytes of all pages that are committed.
  size_t committed_bytes;
  // The part of `committed_bytes` that a fork has shared. These bytes must not be written.
  size_t shared_bytes;
} pageloom_growable_info;

// An allocator's statistics at one moment. Later releases may add fields at the end.
typedef struct pageloom_stats {
  // The requested bytes of the live blocks, which are those that have not been freed.
  uint64_t live_bytes;
  // The peak of `live_bytes`.
  uint64_t peak_live_bytes;
  // The number of live blocks.
  uint64_t live_block_count;
  // The bytes of freed blocks that a stream or a graph may still use.
  uint64_t deferred_bytes;
  // The part of `live_bytes` that is asleep, and so is not held.
  uint64_t sleeping_bytes;
  // All physical memory: live, deferred or idle.
  uint64_t held_bytes;
  // The peak of `held_bytes`.
  uint64_t peak_held_bytes;
  // The limit on `held_bytes`.
  uint64_t cap_bytes;
  // The size of the device's memory.
  uint64_t device_bytes;
  // How many pages make up `held_bytes`.
  uint64_t page_count;
  // How often memory was obtained, from the driver or from an upstream pool.
  uint64_t created_count;
  // All bytes that were ever obtained.
  uint64_t created_bytes;
  // The size of all reserved address ranges.
  uint64_t reserved_bytes;
  // The number of mappings in aliases, which map pages at a second address.
  uint64_t spare_mapping_count;
  // The number of misses: requests that did not fit any free block of their stream.
  uint64_t miss_count;
  // How often a page was mapped at a new address.
  uint64_t moved_page_count;
  // How often a stream was made to wait, on the device, for another.
  uint64_t device_wait_count;
  // How often a request blocked until a fence was complete.
  uint64_t host_wait_count;
  // The part of `live_bytes` that is on host pages: spilled, or under a tag that lives there.
  uint64_t live_host_bytes;
  // The part of `live_host_bytes` that was spilled.
  uint64_t spilled_bytes;
  // The peak of `spilled_bytes`.
  uint64_t peak_spilled_bytes;
  // How many blocks were spilled, wholly or in part.
  uint64_t spill_count;
  // The bytes of all host pages: live, idle, or created in advance. They are not part of `held_bytes`.
  uint64_t held_host_bytes;
  // The part of `held_bytes` that was created for requests of up to 1 MiB.
  uint64_t held_small_bytes;
  // How many requests found no room at first, and went on to wait for freed memory, spill or fail.
  uint64_t retry_count;
  // The time that was spent in the driver's memory calls, in nanoseconds.
  uint64_t driver_nanoseconds;
} pageloom_stats;

// The kind of memory that a block is in.
typedef int32_t pageloom_memory_kind;

// A live block, and where it came from. Later releases may add fields at the end.
typedef struct pageloom_owner {
  // Its first address.
  void *base;
  // The bytes that were asked for.
  size_t size;
  // Its pool, or `PAGELOOM_ALLOCATOR`.
  pageloom_pool pool;
  // Its device.
  int device;
  // Its kind of memory.
  pageloom_memory_kind kind;
  // `PAGELOOM_EXPORTABLE`, or 0.
  uint64_t flags;
} pageloom_owner;

// A live block in an extent.
typedef struct pageloom_block {
  // Its first address.
  void *ptr;
  // The bytes that were asked for.
  size_t size;
} pageloom_block;

// A range of addresses that is backed by memory. Later releases may add fields at the end.
typedef struct pageloom_extent {
  // Its first address.
  void *ptr;
  // Its size in bytes.
  size_t size;
  // The pool that it currently belongs to, or `PAGELOOM_ALLOCATOR`.
  pageloom_pool pool;
  // The stream that it currently belongs to.
  void *stream;
  // Its live blocks, in order of address.
  const struct pageloom_block *blocks;
  // The length of `blocks`.
  size_t block_count;
  // Whether it serves the requests of up to 1 MiB.
  bool is_for_small_blocks;
} pageloom_extent;

// The callback of `pageloom_walk`. `extent` is valid until the callback returns.
typedef void (*pageloom_visit_fn)(void *context, const struct pageloom_extent *extent);

// The kind of a pool.
typedef int32_t pageloom_pool_kind;

// Chooses the calling thread's tag.
typedef void (*pageloom_choose_fn)(void);

// The bytes of one pool or tag on one device. Later releases may add fields at the end.
typedef struct pageloom_usage {
  // The pool's number, or `PAGELOOM_ALLOCATOR` for the ordinary blocks.
  pageloom_pool pool;
  // The name of the tag, or of the tag that the pool sleeps with, or null.
  const char *tag;
  // Its device.
  int device;
  // `PAGELOOM_POOL_FIXED`, `PAGELOOM_POOL_CUSTOM`, or 0 for the ordinary blocks and for a tag's.
  pageloom_pool_kind kind;
  // The requested bytes of its live blocks.
  uint64_t live_bytes;
  // Its physical memory on the device. Idle pages of a tag or of the ordinary blocks count here,
  // though any pool may take them.
  uint64_t held_bytes;
  // The part of `live_bytes` that is asleep.
  uint64_t sleeping_bytes;
  // The part of `live_bytes` that is on host pages.
  uint64_t live_host_bytes;
} pageloom_usage;

// The callback of `pageloom_walk_pools`. `usage` is valid until the callback returns.
typedef void (*pageloom_usage_fn)(void *context, const struct pageloom_usage *usage);

// The device's own memory.
#define PAGELOOM_MEMORY_DEVICE 0

// Pinned host memory.
#define PAGELOOM_MEMORY_HOST 1

// Shared memory, which CUDA calls managed.
#define PAGELOOM_MEMORY_SHARED 2

// The pool's pages stay at their addresses, even when idle, as a captured graph needs.
#define PAGELOOM_POOL_FIXED 1

// Each block has physical memory of its own, in one mapping.
#define PAGELOOM_POOL_WHOLE 2

// Each block is an ordinary driver allocation.
#define PAGELOOM_POOL_PLAIN 3

// Each block is an allocation of pinned host memory, and does not count against the device's cap.
#define PAGELOOM_POOL_PLAIN_HOST 4

// Each block is an allocation of shared (managed) memory, and does not count against the device's cap.
#define PAGELOOM_POOL_PLAIN_SHARED 5

// Each block starts as zeros, and can be exported to another process.
#define PAGELOOM_POOL_SHAREABLE 6

// As `PAGELOOM_POOL_FIXED`, but the pool never sleeps, even if it is created under a tag.
#define PAGELOOM_POOL_FIXED_AWAKE 8

// The call succeeded.
#define PAGELOOM_OK 0

// The device, or the cap, has no room.
#define PAGELOOM_OUT_OF_MEMORY 1

// The driver has no more addresses to reserve.
#define PAGELOOM_OUT_OF_ADDRESS_SPACE 2

// An argument is invalid, or the call is not allowed at this point.
#define PAGELOOM_INVALID_ARGUMENT 3

// The device or its driver cannot do this.
#define PAGELOOM_UNSUPPORTED 4

// The device can no longer be used: it has failed, or the process was forked or is exiting.
#define PAGELOOM_DEVICE_LOST 5

// The driver is not installed, is too old or has no device.
#define PAGELOOM_DRIVER_MISSING 6

// Any other failure.
#define PAGELOOM_FAILED 7

// A signal interrupted a wait for another process. Nothing has changed, so the call can be repeated.
#define PAGELOOM_INTERRUPTED 8

// In a `pageloom_usage`: a pool from `pageloom_pool_create_custom`.
#define PAGELOOM_POOL_CUSTOM 7

// In place of a pool: the device's own allocator.
#define PAGELOOM_ALLOCATOR 0

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Allocates `size` bytes, aligned to 512, for work that is queued on `stream` from now on. Returns null
// on failure: see `pageloom_last_error`. The signature is that of PyTorch's allocation hook.
//
// # Safety
//
// `stream` is null or a stream of `device`, and is not destroyed before the block is freed. On the host
// backend, any value is accepted as a stream with no work.
void *pageloom_malloc(size_t size, int device, void *stream);

// Frees a block without waiting. The block's reuse is ordered after the work on `stream`, and after the
// work on the stream that it was allocated on. A null `ptr` is ignored, and `size` may be 0. The
// signature is that of PyTorch's free hook.
//
// A double free, or a free of an unknown pointer, changes nothing. The error is reported on standard
// error and by `pageloom_last_error`. In a forked child and during exit, a free does nothing.
//
// # Safety
//
// `stream` is null or a stream of `device`. No work on the block is queued afterwards.
void pageloom_free(void *ptr, size_t size, int device, void *stream);

// As `pageloom_malloc`, but allocates from `pool`, which must be a pool of `device`, and writes the
// address to `ptr`. `alignment` is a power of two up to 1 GiB, or 0 for the default of 512.
//
// The flags are `PAGELOOM_NO_SPILL`, `PAGELOOM_FOR_ANOTHER_THREAD`, and at most one of
// `PAGELOOM_LASTING_STREAM` and `PAGELOOM_TRANSIENT_STREAM`.
//
// # Safety
//
// As for `pageloom_malloc`, and `ptr` can be written.
pageloom_status pageloom_allocate(pageloom_pool pool,
                                  size_t size,
                                  size_t alignment,
                                  int device,
                                  void *stream,
                                  uint32_t flags,
                                  void **ptr);

// As `pageloom_malloc`, for a caller that names no stream, like a caller of `cudaMalloc`. Any stream can
// use the block at once, so the call may wait for earlier work on that memory. A freed block is not
// reused until all work that was queued on the device at the free has finished.
//
// # Safety
//
// `ptr` can be written.
pageloom_status pageloom_allocate_for_any_stream(size_t size, int device, void **ptr);

// Allocates a block of a fixed or custom `pool` at the address `ptr`, to restore an earlier state. A
// block of `stream` must have been there before. The call fails unless all `size` bytes are free.
//
// # Safety
//
// As for `pageloom_malloc`.
pageloom_status pageloom_allocate_at(pageloom_pool pool,
                                     void *ptr,
                                     size_t size,
                                     int device,
                                     void *stream,
                                     uint32_t flags);

// Frees a block of any pool and device, in the order of the stream that it was allocated on. It also
// frees growable buffers and imports. `size` and `device`, unless null, receive the block's size and
// device.
//
// For an ordinary free, `keeper` is `PAGELOOM_ALLOCATOR`. If captured graphs still use the block,
// `keeper` is the fixed or custom pool of those graphs, on any device. The block is then not reused
// outside that pool until the pool is destroyed.
//
// # Safety
//
// - After the call, only the graphs of `keeper` queue work on the block.
// - `size` and `device` are null or can be written.
// - If `keeper` is a pool, some blocks need their streams to live until `keeper` is destroyed outside
//   any capture. These are growable buffers, the blocks of a whole, plain or shareable pool, and the
//   blocks of a pool over another pool.
pageloom_status pageloom_deallocate(void *ptr, pageloom_pool keeper, size_t *size, int *device);

// Records that a block is also used on `stream`, which is a stream of `device`. A freed block is not
// reused until `stream` has finished the work that it had at the free.
//
// With `PAGELOOM_TRANSIENT_STREAM`, `stream` is ignored. A freed block is then not reused until all work
// that was queued on `device` at the free has finished.
//
// # Safety
//
// `stream` is null or a stream of `device`, and is not destroyed before the block is freed.
pageloom_status pageloom_record_stream(void *ptr, int device, void *stream, uint32_t flags);

// Creates a custom pool: a fixed pool whose blocks lie in chunks that `allocate` returns. The chunks
// have the sizes that PyTorch's allocator would request, and do not count against the cap.
//
// Destroying the pool releases its empty chunks. The other chunks are released by a later trim, or after
// the pool's last block is freed.
//
// `allocate` and `deallocate` may call this library. A block that serves as a chunk cannot be freed by
// any other call.
//
// # Safety
//
// `pool` can be written. Until all chunks are released, any thread can call `allocate` and `deallocate`
// with `context`. Neither function unwinds.
pageloom_status pageloom_pool_create_custom(pageloom_allocate_fn allocate,
                                            pageloom_deallocate_fn deallocate,
                                            void *context,
                                            int device,
                                            pageloom_pool *pool);

// As `pageloom_pool_create_custom`, with the flags `PAGELOOM_UNDER_CAP`, `PAGELOOM_NO_SPLIT` and
// `PAGELOOM_OUTSIDE_TAGS`.
//
// # Safety
//
// As for `pageloom_pool_create_custom`.
pageloom_status pageloom_pool_create_custom_with(pageloom_allocate_fn allocate,
                                                 pageloom_deallocate_fn deallocate,
                                                 void *context,
                                                 int device,
                                                 uint32_t flags,
                                                 pageloom_pool *pool);

// Creates an empty buffer for work on `stream`. It can grow to `capacity` bytes without changing its
// address. A `page_size` of 0 selects the default. Free the buffer, and record it on other streams, as
// you would a block.
//
// # Safety
//
// As for `pageloom_malloc`, and `ptr` can be written.
pageloom_status pageloom_growable_create(size_t capacity,
                                         size_t page_size,
                                         int device,
                                         void *stream,
                                         void **ptr);

// Creates a buffer for work on `stream` that starts with the first `size` bytes of the buffer at `ptr`,
// its parent. The fork sees what the work already queued on the parent's streams writes. It has the
// parent's device, capacity and page size. Each buffer can be resized, forked or freed independently.
//
// The pages that lie wholly within `size` are shared, and the rest is copied. Neither buffer may write
// to a shared page, or be resized to end inside one. On a device without aliasing all bytes are copied,
// and `shared_bytes` stays 0.
//
// # Safety
//
// `stream` is as for `pageloom_malloc`, and `forked` can be written.
pageloom_status pageloom_growable_fork(void *ptr, size_t size, void *stream, void **forked);

// Resizes a buffer. Growing commits the bytes from the old size up to `size`. Otherwise every page
// beyond `size` is decommitted.
pageloom_status pageloom_growable_resize(void *ptr, size_t size);

// Commits the pages that cover `size` bytes at `offset`. Pages that are already committed keep their
// contents.
pageloom_status pageloom_growable_commit(void *ptr, size_t offset, size_t size);

// Decommits each page that lies wholly within `size` bytes at `offset`. Work that is already queued on
// the buffer's streams can still use those pages.
pageloom_status pageloom_growable_decommit(void *ptr, size_t offset, size_t size);

// Writes a buffer's sizes to `info`. Pass `sizeof *info` as `info_size`.
//
// # Safety
//
// `info_size` bytes can be written at `info`.
pageloom_status pageloom_growable_get_info(void *ptr, struct pageloom_growable_info *info, size_t info_size);

// Writes the statistics of `pool` to `stats`. `pool` is `PAGELOOM_ALLOCATOR`, for the allocator of
// `device`, or a pool from `pageloom_pool_create_over`. Pass `sizeof *stats` as `stats_size`.
//
// # Safety
//
// `stats_size` bytes can be written at `stats`.
pageloom_status pageloom_get_stats(pageloom_pool pool,
                                   int device,
                                   struct pageloom_stats *stats,
                                   size_t stats_size);

// Resets the peak statistics of `device` to the current values.
pageloom_status pageloom_reset_peaks(int device);

// Finds the live block that `ptr` lies in. If there is none, `base` is null. Pass `sizeof *owner`
// as `owner_size`.
//
// # Safety
//
// `owner_size` bytes can be written at `owner`.
pageloom_status pageloom_owner_of(const void *ptr, struct pageloom_owner *owner, size_t owner_size);

// Calls `visit` for each extent of `device`, with no lock held. The extents are:
//
// - the backed ranges of the allocator and of its fixed pools;
// - each chunk of a custom pool, even an empty one;
// - each live block of any other pool.
//
// # Safety
//
// `visit` can be called with `context`, and does not unwind.
pageloom_status pageloom_walk(int device, pageloom_visit_fn visit, void *context);

// The message of this thread's latest failure, or an empty string. It is valid until the next failure.
const char *pageloom_last_error(void);

// The code of this thread's latest failure, or `PAGELOOM_OK` if it has had none.
pageloom_status pageloom_last_status(void);

// Creates an empty pool on `device`. Its device memory counts against the allocator's cap.
//
// # Safety
//
// `pool` can be written.
pageloom_status pageloom_pool_create(pageloom_pool_kind kind, int device, pageloom_pool *pool);

// Creates a pool over another pool, `upstream`, and keeps `upstream` alive. The new pool allocates large
// chunks from `upstream`, and divides them into blocks. It takes `initial_bytes` at once, and never
// holds more than `max_bytes`, which may be `SIZE_MAX`.
//
// # Safety
//
// `pool` can be written.
pageloom_status pageloom_pool_create_over(pageloom_pool upstream,
                                          size_t initial_bytes,
                                          size_t max_bytes,
                                          int device,
                                          pageloom_pool *pool);

// Finds the pool to allocate from on `stream`, for a library that does not announce its graph captures.
// The result is `PAGELOOM_ALLOCATOR` unless the stream is capturing. Each capture gets a fixed pool of
// its own, which Pageloom destroys some time after the graph is destroyed.
//
// From this call until the capture ends, Pageloom makes no driver call that would break the capture.
//
// # Safety
//
// `stream` is null or a stream of `device`, and `pool` can be written.
pageloom_status pageloom_pool_for_stream(int device, void *stream, pageloom_pool *pool);

// Waits until the pool's earlier frees have taken effect, and releases the memory that it need not hold.
pageloom_status pageloom_pool_drain(pageloom_pool pool);

// Turns the pages of the destroyed fixed pools of `device` into idle pages, and may wait for the device
// to do so. Without this call, they become idle when a later request finds that the device has finished
// its work.
pageloom_status pageloom_reclaim(int device);

// Destroys a pool. Its live blocks stay valid, and can be freed as before.
pageloom_status pageloom_pool_destroy(pageloom_pool pool);

// Says whether graphs may use the idle memory of a fixed or custom pool, as they may at first. If none does, a
// request that would fail takes that memory.
//
// # Safety
//
// While `has_graphs` is 0, no graph that was captured in the pool is launched, and none is captured there.
pageloom_status pageloom_pool_set_has_graphs(pageloom_pool pool,
                                             int has_graphs);

// The library's version, such as `0.2.0`.
const char *pageloom_version(void);

// Adds settings such as `cap=20GiB,slack=2%` to those in `PAGELOOM_CONF`, and checks both. It loads no
// driver. Call it before the first use of a device. After that, it accepts only `""` or a repeat of the
// latest settings.
//
// # Safety
//
// `settings` is a C string.
pageloom_status pageloom_configure(const char *settings);

// Requires the backend `name`, as a framework's adapter must. It loads no driver. It fails if another
// backend is in use, or if `PAGELOOM_BACKEND` names another.
//
// # Safety
//
// `name` is a C string.
pageloom_status pageloom_require_backend(const char *name);

// Turns the setting `device_order` on, as a framework's adapter must. It loads no driver, and can be
// called at any time. From then on, a freed block stays mapped until all work that was queued on its
// device at the free has finished. Until then, only the block's own stream can reuse it.
pageloom_status pageloom_require_device_order(void);

// Loads the backend, and writes its name and its number of devices. The name is a static string.
//
// # Safety
//
// `name` and `device_count` can be written.
pageloom_status pageloom_backend(const char **name, int *device_count);

// Sets the cap: the most physical memory that may be held on `device`. Live blocks stay valid, even if
// they exceed the cap.
pageloom_status pageloom_set_cap(int device, size_t bytes);

// Sets the soft cap: idle pages are released to hold no more than `fraction` of the cap on `device`.
pageloom_status pageloom_set_soft_cap(int device, double fraction);

// Waits for the work that may still use freed blocks, and releases the idle pages of `device` to the
// driver. It also releases the empty chunks of destroyed custom pools, and the saved contents of tags that have
// no block. `device` can be
// `PAGELOOM_OPEN_DEVICES`.
pageloom_status pageloom_trim(int device);

// Lets the device `peer` read and write all existing and future blocks, growable buffers and imports of
// `device`. Plain allocations are not covered. On CUDA it creates no context on `peer`.
pageloom_status pageloom_add_peer(int device, int peer);

// Announces a graph capture on `device`. Until the matching `pageloom_end_capture`, Pageloom makes no
// driver call that would break the capture.
pageloom_status pageloom_begin_capture(int device);

// Announces the end of the capture that `pageloom_begin_capture` announced.
pageloom_status pageloom_end_capture(int device);

// Returns 1 if the process has asked Pageloom for any block, and otherwise 0.
int pageloom_has_been_used(void);

// Exports a block of a shareable pool, after waiting for the work on the block's stream. It writes a
// ticket: a C string with which any process of the same user can import the block, until the block is
// freed. For other blocks, see `PAGELOOM_EXPORT_IN_PLACE`.
//
// # Safety
//
// `PAGELOOM_TICKET_SIZE` bytes can be written at `ticket`.
pageloom_status pageloom_export(void *ptr, uint32_t flags, char *ticket);

// Withdraws a ticket that was made with `PAGELOOM_EXPORT_ONCE` and that nobody will import, so that it
// stops keeping its block alive. Any process can withdraw a ticket. The call does not wait.
//
// # Safety
//
// `ticket` is a C string.
pageloom_status pageloom_withdraw(const char *ticket);

// Writes this process's number for the device that a ticket's block is on. The exporter may use another
// number for that device. The result is -1 if the driver gives the device no UUID. The call fails if
// this process cannot see the device.
//
// # Safety
//
// `ticket` is a C string, and `device` can be written.
pageloom_status pageloom_ticket_device(const char *ticket, int *device);

// Maps another process's block on `device`. Get `device` from `pageloom_ticket_device`. `flags` is 0 or
// `PAGELOOM_READ_ONLY`, and a read-only ticket needs that flag. Free each import like a block. That free
// waits for the device.
//
// The call waits for the exporter to answer. A signal ends the wait with `PAGELOOM_INTERRUPTED`. A
// failed import does not use up the ticket.
//
// # Safety
//
// `ticket` is a C string, and `ptr` and `size` can be written.
pageloom_status pageloom_import(const char *ticket, int device, uint32_t flags, void **ptr, size_t *size);

// Waits for the device, and copies an ordinary block, or a tag's, into a new block that can be exported.
// Freeing the copy waits for the device. If the original is under a tag, that tag cannot sleep while the
// copy is live.
//
// # Safety
//
// The block stays live during the call, and `shareable` can be written.
pageloom_status pageloom_copy_to_shareable(void *ptr, void **shareable);

// Turns spilling off for all threads, until the matching `pageloom_end_no_spill`. A request that would
// spill fails as out of memory instead. Use it around a search for the largest batch size.
pageloom_status pageloom_begin_no_spill(void);

// Ends what `pageloom_begin_no_spill` began.
pageloom_status pageloom_end_no_spill(void);

// Waits for all work on `device`, and moves its live spilled blocks from the host to the device, as far
// as there is room. The blocks keep their addresses and contents. `still_spilled`, unless null, receives
// the bytes that are left on the host. If nothing is spilled, the call returns at once. It never opens a
// device that the process has not used.
//
// A write during the move would be lost. So the call moves nothing while another thread that has
// allocated on the device is running. It reports that once on standard error.
//
// A driver error loses no data, and the call can be repeated. If the error says that a page has no
// mapping, the call must be repeated.
//
// # Safety
//
// No other thread queues work on the device, or on its peers, during the call. `still_spilled` is null
// or can be written.
pageloom_status pageloom_bring_home(int device, size_t *still_spilled);

// As `pageloom_bring_home`. With the flag `PAGELOOM_OTHER_THREADS_IDLE`, it moves the blocks even while
// other threads are running.
//
// # Safety
//
// As for `pageloom_bring_home`.
pageloom_status pageloom_bring_home_with(int device, uint32_t flags, size_t *still_spilled);

// Makes later work on the stream `then` wait for the work that is already queued on `first`. The wait
// happens on the device.
//
// # Safety
//
// Both are null or streams of `device`.
pageloom_status pageloom_order_streams(int device, void *first, void *then);

// Blocks until all work on `device` has finished. It fails during a capture that Pageloom knows of.
pageloom_status pageloom_synchronize(int device);

// Writes a stream handle for the application's in-order `sycl::queue`. `queue` points to the result of
// `pageloom::native_queue`, from `pageloom_sycl.hpp`. Call it once for each queue.
//
// The first call for a `device` binds that number to the queue's device and context. That call must come
// before any other use of the number.
//
// # Safety
//
// `queue` can be read and `stream` written. The result of `native_queue` is never destroyed.
pageloom_status pageloom_adopt_sycl_queue(int device, const void *queue, void **stream);

// Sets this thread's tag. From now on, the blocks that the thread allocates from `PAGELOOM_ALLOCATOR`
// are under the tag `name`. If `name` is null, the thread uses the process's tag, if there is one.
//
// Blocks that the thread allocates from other pools are not under the tag. Unless such a pool is a
// `PAGELOOM_POOL_FIXED` or `PAGELOOM_POOL_FIXED_AWAKE`, or has `PAGELOOM_OUTSIDE_TAGS`, a live block of
// its device memory prevents the tag from sleeping.
//
// # Safety
//
// `name` is null or a C string.
pageloom_status pageloom_set_tag(const char *name);

// As `pageloom_set_tag`, with the flags `PAGELOOM_ALL_THREADS`, `PAGELOOM_WITH_FIXED_POOLS` and
// `PAGELOOM_ON_HOST`. Here a null `name` means no tag: the thread does not use the process's tag either.
//
// With `PAGELOOM_ON_HOST`, a new tag lives on the host until it is moved. That flag is refused for a tag
// that began on the device and currently lives there.
//
// # Safety
//
// `name` is null or a C string.
pageloom_status pageloom_choose_tag(const char *name, uint32_t flags);

// Sets a callback that runs before each use of this thread's tag. `choose` can then select the tag of
// the task that is running on the thread. Null removes the callback.
//
// # Safety
//
// `choose` can be called on this thread until it is replaced. Of this library's functions it calls only
// `pageloom_set_tag` and `pageloom_choose_tag`.
pageloom_status pageloom_set_tag_chooser(pageloom_choose_fn choose);

// Writes the flags that apply to this thread's next block or pool: `PAGELOOM_TAGGED` if a tag is in
// force, and `PAGELOOM_WITH_FIXED_POOLS` if a new fixed pool would sleep with that tag.
//
// # Safety
//
// `flags` can be written.
pageloom_status pageloom_tag_flags(uint32_t *flags);

// Writes the size of a tag's device pages, summed over all devices. For a tag that is awake, this is
// what a sleep releases. For a tag that is asleep, this is the most that a wake allocates.
//
// # Safety
//
// `name` is a C string, and `bytes` can be written.
pageloom_status pageloom_tag_bytes(const char *name, size_t *bytes);

// Puts a tag to sleep: waits for the work on its devices, saves its contents to host memory, and
// releases its pages to the driver. Its blocks keep their addresses and can be freed. The flags are
// `PAGELOOM_DROP_CONTENTS` and `PAGELOOM_MAY_BE_EMPTY`.
//
// # Safety
//
// `name` is a C string. Nothing touches the tag's blocks until a wake has succeeded.
pageloom_status pageloom_sleep(const char *name, uint32_t flags);

// As `pageloom_sleep`, but does not save the blocks whose addresses are in `discarded`, an array of
// `count` pointers. A pointer that is not the start of one of the tag's blocks is ignored.
//
// # Safety
//
// As for `pageloom_sleep`, and `count` pointers can be read at `discarded`.
pageloom_status pageloom_sleep_discarding(const char *name,
                                          uint32_t flags,
                                          void *const *discarded,
                                          size_t count);

// Wakes a tag: maps pages for its blocks again, and restores the saved contents. After a failure the tag
// is still asleep, and keeps its saved contents. `flags` is 0 or `PAGELOOM_FREE_SAVED`.
//
// # Safety
//
// `name` is a C string.
pageloom_status pageloom_wake(const char *name, uint32_t flags);

// Waits for the work on a tag's devices, and moves the tag to device memory or, with `PAGELOOM_ON_HOST`,
// to host memory. Its blocks keep their addresses and contents, and its later blocks are allocated in
// the new location. Its fixed pools stay on the device. If a device lacks room for all of the tag's
// blocks on it, none of those blocks moves.
//
// A write during the move would be lost. So the call fails while another thread that has allocated under
// the tag is running, unless `flags` has `PAGELOOM_OTHER_THREADS_IDLE`.
//
// A driver error loses no data, and the call can be repeated. If the error says that a page has no
// mapping, the call must be repeated.
//
// # Safety
//
// `name` is a C string. During the call nothing allocates under the tag, or queues work on its blocks.
pageloom_status pageloom_move_tag(const char *name, uint32_t flags);

// Frees the pinned host memory that the awake tags keep for their next sleep.
pageloom_status pageloom_free_saved(void);

// Waits until the process's pages fit on their devices, brings them back from the host, and begins a turn.
//
// Between its turns, the process's live pages go to the host if another Pageloom process of the same user needs the
// room. They keep their addresses and bytes. A process that takes no turns never loses a live page.
//
// Turns nest, and several threads can be in one at a time. `task` is 0 for the calling thread. A turn that ends on
// another thread needs a number of the caller's choice, below 2^63.
//
// If `has_begun` is not null, the call does not wait for another turn's end, and writes 1 or 0 there. The process
// keeps its place in the queue if it tries again within half a second.
//
// The status is `PAGELOOM_OUT_OF_MEMORY` if no turn's end would make room. No byte is lost.
//
// # Safety
//
// From the first turn on, the process queues work on Pageloom's blocks only within turns. `has_begun` is null or can
// be written.
pageloom_status pageloom_begin_turn(uint64_t task,
                                    uint32_t flags,
                                    int *has_begun);

// Ends a turn of `task`. It waits for no work.
pageloom_status pageloom_end_turn(uint64_t task);

// Calls `visit`, with no lock held, for the ordinary blocks of `device`, and for each tag, fixed pool
// and custom pool that has memory there. `device` can be `PAGELOOM_OPEN_DEVICES`.
//
// # Safety
//
// `visit` can be called with `context`, and does not unwind.
pageloom_status pageloom_walk_pools(int device, pageloom_usage_fn visit, void *context);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PAGELOOM_H */
