"""Growable buffers, sleep, sharing and pools that stay put, under PyTorch."""

import ctypes
import pickle
from multiprocessing.reduction import ForkingPickler

import pageloom
import pytest

MIB = 1 << 20


def send(tensor):
    return pickle.loads(ForkingPickler.dumps(tensor))


def test_a_tensor_grows_in_place(torch, cupy):
    buffer = pageloom.GrowableBuffer(1024 * MIB)
    rows = torch.from_dlpack(buffer.view(torch.int32, (16, 16 * MIB)))
    for row in range(16):
        buffer.resize((row + 1) * 64 * MIB)
        rows[row] = row
    assert rows.amax(1).tolist() == rows.amin(1).tolist() == list(range(16))
    torch.cuda._sleep(200_000_000)
    last = rows[15].sum()
    buffer.resize(64 * MIB)
    assert last == 15 * 16 * MIB and cupy.from_dlpack(buffer).shape == (64 * MIB,)


@pytest.mark.real_gpu
@pytest.mark.parametrize("save", [True, False])
def test_a_graph_replays_after_the_wake(torch, save):
    inputs, name = torch.randn(16, 4096, device="cuda"), f"model {save}"
    with pageloom.tag(name):
        model = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096, device="cuda") for _ in range(8)])
    weights, graph = (
        {key: each.cpu() for key, each in model.state_dict().items()},
        torch.cuda.CUDAGraph(),
    )
    with torch.no_grad():
        expected = model(inputs)
        with torch.cuda.graph(graph):
            outputs = model(inputs)

    held = torch.cuda.memory_reserved()
    pageloom.sleep(name, save=save)
    assert torch.cuda.memory_reserved() <= held - 512 * MIB
    torch.ones(256 * MIB, device="cuda")
    pageloom.wake(name)
    if not save:
        model.load_state_dict(weights)
    graph.replay()
    assert torch.equal(outputs, expected)


@pytest.mark.real_gpu
def test_sharing_moves_a_storage_once(torch):
    tensor = torch.arange(1000.0, device="cuda")
    view, address = tensor[10:20:2], tensor.data_ptr()
    received = send(view)
    moved = tensor.data_ptr()
    assert moved != address and received.tolist() == [10, 12, 14, 16, 18]
    assert send(torch.nn.Parameter(tensor)).requires_grad and tensor.data_ptr() == moved
    received.zero_()
    assert tensor[10:14].tolist() == [0, 11, 0, 13]
    assert send(tensor[:0].clone()).shape == (0,) and send(tensor.to_sparse())._nnz() == 994
    with pytest.raises(pageloom.Error, match="another process's"):
        send(received)


def test_a_captured_tensor_is_not_moved_and_a_shared_one_does_not_sleep(torch, values):
    with pageloom.tag("shared"):
        early, late = torch.ones(8, device="cuda"), torch.ones(8, device="cuda")
    send(early)
    with pytest.raises(pageloom.Error, match="exported"):
        pageloom.sleep("shared")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = late.clone()
    for tensor in [late, total]:
        with pytest.raises(pageloom.Error, match="graph"):
            send(tensor)
    assert values(send(early)) == values(send(late.clone())) == {1}
    del graph
    assert values(send(late)) == {1}


@pytest.mark.real_gpu
def test_a_write_after_a_put_is_not_lost(torch):
    queue, tensor = (
        torch.multiprocessing.get_context("spawn").Queue(),
        torch.zeros(MIB, device="cuda"),
    )
    address = tensor.data_ptr()
    queue.put({"weights": [tensor]})
    assert tensor.data_ptr() != address
    for _ in range(1000):
        tensor += 1
    assert queue.get(timeout=60)["weights"][0].eq(1000).all()


@pytest.mark.real_gpu
def test_a_shrink_waits_for_an_array_on_another_stream(torch, stall):
    buffer = pageloom.GrowableBuffer(64 * MIB)
    buffer.resize(64 * MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.from_dlpack(buffer)
        stall()
        total = tensor.fill_(1).sum()
    buffer.resize(0)
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    assert total == 64 * MIB


@pytest.mark.alone
def test_a_tensor_outlives_its_killed_sender(torch, python):
    source = """
        import pageloom, torch, torch.multiprocessing as mp

        def sender(queue):
            pageloom.torch.install()
            queue.put(torch.full((1 << 30,), 3, dtype=torch.uint8, device="cuda"))
            mp.Event().wait()

        if __name__ == "__main__":
            queue = mp.get_context("spawn").Queue()
            process = mp.get_context("spawn").Process(target=sender, args=[queue])
            process.start()
            tensor = queue.get(timeout=120)
            process.kill()
            process.join()
            print(*[each.item() for each in tensor.cpu().aminmax()])
    """
    free = torch.cuda.mem_get_info()[0]
    assert python(source).stdout.split() == ["3", "3"]
    assert torch.cuda.mem_get_info()[0] > free - 64 * MIB


@pytest.mark.real_gpu
def test_the_driver_sees_all_of_a_whole_block(torch, block):
    pool = pageloom.torch.mem_pool(pageloom.WholeResource())
    with torch.cuda.use_mem_pool(pool):
        tensor = block(1024, 1)
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    inside = ctypes.c_uint64(tensor.data_ptr() + 700 * MIB)
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuMemGetAddressRange_v2(ctypes.byref(base), ctypes.byref(size), inside) == 0
    assert (base.value, size.value) == (tensor.data_ptr(), 1024 * MIB)
    assert [each["total_size"] for each in pool.snapshot()] == [1024 * MIB]
    del pool
    assert tensor[::4096].eq(1).all()


def test_old_style_ipc_accepts_a_plain_block(torch, cupy, block):
    pool = pageloom.torch.mem_pool(pageloom.PlainResource())
    with torch.cuda.use_mem_pool(pool):
        tensor = block(3)
    assert len(cupy.cuda.runtime.ipcGetMemHandle(tensor.data_ptr())) == 64
    assert torch.cuda.memory_reserved() >= torch.cuda.memory_allocated() >= 3 * MIB
