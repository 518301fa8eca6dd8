"""Tensors that are sent to other processes, by torch.multiprocessing and as servers send them."""

import functools
import gc
import multiprocessing
import os
import pickle
import subprocess
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pageloom
import pytest

MIB = 1 << 20


def pickled(tensor):
    return bytes(ForkingPickler.dumps(tensor))


def reduced(tensor):
    from torch.multiprocessing.reductions import reduce_tensor

    return reduce_tensor(tensor)


# How a tensor is sent, and the function that opens it in the other process.
both_ways = pytest.mark.parametrize(
    ("send", "opens"), [(pickled, "pickle.loads"), (reduced, "rebuild")], ids=["pickled", "reduced"]
)


@pytest.fixture(scope="module")
def running(start):
    """Gives the process of a name and an allocator, since each takes seconds to start."""
    return functools.cache(lambda name, allocator: start(allocator))


@pytest.fixture
def receiver(running, allocator_name):
    """A process with the same allocator, which lets go of `kept` after each test."""
    process = running("first", allocator_name)
    yield process
    process("kept = None")


def reserved_after_a_trim(torch):
    gc.collect()
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.any_allocator
@both_ways
def test_a_send_leaves_a_tensor_under_its_views(torch, block, values, receiver, send, opens):
    weight = block(8, 1)
    view, address = torch.from_dlpack(weight), weight.data_ptr()
    assert receiver(f"kept = {opens}(sent); values(kept)", sent=send(weight)) == {1}
    other = block(8, 2)
    assert weight.data_ptr() == address and values(view) == {1}
    receiver("kept.fill_(3); torch.cuda.synchronize()")
    assert (values(view), values(weight), values(other)) == ({3}, {3}, {2})


@pytest.mark.any_allocator
@both_ways
def test_a_tensor_arrives_with_its_type_and_layout(torch, receiver, send, opens):
    rows = torch.arange(1000.0).cuda().view(10, 100)
    sent = [rows[2], rows.t(), rows[:0]]
    sent += [torch.nn.Parameter(rows), torch.empty(0, 3, device="cuda")]
    described = "[(type(t), t.shape, t.requires_grad, t.detach().cpu().tolist()) for t in kept]"
    arrived = receiver(f"kept = list(map({opens}, sent)); {described}", sent=list(map(send, sent)))
    assert arrived == eval(described, {"kept": sent})


@pytest.mark.any_allocator
def test_servers_can_edit_the_tuple_and_share_a_storage(torch, block, receiver):
    weight = block(3, 4)
    function, arguments = reduced(weight)
    assert function is torch.multiprocessing.reductions.rebuild_cuda_tensor
    assert len(arguments) == 15 and arguments[6] == weight.device.index
    rebuild = "torch.multiprocessing.reductions.rebuild_cuda_tensor(*sent[:6], 0, *sent[7:])"
    assert receiver(f"values({rebuild})", sent=arguments) == {4}

    opened = "kept = torch.UntypedStorage._new_shared_cuda(*sent); kept.nbytes(), kept[5]"
    assert receiver(opened, sent=weight.untyped_storage()._share_cuda_()) == (3 * MIB, 4)


@pytest.mark.any_allocator
@both_ways
def test_two_receivers_open_one_send(block, receiver, running, allocator_name, send, opens):
    weight, second = block(5, 6), running("second", allocator_name)
    sent = send(weight)
    receiver(f"kept = {opens}(sent)", sent=sent)
    assert second(f"kept = {opens}(sent); values(kept)", sent=sent) == {6}
    second("kept.fill_(7); torch.cuda.synchronize(); kept = None")
    assert receiver("values(kept)") == {7}


@pytest.mark.any_allocator
@both_ways
def test_a_graph_goes_on_using_tensors_that_were_sent(torch, block, receiver, send, opens):
    unused, source, graph = block(1, 1), block(4, 2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = source.clone()
    receiver(f"kept = list(map({opens}, sent))", sent=list(map(send, [unused, source, output])))
    receiver("kept[1].fill_(9); torch.cuda.synchronize()")
    graph.replay()
    torch.cuda.synchronize()
    assert receiver("list(map(values, kept))") == [{1}, {9}, {9}]


@pytest.mark.any_allocator
@both_ways
def test_a_send_takes_no_memory(torch, block, allow, receiver, send, opens):
    large, small = block(512), [block(1 / 16, number % 251) for number in range(1200)]
    large[MIB : MIB + 1000].fill_(8)
    allow(0)
    reserved = torch.cuda.memory_reserved()
    assert receiver(f"values({opens}(sent))", sent=send(large[MIB : MIB + 1000])) == {8}
    arrived = receiver(
        f"kept = list(map({opens}, sent)); list(map(values, kept))", sent=list(map(send, small))
    )
    assert arrived == [{number % 251} for number in range(1200)]
    assert torch.cuda.memory_reserved() == reserved


@pytest.mark.any_allocator
@both_ways
def test_a_receiver_sees_the_work_before_the_send(torch, block, stall, receiver, send, opens):
    with torch.cuda.stream(torch.cuda.Stream()):
        weight = block(4, 1)
        torch.cuda.synchronize()
        stall()
        sent = send(weight.fill_(2))
    assert receiver(f"values({opens}(sent))", sent=sent) == {2}


@pytest.mark.any_allocator
@both_ways
def test_a_freed_tensor_stays_until_its_receiver_lets_go(torch, block, receiver, send, opens):
    before, sent = reserved_after_a_trim(torch), send(block(64, 1))
    assert reserved_after_a_trim(torch) >= before + 64 * MIB
    block(64, 2)
    receiver(f"kept = {opens}(sent)", sent=sent)
    assert reserved_after_a_trim(torch) >= before + 64 * MIB
    block(64, 3)
    assert receiver("values(kept)") == {1}
    receiver("kept = None")
    assert reserved_after_a_trim(torch) == before


@both_ways
def test_a_sent_tensor_still_waits_for_a_recorded_stream(
    torch, block, stall, values, receiver, send, opens
):
    weight, copy, side = block(8, 1), block(8), torch.cuda.Stream()
    receiver(f"{opens}(sent).shape", sent=send(weight))
    with torch.cuda.stream(side):
        stall()
        copy.copy_(weight)
    weight.record_stream(side)
    address = weight.data_ptr()
    del weight
    assert block(8, 2).data_ptr() != address
    side.synchronize()
    assert values(copy) == {1}


@both_ways
def test_another_librarys_part_of_a_block_is_sent_too(torch, receiver, send, opens):
    rows = torch.arange(1000.0).cuda().view(10, 100)
    sent = send(torch.from_dlpack(rows[3]))
    assert receiver(f"{opens}(sent).cpu().tolist()", sent=sent) == list(range(300, 400))


@both_ways
def test_thousands_of_tensors_take_few_descriptors(block, receiver, send, opens):
    def descriptors():
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in (os.getpid(), receiver.pid))

    weights = [block(1 / 256, 1) for _ in range(3000)]
    receiver(f"{opens}(sent).shape", sent=send(weights[0]))
    before = descriptors()
    assert receiver(f"kept = list(map({opens}, sent)); len(kept)", sent=list(map(send, weights)))
    assert descriptors() <= before + 16


def test_one_exported_descriptor_stays_open_while_its_block_is_imported(torch, block, receiver):
    def descriptors():
        # A trim returns once the sender has heard its receivers, over a socket that closes later.
        reserved_after_a_trim(torch)
        with os.scandir("/proc/self/fd") as entries:
            return sum(os.path.exists(each) and not Path(each).is_socket() for each in entries)

    weights = [block(6, 1) for _ in range(3)]
    receiver("pickle.loads(sent).shape", sent=pickled(weights[0]))
    before = descriptors()
    receiver("kept = list(map(pickle.loads, sent))", sent=list(map(pickled, weights)))
    assert descriptors() == before + 1
    receiver("kept = None")
    assert descriptors() == before


@both_ways
def test_a_tag_sleeps_again_once_its_receiver_lets_go(torch, block, receiver, send, opens):
    name = f"sent by {opens}"
    with pageloom.tag(name):
        weight = block(32, 5)
    for _ in range(3):
        assert receiver(f"kept = {opens}(sent); values(kept)", sent=send(weight)) == {5}
        with pytest.raises(pageloom.Error, match="still maps it"):
            pageloom.sleep(name)
        receiver("kept = None")
        reserved = torch.cuda.memory_reserved()
        pageloom.sleep(name)
        assert torch.cuda.memory_reserved() <= reserved - 32 * MIB
        pageloom.wake(name)


@pytest.fixture
def sender(start):
    """A process with no receiver yet. It sends 16 MiB of each number up to 8, and keeps none."""
    process = start("pageloom")
    process("from multiprocessing.reduction import ForkingPickler")
    process("from torch.multiprocessing.reductions import reduce_tensor as reduced")
    process("pickled = lambda tensor: bytes(ForkingPickler.dumps(tensor))")
    process("block = lambda mib, byte: torch.full([mib << 20], byte, dtype=torch.uint8, device=0)")
    process.send = lambda way: process(f"[{way.__name__}(block(16, n)) for n in range(8)]")
    trim = "torch.cuda.ipc_collect(); torch.cuda.empty_cache(); torch.cuda.memory_reserved() >> 20"
    process.mib_after_a_trim = lambda: process(trim)
    yield process
    process.kill()


@both_ways
def test_memory_comes_back_from_a_receiver_that_is_killed(sender, start, send, opens):
    doomed, sent = start("pageloom"), sender.send(send)
    assert doomed(f"kept = list(map({opens}, sent)); values(kept[3])", sent=sent[:4]) == {3}
    assert sender.mib_after_a_trim() >= 128
    doomed.kill()
    # The other four are still on their way.
    assert 64 <= sender.mib_after_a_trim() <= 68


@pytest.mark.parametrize("end", ["import os; os._exit(0)", "import os; os.kill(os.getpid(), 9)"])
def test_a_tensor_waits_for_the_receiver_after_one_that_has_ended(sender, start, receiver, end):
    first, sent = start("pageloom"), sender.send(pickled)
    first("kept = pickle.loads(sent)", sent=sent[0])
    with pytest.raises(EOFError):
        first(end)
    sender.mib_after_a_trim()
    sender("pageloom.Allocator().set_cap(128 << 20)")
    with pytest.raises(ChildProcessError, match="out of memory"):
        sender("block(120, 9)")
    assert receiver("[values(pickle.loads(it)) for it in sent]", sent=sent[1:3]) == [{1}, {2}]


def test_a_killed_receiver_takes_no_tensor_from_another(sender, start, receiver):
    doomed, sent = start("pageloom"), sender.send(pickled)
    assert receiver("values(pickle.loads(sent))", sent=sent[0]) == {0}
    doomed("kept = pickle.loads(sent)", sent=sent[1])
    doomed.kill()
    assert sender.mib_after_a_trim() >= 96
    assert receiver("values(pickle.loads(sent))", sent=sent[2]) == {2}


@pytest.mark.alone
@pytest.mark.parametrize(
    "sending",
    [
        "bytes(ForkingPickler.dumps(t))",
        "torch.multiprocessing.reductions.reduce_tensor(t)",
    ],
    ids=["pickled", "reduced"],
)
def test_a_tensor_outlives_its_killed_sender(torch, values, start, sending):
    def opened(sent):
        return pickle.loads(sent) if isinstance(sent, bytes) else sent[0](*sent[1])

    free, doomed = torch.cuda.mem_get_info()[0], start("pageloom")
    doomed("from multiprocessing.reduction import ForkingPickler")
    doomed("kept = [torch.full([256 << 20], 3, dtype=torch.uint8, device='cuda') for _ in 'ab']")
    first, second = doomed(f"[{sending} for t in kept]")
    tensor = opened(first)
    doomed.kill()
    # On a GPU, PyTorch may fail first, at the dead sender's event.
    with pytest.raises(RuntimeError, match=r"exporter has ended|CUDA error"):
        opened(second)
    assert values(tensor) == {3}
    del tensor
    assert torch.cuda.mem_get_info()[0] > free - 64 * MIB


def test_a_receiver_needs_the_package_but_not_its_allocator(block, start):
    weight, other = block(3, 1), start("native")
    assert other("values(pickle.loads(sent))", sent=pickled(weight)) == {1}
    with pytest.raises(
        ChildProcessError, match="RuntimeError: received sharable handle from a future"
    ):
        other("rebuild(sent)", sent=reduced(weight))


def test_a_receiver_without_the_package_gets_only_plain_tensors(torch, block, running):
    other, plain = running("bare", "no package"), pageloom.PoolResource(pageloom.PlainResource())
    with pytest.raises(ChildProcessError, match="ModuleNotFoundError"):
        other("pickle.loads(sent)", sent=pickled(block(3, 1)))
    for resource in [pageloom.PlainResource(), plain]:
        with torch.cuda.use_mem_pool(pageloom.torch.mem_pool(resource)):
            tensors = [block(0.5, 2), block(0.5, 3)]
        sent = [pickled(tensors[0]), reduced(tensors[1])]
        arrived = other("values(pickle.loads(sent[0])), values(rebuild(sent[1]))", sent=sent)
        assert arrived == ({2}, {3})


@pytest.mark.any_allocator
def test_a_plain_tensor_that_was_let_go_makes_room(torch, block, allow, receiver, allocator_name):
    is_ours = allocator_name == "pageloom"
    pool = pageloom.torch.mem_pool(pageloom.PlainResource()) if is_ours else torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        sent = reduced(block(64, 1))
    assert receiver("values(rebuild(sent))", sent=sent) == {1}
    allow(0)
    with torch.cuda.use_mem_pool(pool):
        assert block(64).is_cuda


def test_a_sender_without_pageloom_reaches_this_process(values, running):
    other = running("bare", "no package")
    assert values(other("kept = torch.full([1000], 7, device='cuda'); kept")) == {7}


@both_ways
def test_a_tensor_that_cannot_be_sent_is_told_why(torch, block, send, opens):
    with torch.cuda.use_mem_pool(pageloom.torch.mem_pool(pageloom.WholeResource())):
        whole = block(2)
    weight = block(2)
    for tensor in [whole, pickle.loads(pickled(weight))]:
        with pytest.raises(RuntimeError, match="memory of its own, or is another process's"):
            send(tensor)


def test_sparse_and_nested_tensors_reach_a_receiver_with_another_allocator(torch, running):
    rows, other = torch.arange(1000.0).view(10, 100), running("other", "native")
    for sparse in [rows.to_sparse(), rows.to_sparse_csr()]:
        arrived = other("pickle.loads(sent).cpu().to_dense().tolist()", sent=pickled(sparse.cuda()))
        assert arrived == rows.tolist()
    # A nested tensor's sizes lie on the host, and only a process with this key gets those.
    key = bytes(multiprocessing.current_process().authkey)
    other("torch.multiprocessing.current_process().authkey = key", key=key)
    nested = torch.nested.nested_tensor([rows[0, :2], rows[1, :3]]).cuda()
    arrived = other("[t.tolist() for t in pickle.loads(sent).unbind()]", sent=pickled(nested))
    assert arrived == [[0, 1], [100, 101, 102]]


def test_a_write_after_a_put_is_not_lost(torch, block, values):
    queue, tensor = torch.multiprocessing.get_context("spawn").Queue(), block(4, 0)
    queue.put({"weights": [tensor]})
    for number in range(200):
        tensor.fill_(number)
    assert values(queue.get(timeout=60)["weights"][0]) == {199}


@pytest.mark.any_allocator
@both_ways
def test_views_of_one_tensor_arrive_with_one_storage(block, receiver, send, opens):
    flat = block(4, 1)
    storages = f"kept = list(map({opens}, sent)); {{it.untyped_storage()._cdata for it in kept}}"
    assert len(receiver(storages, sent=[send(view) for view in [flat, *flat.chunk(3)]])) == 1
    receiver("del kept")


@pytest.mark.any_allocator
def test_a_tensor_that_its_receiver_declines_is_freed(torch, block):
    before = torch.cuda.memory_reserved()
    for _ in range(4):
        sent = block(100).untyped_storage()._share_cuda_()
        torch.UntypedStorage._release_ipc_counter_cuda(sent[4], sent[5])
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


def test_the_receiver_learns_why_a_queue_could_not_send_a_tensor(torch, block):
    with pageloom.tag("on the host, and queued", on_host=True):
        tensor = block(2, 7)
    queue = torch.multiprocessing.Queue()
    queue.put(tensor)
    with pytest.raises(pageloom.Error, match=r"could not share a tensor.*host pages"):
        queue.get(timeout=60)


@pytest.mark.any_allocator
def test_a_tensor_reaches_another_network_namespace(python, launcher):
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode != 0:
        pytest.skip("this needs the right to make a network namespace")
    source = """
        import subprocess, sys, torch, torch.multiprocessing
        from multiprocessing.reduction import ForkingPickler

        tensor = torch.empty(8 << 20, dtype=torch.uint8, device="cuda").fill_(6)
        torch.cuda.synchronize()
        read = "import pickle, sys, torch; print(pickle.load(sys.stdin.buffer).cpu().max().item())"
        words = ["unshare", "--net", sys.executable, "-c", read]
        subprocess.run(words, input=ForkingPickler.dumps(tensor), check=True)
    """
    assert python(source, *launcher).stdout == "6\n"
