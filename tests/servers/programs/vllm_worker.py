"""Starts vLLM's own worker from its own flags, without the steps that need kernels."""

import ctypes
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from common import block, values
from vllm.device_allocator import get_mem_allocator_instance as sleep_allocator  # noqa: F401
from vllm.distributed.device_communicators.cuda_wrapper import CudaRTLibrary
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.system_utils import find_loaded_library
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import WorkerWrapperBase

MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "dtype": "bfloat16",
}

# vLLM opens the real runtime by its path, which would pass the stand-in by.
CudaRTLibrary.path_to_library_cache[find_loaded_library("libcudart")] = ctypes.CDLL(None)


class Model(torch.nn.ParameterDict):
    def __init__(self, sizes):
        super().__init__()
        for name, mib in sizes.items():
            self[name] = torch.nn.Parameter(block(mib, 0), requires_grad=False)

    def load_weights(self, weights):
        for name, weight in weights:
            getattr(self[name], "weight_loader", default_weight_loader)(self[name], weight)


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cuda", 0)
        torch.cuda.set_device(self.device)
        self.model_runner = SimpleNamespace(
            model=Model({}),
            get_model=lambda: self.model_runner.model,
            get_draft_model=lambda: None,
            post_kv_cache_wake_up=lambda: None,
            on_target_weights_replaced=lambda: None,
        )

    def weights(self):
        return [values(each) for each in self.model_runner.model.parameters()]


def configure(*flags):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        words = ["--model", folder, "--skip-tokenizer-init", "--worker-cls", f"{__name__}.Worker"]
        parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args([*words, *flags])
        return EngineArgs.from_cli_args(parsed).create_engine_config()


def start(*flags):
    return start_with(configure(*flags))


def start_with(config):
    wrapper = WorkerWrapperBase(rpc_rank=0)
    place = {"local_rank": 0, "rank": 0, "distributed_init_method": "", "is_driver_worker": True}
    wrapper.init_worker([{"vllm_config": config, **place}])
    wrapper.init_device()
    return wrapper.worker


def answer(pipe, sizes):
    """Loads a model of these sizes, and then carries out the calls of a `Client`."""
    worker = start("--enable-sleep-mode", "--weight-transfer-config", '{"backend": "ipc"}')
    runner = worker.model_runner
    runner.intermediate_tensors = None
    runner.load_model = lambda **_: setattr(runner, "model", Model(sizes))
    worker.load_model()
    record_metadata_for_reloading(runner.model)
    for name, arguments in iter(pipe.recv, None):
        pipe.send(getattr(worker, name)(*arguments))


class Client:
    """Stands for the server between a trainer and a worker."""

    def __init__(self, pipe):
        self._pipe = pipe

    def __getattr__(self, name):
        def call(*arguments):
            self._pipe.send((name, arguments))
            return self._pipe.recv()

        return call
