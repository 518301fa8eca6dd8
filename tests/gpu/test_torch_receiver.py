"""A sent tensor on two devices, in a receiver with either allocator."""

import ctypes
import os

import pytest

pytestmark = pytest.mark.usefixtures("two_devices")

SENDING = """
    import os, pageloom, torch, torch.multiprocessing as mp

    def filled_from(device, tensor, value):
        # PyTorch copies on the device of the source, which must reach the tensor.
        return tensor.copy_(torch.full(tensor.shape, value, device=device)).cpu().unique().item()

    def receive(queue):
        {receiver}

    if __name__ == "__main__":
        pageloom.torch.install()
        context = mp.get_context("spawn")
        queue, tensor = context.Queue(), torch.full([1 << 20], 5, device="cuda:1")
        queue.put(tensor)
        os.environ.update({variables})
        receiver = context.Process(target=receive, args=[queue])
        receiver.start()
        receiver.join()
        print(receiver.exitcode, tensor.cpu()[0].item(), filled_from(0, tensor, 7))
"""


@pytest.fixture
def two_devices(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("this needs two GPUs")


@pytest.mark.parametrize("install", ["", "pageloom.torch.install(); "], ids=["native", "pageloom"])
def test_a_peer_that_is_enabled_later_reaches_a_sent_and_a_received_tensor(python, install):
    receiver = install + "print(filled_from(0, queue.get(timeout=120), 6), flush=True)"
    output = python(SENDING.format(receiver=receiver, variables={})).stdout
    assert output.split() == ["6", "0", "6", "7"]


def test_a_tensor_arrives_on_its_gpu_under_the_receivers_number(python):
    is_stand_in = hasattr(ctypes.CDLL(None), "stand_in_pause")
    second = str(int(os.environ["STAND_IN_FIRST_UUID"]) + 1)
    variables = {"STAND_IN_FIRST_UUID": second} if is_stand_in else {"CUDA_VISIBLE_DEVICES": "1"}
    receiver = "tensor = queue.get(timeout=120); print(tensor.device, tensor.cpu()[0], flush=True)"
    output = python(SENDING.format(receiver=receiver, variables=variables)).stdout
    assert output.split() == ["cuda:0", "tensor(5)", "0", "5", "7"]


def test_a_server_can_open_a_tensor_on_another_device(torch, block, start):
    weight = block(4, 5, "cuda:1")
    arguments = torch.multiprocessing.reductions.reduce_tensor(weight)[1]
    rebuild = "torch.multiprocessing.reductions.rebuild_cuda_tensor(*sent[:6], 0, *sent[7:])"
    arrived = start("pageloom")(f"t = {rebuild}; str(t.device), values(t.clone())", sent=arguments)
    assert arrived == ("cuda:0", {5})
