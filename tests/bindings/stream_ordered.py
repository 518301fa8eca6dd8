"""Programs that call CUDA's driver, and know nothing of Pageloom. Usage: stream_ordered.py CASE"""

import ctypes
import os
import sys
import threading
from ctypes import byref, c_uint64

MIB = 1 << 20
PER_THREAD = 2
INVALID_VALUE, OUT_OF_MEMORY = 1, 2
THRESHOLD, RESERVED, RESERVED_HIGH, USED, USED_HIGH = range(4, 9)
DRIVER = ctypes.CDLL("libcuda.so.1")
IS_STAND_IN = hasattr(DRIVER, "stand_in_pause")
IS_SERVED = "_PAGELOOM_USED" in os.environ or "PAGELOOM_TEST_SERVED" in os.environ


def code(function, *arguments):
    function = getattr(DRIVER, function) if isinstance(function, str) else function
    return function(*[c_uint64(each) if isinstance(each, int) else each for each in arguments])


def call(function, *arguments):
    assert (result := code(function, *arguments)) == 0, (function, result)


def made(function, *arguments):
    call(function, byref(result := c_uint64()), *arguments)
    return result.value


def stream():
    return made("cuStreamCreate", 1)


def stall(on):
    """Holds the stream's next work back. A stand-in is paused throughout."""
    if not IS_STAND_IN:
        call("cuLaunchHostFunc", on, ctypes.CDLL(None).usleep, 200_000)


def is_on_pages(address):
    if code("cuMemRetainAllocationHandle", byref(memory := c_uint64()), address) != 0:
        return False
    call("cuMemRelease", memory)
    return True


def filled(size, byte, on, allocate="cuMemAllocAsync"):
    address = made(allocate, size, on)
    assert not IS_SERVED or is_on_pages(address)
    call("cuMemsetD8Async", address, byte, size, on or PER_THREAD)
    return address


def read(address, on):
    call("cuMemcpyDtoHAsync_v2", byte := ctypes.create_string_buffer(1), address, 1, on)
    call("cuStreamSynchronize", on)
    return byte.raw[0]


def attribute(pool, which):
    call("cuMemPoolGetAttribute", pool, which, byref(value := c_uint64()))
    return value.value


def new_pool(handle_types=0, most_bytes=0):
    words = [1, handle_types, 1, 0, 0, 0, most_bytes]
    return made("cuMemPoolCreate", (ctypes.c_uint32 * 22)(*words))


def copy_late(source, on):
    """Returns a block that gets the first byte of `source`, after the stream's stall."""
    witness = made("cuMemAlloc_v2", 1)
    stall(on)
    call("cuMemcpyDtoDAsync_v2", witness, source, 1, on)
    return witness


def order_after(later, earlier):
    call("cuEventRecord", event := made("cuEventCreate", 2), earlier)
    call("cuStreamWaitEvent", later, event, 0)


def a_free_on_another_stream_is_in_that_streams_order():
    first, second = stream(), stream()
    block = filled(48 * MIB, 1, first)
    order_after(second, first)
    witness = copy_late(block, second)
    call("cuMemFreeAsync", block, second)
    assert read(filled(48 * MIB, 2, first), first) == 2
    assert read(witness, second) == 1


def a_stream_can_die_before_its_blocks():
    first = stream()
    kept, freed = filled(8 * MIB, 1, first), filled(40 * MIB, 2, first)
    witness = copy_late(freed, first)
    call("cuMemFreeAsync", freed, first)
    call("cuStreamDestroy_v2", first)
    second = stream()
    assert read(filled(40 * MIB, 3, second), second) == 3
    call("cuCtxSynchronize")
    assert (read(kept, second), read(witness, second)) == (1, 2)
    call("cuMemFreeAsync", kept, second)


def each_thread_has_its_own_per_thread_stream():
    def looked_up(name):
        call("cuGetProcAddress_v2", name, byref(function := c_uint64()), 12_000, 2, 0)
        return ctypes.CFUNCTYPE(ctypes.c_int)(function.value)

    allocate, free = looked_up(b"cuMemAllocAsync"), looked_up(b"cuMemFreeAsync")
    witness = copy_late(block := filled(48 * MIB, 1, 0, allocate), PER_THREAD)
    call(free, block, 0)
    seen = []

    def overwrite():
        call("cuCtxSetCurrent", CONTEXT)
        seen.append(read(filled(48 * MIB, 2, 0, allocate), PER_THREAD))

    (thread := threading.Thread(target=overwrite)).start()
    thread.join()
    assert (seen, read(witness, PER_THREAD)) == ([2], 1)


def bad_calls_get_the_drivers_codes():
    on = stream()
    assert made("cuMemAllocAsync", 0, on) == 0
    assert code("cuMemAllocAsync", byref(c_uint64()), 1 << 46, on) == OUT_OF_MEMORY
    assert code("cuMemFreeAsync", 0, on) == 0
    assert code("cuMemFreeAsync", 0x1000, on) == INVALID_VALUE
    assert read(filled(MIB, 7, on), on) == 7


def either_free_finds_the_owner():
    on, pool = stream(), made("cuDeviceGetDefaultMemPool", 0)
    call("cuMemFreeAsync", made("cuMemAlloc_v2", MIB), on)
    block = filled(MIB, 1, on)
    assert read(block, on) == 1
    call("cuMemFree_v2", block)
    # NVIDIA's own pool does not report 0 at this point.
    assert attribute(pool, USED) == 0 or not IS_SERVED


def a_capture_and_an_exportable_pool_are_the_drivers():
    on, exportable = stream(), new_pool(handle_types=1)
    call("cuMemFreeAsync", filled(MIB, 1, on), on)
    reserved = attribute(default := made("cuDeviceGetDefaultMemPool", 0), RESERVED)
    block = made("cuMemAllocFromPoolAsync", 32 * MIB, exportable, on)
    assert attribute(exportable, USED) == 32 * MIB
    call("cuMemFreeAsync", block, on)
    call("cuStreamBeginCapture_v2", on, 0)
    call("cuMemFreeAsync", made("cuMemAllocAsync", 512 * MIB, on), on)
    call("cuStreamEndCapture", on, byref(c_uint64()))
    assert attribute(default, RESERVED) == reserved


def the_default_pool_counts_and_trims():
    on, pool = stream(), made("cuDeviceGetDefaultMemPool", 0)
    free_bytes = lambda: made("cuMemGetInfo_v2", byref(c_uint64()))  # noqa: E731
    blocks = [filled(16 * MIB, 1, on) for _ in range(3)]
    assert attribute(pool, USED) == 48 * MIB <= attribute(pool, RESERVED)
    before = free_bytes()
    for block in blocks:
        call("cuMemFreeAsync", block, on)
    call("cuStreamSynchronize", on)
    assert (attribute(pool, USED), attribute(pool, USED_HIGH)) == (0, 48 * MIB)
    assert attribute(pool, RESERVED) >= 48 * MIB
    # Other processes may use a real GPU.
    assert free_bytes() == before + 48 * MIB or not IS_STAND_IN
    call("cuMemPoolTrimTo", pool, 32 * MIB)
    assert 32 * MIB <= attribute(pool, RESERVED) < 48 * MIB
    call("cuMemPoolSetAttribute", pool, THRESHOLD, byref(c_uint64(0)))
    call("cuStreamSynchronize", on)
    assert attribute(pool, RESERVED) == 0 and attribute(pool, RESERVED_HIGH) >= 48 * MIB


def the_cap_and_a_pools_size_hold():
    on, small = stream(), new_pool(most_bytes=32 * MIB)
    assert code("cuMemAllocAsync", byref(c_uint64()), 65 * MIB, on) == OUT_OF_MEMORY
    assert is_on_pages(made("cuMemAllocFromPoolAsync", 32 * MIB, small, on))
    assert code("cuMemAllocFromPoolAsync", byref(c_uint64()), MIB, small, on) == OUT_OF_MEMORY


def idle_pages_make_way_for_a_plain_allocation():
    call("cuMemFreeAsync", filled(60 * MIB, 1, on := stream()), on)
    made("cuMemAlloc_v2", 100 * MIB)


def a_block_is_on_its_streams_device_and_a_peer_gets_access():
    def has_access(address, device):
        return made("cuMemGetAccess", (ctypes.c_int * 2)(1, device), address) != 0

    call("cuCtxPushCurrent_v2", made("cuDevicePrimaryCtxRetain", 1))
    of_the_second = stream()
    made("cuCtxPopCurrent_v2")
    block = filled(MIB, 1, of_the_second)
    assert (has_access(block, 0), has_access(block, 1)) == (False, True)
    call("cuMemPoolSetAccess", made("cuDeviceGetDefaultMemPool", 1), (ctypes.c_int * 3)(1, 0, 3), 1)
    assert has_access(block, 0) and has_access(filled(32 * MIB, 1, of_the_second), 0)
    call("cuMemFreeAsync", block, stream())


def another_context_is_the_drivers():
    made("cuCtxCreate_v2", 0, 0)
    block = made("cuMemAllocAsync", 128 * MIB, on := stream())
    call("cuMemFreeAsync", block, on)


def python_has_the_same_allocator():
    import pageloom

    filled(40 * MIB, 1, stream())
    assert pageloom.Allocator().stats().live_bytes == 40 * MIB


def nothing():
    pass


call("cuInit", 0)
call("cuCtxSetCurrent", CONTEXT := made("cuDevicePrimaryCtxRetain", 0))
if IS_STAND_IN:
    DRIVER.stand_in_pause(True)
globals()[sys.argv[1]]()
