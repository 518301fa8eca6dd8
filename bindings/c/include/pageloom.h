// Pageloom: a GPU allocator that moves idle pages to where they are needed. See docs/c.md.
// Made by ci/header from bindings/c/abi; do not edit.
//
// Any thread can call any function. A call that fails changes nothing, and leaves its cause in
// pageloom_last_error().

#ifndef PAGELOOM_H
#define PAGELOOM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A flag of `pageloom_allocate`: the request runs out of memory rather than spill. It is a first try,
// so its failure is left out of a recorded trace.
#define PAGELOOM_NO_SPILL 1028

// A flag of `pageloom_allocate`: this thread works only while another thread waits for it, as
// autograd's threads do. So it does not keep that thread from moving a tag, or bringing blocks home.
#define PAGELOOM_FOR_ANOTHER_THREAD 8388608

// A flag of a custom pool: its chunks count in the device's statistics, and against a cap that is
// below the device's size. Idle pages make way for them. Those that are in use when the pool is
// destroyed go back only in a later trim.
#define PAGELOOM_UNDER_CAP 1048577

// A flag of a custom pool: each block has a chunk to itself.
#define PAGELOOM_NO_SPLIT 2097154

// A flag of a custom pool: its blocks keep no tag awake. They do not sleep either.
#define PAGELOOM_OUTSIDE_TAGS 4194308

// A flag of an owner: `pageloom_export` takes the block.
#define PAGELOOM_EXPORTABLE 1

// In place of a device, where a function says so: each device that the process has used.
#define PAGELOOM_OPEN_DEVICES -2

// A flag: the importer can only read.
#define PAGELOOM_READ_ONLY 131073

// A flag of `pageloom_export`: the ticket is for one importer, and keeps the memory until it is
// opened or withdrawn, after the free too. That suits a block that is sent through a queue.
#define PAGELOOM_EXPORT_ONCE 262146

// A flag of `pageloom_export`: the block may be any in the allocator's pages, a tag's or a fixed
// pool's too. An importer maps whole pages, so it can reach the block's neighbours. The call waits
// for nothing. The ticket is good for any number of importers while the block is live or one of
// them has it, and with `PAGELOOM_EXPORT_ONCE` it also keeps the block until it is first used.
// A block that has other memory gives `PAGELOOM_UNSUPPORTED`, unless it is shareable.
#define PAGELOOM_EXPORT_IN_PLACE 524292

// Every ticket fits into so many bytes, with its closing zero.
#define PAGELOOM_TICKET_SIZE 256

// A flag: the stream is never destroyed. That spares a fence and a question to the driver
// whenever it has no live block.
#define PAGELOOM_LASTING_STREAM 257

// A flag: the stream may be destroyed before its blocks are freed, so it is touched only by a call
// that passes it in, and by an export. Other streams get its freed memory only behind all work
// that is queued on the device.
#define PAGELOOM_TRANSIENT_STREAM 514

// A flag of `pageloom_choose_tag`: the choice is the process's, and holds for each thread that has
// made none of its own.
#define PAGELOOM_ALL_THREADS 2049

// A flag of `pageloom_choose_tag`: a fixed pool that is made under the tag sleeps with it.
#define PAGELOOM_WITH_FIXED_POOLS 4098

// A flag of `pageloom_choose_tag` and `pageloom_move_tag`: the tag lives on the host. Its blocks stand
// on host pages, at device addresses. Work on them is exact, and many times slower.
#define PAGELOOM_ON_HOST 8196

// A flag of `pageloom_sleep`: the contents are not saved, and are unspecified after the wake.
#define PAGELOOM_DROP_CONTENTS 16385

// A flag of `pageloom_sleep`: a tag that holds nothing is not reported on standard error.
#define PAGELOOM_MAY_BE_EMPTY 32770

// A flag of `pageloom_wake`: the host memory that was saved to is freed, not kept for next time.
#define PAGELOOM_FREE_SAVED 65537

// A flag of `pageloom_move_tag` and `pageloom_bring_home_with`: the caller has made sure that no other
// thread uses the memory during the call.
#define PAGELOOM_OTHER_THREADS_IDLE 16777216

// A result of `pageloom_tag_flags`: a tag is in force.
#define PAGELOOM_TAGGED 33554432

// `PAGELOOM_OK`, or what went wrong. Later releases may add codes.
typedef int32_t pageloom_status;

// Names a pool. No number is used twice.
typedef uint64_t pageloom_pool;

// Gives `size` bytes of device memory that any stream can use at once, at a multiple of 512, or null.
typedef void *(*pageloom_allocate_fn)(void *context, size_t size);

// Takes back memory that no work uses.
typedef void (*pageloom_deallocate_fn)(void *context, void *ptr, size_t size);

// A growable buffer's figures. Later releases may add fields at the end.
typedef struct pageloom_growable_info {
  // The size that it was last resized to.
  size_t size;
  // The size of its pages.
  size_t page_size;
  // The bytes of all pages that are committed.
  size_t committed_bytes;
  // The part of those that a fork has shared, and that must not be written.
  size_t shared_bytes;
} pageloom_growable_info;

// An allocator's figures at one moment. Later releases may add fields at the end.
typedef struct pageloom_stats {
  // The bytes asked for by blocks that were not freed.
  uint64_t live_bytes;
  // The most that `live_bytes` has been.
  uint64_t peak_live_bytes;
  // How many blocks were not freed.
  uint64_t live_block_count;
  // The bytes of freed blocks that wait for a stream, or a graph, that used them.
  uint64_t deferred_bytes;
  // The part of `live_bytes` that is asleep, and so is not held.
  uint64_t sleeping_bytes;
  // All physical memory: live, deferred or idle.
  uint64_t held_bytes;
  // The most that `held_bytes` has been.
  uint64_t peak_held_bytes;
  // The most that `held_bytes` may be.
  uint64_t cap_bytes;
  // The size of the device's memory.
  uint64_t device_bytes;
  // How many pages make up `held_bytes`.
  uint64_t page_count;
  // How often memory was obtained.
  uint64_t created_count;
  // All bytes that were ever obtained.
  uint64_t created_bytes;
  // The addresses that are reserved.
  uint64_t reserved_bytes;
  // How many mappings there are besides each page's own.
  uint64_t spare_mapping_count;
  // How many requests no free block of their stream fitted.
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
  // The most that `spilled_bytes` has been.
  uint64_t peak_spilled_bytes;
  // How many blocks were spilled, wholly or in part.
  uint64_t spill_count;
  // All host pages: live, idle, or made ahead. They are no part of `held_bytes`.
  uint64_t held_host_bytes;
  // The part of `held_bytes` that was created for requests of up to 1 MiB.
  uint64_t held_small_bytes;
  // How many requests found no room at first, and went on to wait for freed memory, spill or fail.
  uint64_t retry_count;
  // The time that was spent in the driver's memory calls, in nanoseconds.
  uint64_t driver_nanoseconds;
} pageloom_stats;

// Who can use a block.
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
  // Who can use it.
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

// A run of addresses that memory stands behind. Later releases may add fields at the end.
typedef struct pageloom_extent {
  // Its first address.
  void *ptr;
  // Its size in bytes.
  size_t size;
  // The pool that has it now, or `PAGELOOM_ALLOCATOR`.
  pageloom_pool pool;
  // The stream that has it now.
  void *stream;
  // Its live blocks, in order.
  const struct pageloom_block *blocks;
  // How many those are.
  size_t block_count;
  // Whether it serves the requests of up to 1 MiB.
  bool is_for_small_blocks;
} pageloom_extent;

// Is shown one extent, which lasts until it returns.
typedef void (*pageloom_visit_fn)(void *context, const struct pageloom_extent *extent);

// What a pool's blocks are.
typedef int32_t pageloom_pool_kind;

// Chooses the calling thread's tag.
typedef void (*pageloom_choose_fn)(void);

// The bytes of one pool or tag on one device. Later releases may add fields at the end.
typedef struct pageloom_usage {
  // Its number, or `PAGELOOM_ALLOCATOR` for the ordinary blocks.
  pageloom_pool pool;
  // The name of the tag that it is or sleeps with, or null.
  const char *tag;
  // Its device.
  int device;
  // `PAGELOOM_POOL_FIXED`, `PAGELOOM_POOL_CUSTOM`, or 0 for the ordinary blocks and for a tag's.
  pageloom_pool_kind kind;
  // The bytes asked for by blocks that were not freed.
  uint64_t live_bytes;
  // Its memory on the device. Any pool may take the idle pages of a tag or of the ordinary blocks.
  uint64_t held_bytes;
  // The part of `live_bytes` that is asleep.
  uint64_t sleeping_bytes;
  // The part of `live_bytes` that is on host pages.
  uint64_t live_host_bytes;
} pageloom_usage;

// Is shown one pool's bytes, which last until it returns.
typedef void (*pageloom_usage_fn)(void *context, const struct pageloom_usage *usage);

// The device's own memory.
#define PAGELOOM_MEMORY_DEVICE 0

// Pinned host memory.
#define PAGELOOM_MEMORY_HOST 1

// Shared memory, which CUDA calls managed.
#define PAGELOOM_MEMORY_SHARED 2

// Their pages stay where they are, idle or not, as a captured graph needs.
#define PAGELOOM_POOL_FIXED 1

// Each has physical memory of its own, in one mapping.
#define PAGELOOM_POOL_WHOLE 2

// Each is an ordinary allocation of the driver's.
#define PAGELOOM_POOL_PLAIN 3

// Each is an allocation of pinned host memory. It does not count against the device's cap.
#define PAGELOOM_POOL_PLAIN_HOST 4

// Each is an allocation of shared (managed) memory. It does not count against the device's cap.
#define PAGELOOM_POOL_PLAIN_SHARED 5

// Each starts as zeros, and can be exported to another process.
#define PAGELOOM_POOL_SHAREABLE 6

// As `PAGELOOM_POOL_FIXED`, but the pool sleeps with no tag, even if it is made under one.
#define PAGELOOM_POOL_FIXED_AWAKE 8

// The call did what it says.
#define PAGELOOM_OK 0

// The device, or the cap, has no room.
#define PAGELOOM_OUT_OF_MEMORY 1

// The driver has no more addresses to reserve.
#define PAGELOOM_OUT_OF_ADDRESS_SPACE 2

// The call breaks its contract.
#define PAGELOOM_INVALID_ARGUMENT 3

// The device or its driver cannot do this.
#define PAGELOOM_UNSUPPORTED 4

// The device can no longer be used: it has failed, or the process was forked or is exiting.
#define PAGELOOM_DEVICE_LOST 5

// The driver is not installed, is too old or has no device.
#define PAGELOOM_DRIVER_MISSING 6

// Any other failure.
#define PAGELOOM_FAILED 7

// A signal has ended a wait for another process. Nothing has changed, so the call can be repeated.
#define PAGELOOM_INTERRUPTED 8

// In a `pageloom_usage`: a pool from `pageloom_pool_create_custom`.
#define PAGELOOM_POOL_CUSTOM 7

// In place of a pool: the device's own allocator.
#define PAGELOOM_ALLOCATOR 0

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Allocates `size` bytes, aligned to 512, for work that is queued on `stream` from now on. It
// returns null if it fails: see `pageloom_last_error`. This is PyTorch's hook signature.
//
// # Safety
//
// `stream` is null or a stream of `device`, and is not destroyed before the block is freed. On the
// host backend any value names a stream that has no work.
void *pageloom_malloc(size_t size, int device, void *stream);

// Frees a block behind the work on `stream` and on the stream that it was allocated on, and waits
// for neither. Null is ignored, and `size` may be 0. This is PyTorch's hook signature.
//
// A second free, or one of an unknown pointer, changes nothing. It is reported on standard error
// and by `pageloom_last_error`. In a forked child and during exit, a free does nothing.
//
// # Safety
//
// `stream` is null or a stream of `device`. No work on the block is queued afterwards.
void pageloom_free(void *ptr, size_t size, int device, void *stream);

// As `pageloom_malloc`, from a `pool` of `device`, at a multiple of `alignment`, which is 0 or a
// power of two up to 1 GiB. `flags` can have `PAGELOOM_LASTING_STREAM` or
// `PAGELOOM_TRANSIENT_STREAM`, and `PAGELOOM_NO_SPILL` and `PAGELOOM_FOR_ANOTHER_THREAD`.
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

// As `pageloom_malloc`, for a caller that names no stream, as with the driver's own allocation. Any
// stream can use the block at once, for which the call may wait. After its free, the block is not reused
// until all work that was queued on the device by then has finished.
//
// # Safety
//
// `ptr` can be written.
pageloom_status pageloom_allocate_for_any_stream(size_t size,
                                                 int device,
                                                 void **ptr);

// Makes a block of a fixed or custom `pool` live again where one of `stream` has been, to restore an earlier
// state. It fails unless all of it is free there.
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

// Frees a block of any pool and device, in the order of the stream that it was allocated on, or a
// growable buffer, or an import.
// Unless they are null, `size` and `device` get the block's.
//
// `keeper` is `PAGELOOM_ALLOCATOR`, or a fixed or custom pool, of any device, whose graphs use the
// block. The block is then not reused outside that pool while the pool lives.
//
// # Safety
//
// No work on the block is queued afterwards, but by the graphs of `keeper`. `size` and `device`
// are null or can be written. If `keeper` gets a block of a whole, plain, shareable or cutting pool,
// or a growable buffer, its streams live until `keeper` is destroyed outside any capture.
pageloom_status pageloom_deallocate(void *ptr,
                                    pageloom_pool keeper,
                                    size_t *size,
                                    int *device);

// Says that a block is also used on `stream`, which is one of `device`. After the free, the block
// is not reused until that stream has passed the point of the free. With `PAGELOOM_TRANSIENT_STREAM`,
// `stream` is not looked at, and the block is not reused until all work that `device` has queued
// at the free has finished.
//
// # Safety
//
// `stream` is null or a stream of `device`, and is not destroyed before the block is freed.
pageloom_status pageloom_record_stream(void *ptr,
                                       int device,
                                       void *stream,
                                       uint32_t flags);

// Makes a fixed pool that cuts its blocks from chunks of the application's memory, outside the cap.
// It asks for the sizes that PyTorch's allocator would. When it is destroyed it gives back the empty
// chunks, and the others in a later trim or after its last block. The functions may use this library:
// no other call can free what they have given the pool.
//
// # Safety
//
// `pool` can be written. Until the memory is back, any thread can call both functions with
// `context`. They do not unwind.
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

// Reserves an empty buffer that can grow to `capacity` bytes at one address, for work on `stream`.
// A `page_size` of 0 chooses one. It is freed, and recorded on other streams, as a block is.
//
// # Safety
//
// As for `pageloom_malloc`, and `ptr` can be written.
pageloom_status pageloom_growable_create(size_t capacity,
                                         size_t page_size,
                                         int device,
                                         void *stream,
                                         void **ptr);

// Makes a new buffer for work on `stream`, which starts with the first `size` bytes of the one at
// `ptr`, as the work that is queued on that one's streams leaves them. It has the same device,
// capacity and page size. Either can be resized, forked or freed without the other.
//
// The pages that lie wholly within `size` are shared, and the rest is copied. Neither buffer may
// write a shared page, nor be resized to end inside one. A device without aliasing copies all, and
// `shared_bytes` stays 0.
//
// # Safety
//
// `stream` is as for `pageloom_malloc`, and `forked` can be written.
pageloom_status pageloom_growable_fork(void *ptr, size_t size, void *stream, void **forked);

// Commits the bytes from the buffer's size up to `size`, or gives back every page beyond `size`.
pageloom_status pageloom_growable_resize(void *ptr, size_t size);

// Puts a page behind each of `size` bytes at `offset`. Committed pages keep their contents.
pageloom_status pageloom_growable_commit(void *ptr, size_t offset, size_t size);

// Gives back each page that lies wholly within `size` bytes at `offset`, behind the work that is
// queued on the buffer's streams now.
pageloom_status pageloom_growable_decommit(void *ptr, size_t offset, size_t size);

// Gives a buffer's figures. Pass `sizeof *info` as `info_size`.
//
// # Safety
//
// `info_size` bytes can be written at `info`.
pageloom_status pageloom_growable_get_info(void *ptr,
                                           struct pageloom_growable_info *info,
                                           size_t info_size);

// Gives the figures of the allocator of `device`, or of a pool from `pageloom_pool_create_over`.
// Pass `sizeof *stats` as `stats_size`.
//
// # Safety
//
// `stats_size` bytes can be written at `stats`.
pageloom_status pageloom_get_stats(pageloom_pool pool,
                                   int device,
                                   struct pageloom_stats *stats,
                                   size_t stats_size);

// Starts the peaks of `device` again from the present figures.
pageloom_status pageloom_reset_peaks(int device);

// Finds the live block that `ptr` lies in. If there is none, `base` is null. Pass `sizeof *owner`
// as `owner_size`.
//
// # Safety
//
// `owner_size` bytes can be written at `owner`.
pageloom_status pageloom_owner_of(const void *ptr, struct pageloom_owner *owner, size_t owner_size);

// Calls `visit`, with no lock held, for each extent of the allocator of `device` and of its fixed
// pools, and for each chunk of a custom pool, empty or not. Each live block of any other pool is
// shown as an extent of its own.
//
// # Safety
//
// `visit` can be called with `context`, and does not unwind.
pageloom_status pageloom_walk(int device, pageloom_visit_fn visit, void *context);

// The cause of this thread's latest failure, or an empty text. It lasts until the next failure.
const char *pageloom_last_error(void);

// The code of this thread's latest failure, or `PAGELOOM_OK` if it has had none.
pageloom_status pageloom_last_status(void);

// Makes an empty pool on `device`. Its device memory counts against the allocator's cap.
//
// # Safety
//
// `pool` can be written.
pageloom_status pageloom_pool_create(pageloom_pool_kind kind, int device, pageloom_pool *pool);

// Makes a pool that cuts its blocks from large blocks of `upstream`, which it keeps alive. It takes
// `initial_bytes` at once, and never more than `max_bytes`, which may be `SIZE_MAX`.
//
// # Safety
//
// `pool` can be written.
pageloom_status pageloom_pool_create_over(pageloom_pool upstream,
                                          size_t initial_bytes,
                                          size_t max_bytes,
                                          int device,
                                          pageloom_pool *pool);

// Gives the pool to allocate from on `stream`, for a library that announces no capture. That is
// `PAGELOOM_ALLOCATOR` unless the stream is capturing. Each capture gets a fixed pool of its own, which
// this library destroys some time after the graph is gone.
//
// From this call until the capture ends, nothing is done that would break the capture.
//
// # Safety
//
// `stream` is null or a stream of `device`, and `pool` can be written.
pageloom_status pageloom_pool_for_stream(int device,
                                         void *stream,
                                         pageloom_pool *pool);

// Waits until the pool's frees have taken effect, and gives back what it then need not hold.
pageloom_status pageloom_pool_drain(pageloom_pool pool);

// Makes the pages of the destroyed fixed pools of `device` idle, which may take a wait for the device.
// Without this call, they become idle once a later request finds that the device has finished its work.
pageloom_status pageloom_reclaim(int device);

// Gives up a pool. Its live blocks stay valid, and can be freed as before.
pageloom_status pageloom_pool_destroy(pageloom_pool pool);

// The library's version, such as `0.1.0`.
const char *pageloom_version(void);

// Adds settings such as `cap=20GiB,slack=2%` to those in `PAGELOOM_CONF`, and checks both. It
// loads no driver. Call it before the first use of a device; afterwards only `""` is accepted.
//
// # Safety
//
// `settings` is a C string.
pageloom_status pageloom_configure(const char *settings);

// Insists on the backend `name`, as a framework's adapter must. It loads no driver, and fails if
// another backend is in use or is named by `PAGELOOM_BACKEND`.
//
// # Safety
//
// `name` is a C string.
pageloom_status pageloom_require_backend(const char *name);

// Turns the setting `device_order` on, as a framework's adapter must. It loads no driver, and can be
// called at any time. From then on a freed block stays mapped, and serves only its own stream, until
// all work that was queued on its device at the free has finished.
pageloom_status pageloom_require_device_order(void);

// Loads the backend, and gives its name and how many devices it has. The name lasts for ever.
//
// # Safety
//
// `name` and `device_count` can be written.
pageloom_status pageloom_backend(const char **name, int *device_count);

// Sets the most physical memory that may be held on `device`. Live blocks stay, whatever the cap.
pageloom_status pageloom_set_cap(int device, size_t bytes);

// Waits for the work before each free, and gives the idle pages of `device` back to the driver.
// Destroyed custom pools give back their empty chunks too. `device` can be `PAGELOOM_OPEN_DEVICES`.
pageloom_status pageloom_trim(int device);

// Lets the device `peer` read and write the blocks, growable buffers and imports of `device`, old
// and new, but for plain allocations. On CUDA it creates no context on `peer`.
pageloom_status pageloom_add_peer(int device, int peer);

// Until the matching `pageloom_end_capture`, nothing is done that would break a graph's capture.
pageloom_status pageloom_begin_capture(int device);

// Ends what `pageloom_begin_capture` began.
pageloom_status pageloom_end_capture(int device);

// Waits for the work on the stream of a block of a shareable pool, and writes a text by which any
// process of the same user can import it, until it is freed. For other blocks, see
// `PAGELOOM_EXPORT_IN_PLACE`.
//
// # Safety
//
// `PAGELOOM_TICKET_SIZE` bytes can be written at `ticket`.
pageloom_status pageloom_export(void *ptr, uint32_t flags, char *ticket);

// Says that nobody will open a ticket that was made with `PAGELOOM_EXPORT_ONCE`, so that it stops
// keeping its block. The exporter or any other process can say so, and it waits for nothing.
//
// # Safety
//
// `ticket` is a C string.
pageloom_status pageloom_withdraw(const char *ticket);

// Gives this process's number for the device that a ticket's block is on, which need not be the
// exporter's. It is -1 if the driver gives the device no UUID. It fails if this process cannot
// see that device.
//
// # Safety
//
// `ticket` is a C string, and `device` can be written.
pageloom_status pageloom_ticket_device(const char *ticket, int *device);

// Maps another process's block on `device`, which `pageloom_ticket_device` gives. `flags` is
// 0 or `PAGELOOM_READ_ONLY`, which a read-only ticket needs. Each import is ended by a free, which
// waits for the device. A signal ends the wait for an exporter that does not answer, with
// `PAGELOOM_INTERRUPTED`. After any failure the ticket is as good as before.
//
// # Safety
//
// `ticket` is a C string, and `ptr` and `size` can be written.
pageloom_status pageloom_import(const char *ticket,
                                int device,
                                uint32_t flags,
                                void **ptr,
                                size_t *size);

// Waits for the device, and copies an ordinary block into a new one that can be exported, and whose
// free waits for the device. The copy of a tag's block keeps the tag awake.
//
// # Safety
//
// The block stays live during the call, and `shareable` can be written.
pageloom_status pageloom_copy_to_shareable(void *ptr, void **shareable);

// Until the matching `pageloom_end_no_spill`, the requests of all threads run out of memory rather
// than spill. That suits a search for the largest batch.
pageloom_status pageloom_begin_no_spill(void);

// Ends what `pageloom_begin_no_spill` began.
pageloom_status pageloom_end_no_spill(void);

// Waits for all work on `device`, and moves its live spilled blocks to it, as far as there is room.
// They keep their addresses and their bytes. Unless it is null, `still_spilled` gets the bytes that
// are left on the host. With none spilled it returns at once, and it opens no device.
//
// A write that comes during the move would be lost. So while another thread that has allocated on the
// device is running, it moves nothing, and says so once on standard error.
//
// After a driver's error no byte is lost, and the call can be repeated. If the error says that a page
// has no mapping, it must be.
//
// # Safety
//
// No other thread queues work on the device, or on its peers, during the call. `still_spilled` is null
// or can be written.
pageloom_status pageloom_bring_home(int device,
                                    size_t *still_spilled);

// As `pageloom_bring_home`. With the flag `PAGELOOM_OTHER_THREADS_IDLE`, it moves the blocks whatever
// other threads are running.
//
// # Safety
//
// As for `pageloom_bring_home`.
pageloom_status pageloom_bring_home_with(int device,
                                         uint32_t flags,
                                         size_t *still_spilled);

// Makes later work on the stream `then` wait, on the device, for the work that is on `first` now.
//
// # Safety
//
// Both are null or streams of `device`.
pageloom_status pageloom_order_streams(int device, void *first, void *then);

// Blocks until all work on `device` has finished. It refuses to during a capture that it knows of.
pageloom_status pageloom_synchronize(int device);

// Gives a stream handle for the application's in-order `sycl::queue`. `queue` points to what
// `pageloom::native_queue` of `pageloom_sycl.hpp` returns. Call it once for each queue.
//
// The first call for a `device` makes that number name the queue's device, in the queue's context.
// It must come before any other use of the number.
//
// # Safety
//
// `queue` can be read and `stream` written. What `native_queue` returned is kept for good.
pageloom_status pageloom_adopt_sycl_queue(int device, const void *queue, void **stream);

// From now on, what this thread allocates from a device's own allocator is under the tag `name`,
// or, if that is null, under the process's tag or none. A block of any other pool but a fixed one
// keeps the tag awake.
//
// # Safety
//
// `name` is null or a C string.
pageloom_status pageloom_set_tag(const char *name);

// As `pageloom_set_tag`, with the flags `PAGELOOM_ALL_THREADS`, `PAGELOOM_WITH_FIXED_POOLS` and
// `PAGELOOM_ON_HOST`. The last makes a new tag live on the host until it is moved, and is refused for a
// tag that began on the device and lives there. A null `name` means no tag, for this thread even while the process has one.
//
// # Safety
//
// `name` is null or a C string.
pageloom_status pageloom_choose_tag(const char *name,
                                    uint32_t flags);

// Has `choose` called before each use of this thread's tag, so that it can choose the tag of whichever
// task is running on the thread. Null ends that.
//
// # Safety
//
// `choose` can be called on this thread until it is replaced. Of this library's functions it calls only
// `pageloom_set_tag` and `pageloom_choose_tag`.
pageloom_status pageloom_set_tag_chooser(pageloom_choose_fn choose);

// Gives the flags that bear on this thread's next block or pool: `PAGELOOM_TAGGED` if a tag is in force,
// and `PAGELOOM_WITH_FIXED_POOLS` if a new fixed pool would sleep with it.
//
// # Safety
//
// `flags` can be written.
pageloom_status pageloom_tag_flags(uint32_t *flags);

// Gives the bytes of a tag's pages in all devices' memory: what a sleep gives back or, while it is asleep,
// the most that a wake takes.
//
// # Safety
//
// `name` is a C string, and `bytes` can be written.
pageloom_status pageloom_tag_bytes(const char *name,
                                   size_t *bytes);

// Waits for the devices' work, and gives the pages of a tag back to the driver. Its blocks keep
// their addresses and can be freed. Their contents are saved to host memory. The flags are
// `PAGELOOM_DROP_CONTENTS` and `PAGELOOM_MAY_BE_EMPTY`.
//
// # Safety
//
// `name` is a C string. Nothing touches the tag's blocks until a wake has succeeded.
pageloom_status pageloom_sleep(const char *name, uint32_t flags);

// As `pageloom_sleep`, but the blocks that start at the `count` pointers in `discarded` are not
// saved. A pointer that starts no block of the tag has no effect.
//
// # Safety
//
// As for `pageloom_sleep`, and `count` pointers can be read at `discarded`.
pageloom_status pageloom_sleep_discarding(const char *name,
                                          uint32_t flags,
                                          void *const *discarded,
                                          size_t count);

// Puts pages behind the blocks of a tag again, and restores what was saved. If it fails, the tag
// is asleep and has what it saved. `flags` is 0 or `PAGELOOM_FREE_SAVED`.
//
// # Safety
//
// `name` is a C string.
pageloom_status pageloom_wake(const char *name, uint32_t flags);

// Waits for the devices' work, and moves a tag to them or, with `PAGELOOM_ON_HOST`, to the host. Its
// blocks keep their addresses and their bytes, and its later blocks lie there too. Its fixed pools stay
// on the device. If a device has no room for all of its part, none of that part moves.
//
// A write that comes during the move would be lost. So it refuses while another thread that has
// allocated under the tag is running, unless `flags` has `PAGELOOM_OTHER_THREADS_IDLE`.
//
// After a driver's error no byte is lost, and the call can be repeated. If the error says that a page
// has no mapping, it must be.
//
// # Safety
//
// `name` is a C string. During the call nothing allocates under the tag, or queues work on its blocks.
pageloom_status pageloom_move_tag(const char *name,
                                  uint32_t flags);

// Calls `visit`, with no lock held, for the ordinary blocks of `device`, and for each tag, fixed pool
// and custom pool that has memory there. `device` can be `PAGELOOM_OPEN_DEVICES`.
//
// # Safety
//
// `visit` can be called with `context`, and does not unwind.
pageloom_status pageloom_walk_pools(int device,
                                    pageloom_usage_fn visit,
                                    void *context);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PAGELOOM_H */
