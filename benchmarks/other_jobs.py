"""Records traces of eight more PyTorch jobs into a folder, with no GPU.

The jobs run on fake tensors, which have shapes and no data. So a trace has each operator's results,
but not the workspaces that a GPU's kernels take.
"""

import argparse
import gzip
import random
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TextIO
from unittest.mock import patch

import diffusers
import torch
import torchvision
import transformers
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Writes a row when an operator returns a new storage, and one when that is gone."""

    def __init__(self, file: TextIO) -> None:
        super().__init__()
        self.file = file
        self.live: set[int] = set()
        self.addresses = count(1 << 40, 512)
        file.write("Thread,Time,Action,Pointer,Size,Stream\n")

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = operator(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(results)):
            storage = tensor.untyped_storage()
            # PyTorch keeps most numbers, such as an optimizer's step, on the host.
            if tensor.dim() and storage.nbytes() and id(storage) not in self.live:
                self.live.add(id(storage))
                block = f"{next(self.addresses):#x},{storage.nbytes()}"
                self.file.write(f"1,0,allocate,{block},0\n")
                weakref.finalize(storage, self.free, id(storage), block)
        return results

    def free(self, storage: int, block: str) -> None:
        self.live.remove(storage)
        if not self.file.closed:
            self.file.write(f"1,0,free,{block},0\n")


def train(model: Any, outputs: Iterable[Any]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for output in outputs:
        output.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def words(*shape: int) -> Any:
    return torch.zeros(shape, dtype=torch.long)


def classify(name: str, batch: int, sides: list[int], dice: random.Random) -> None:
    with patch("torch.nn.init.trunc_normal_"):  # It reads the values that it has drawn.
        model = torchvision.models.get_model(name)
    train(model, (model(torch.empty(batch, 3, s, s)) for s in dice.choices(sides, k=8)))


def bert_varlen(dice: random.Random) -> None:
    model = transformers.BertForMaskedLM(transformers.BertConfig())
    train(model, (model(words(24, dice.randint(32, 512))).logits for _ in range(16)))


def t5_translation(dice: random.Random) -> None:
    model = transformers.T5ForConditionalGeneration(transformers.T5Config())

    def step() -> Any:
        source, target = words(16, dice.randint(32, 400)), words(16, dice.randint(16, 200))
        return model(source, decoder_input_ids=target, use_cache=False).logits

    train(model, (step() for _ in range(16)))


def diffusion_sampling(dice: random.Random) -> None:
    unet = diffusers.UNet2DConditionModel(cross_attention_dim=768).requires_grad_(False)
    for _ in range(6):
        batch, side = dice.choice([2, 4, 8]), dice.choice([64, 80, 96])
        image, prompt = torch.empty(batch, 4, side, side), torch.empty(batch, 77, 768)
        for _ in range(3):
            image = image - unet(image, torch.zeros(batch), prompt).sample


def mixture_of_experts(dice: random.Random) -> None:
    nn = torch.nn

    def expert() -> Any:
        return nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))

    layers = nn.ModuleList(nn.ModuleList(expert() for _ in range(8)) for _ in range(8))

    def step() -> Any:
        tokens = torch.empty(dice.randint(8_000, 32_000), 1024)
        for experts in layers:
            cuts = sorted(dice.sample(range(1, len(tokens)), len(experts) - 1))
            routed = zip(experts, words(len(tokens)).tensor_split(cuts), strict=True)
            tokens = tokens + torch.cat([each(tokens[rows]) for each, rows in routed])
        return tokens

    train(layers, (step() for _ in range(16)))


def embedding_service(dice: random.Random) -> None:
    """It keeps each result, so small blocks pile up between large ones."""
    model = transformers.BertModel(transformers.BertConfig()).eval().requires_grad_(False)
    kept = []
    for _ in range(120):
        kept.append(model(words(dice.randint(32, 512), dice.randint(32, 256))).pooler_output)


JOBS: dict[str, Callable[[random.Random], None]] = {
    "bert_varlen": bert_varlen,
    "convnext_multiscale": partial(classify, "convnext_small", 32, [160, 224, 288, 352]),
    "densenet_fixed": partial(classify, "densenet121", 32, [224]),
    "diffusion_sampling": diffusion_sampling,
    "embedding_service": embedding_service,
    "mixture_of_experts": mixture_of_experts,
    "t5_translation": t5_translation,
    "vit_fixed": partial(classify, "vit_l_16", 32, [224]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, job in JOBS.items():
        with gzip.open(folder / f"{name}.csv.gz", "wt") as file, FakeTensorMode(), Recorder(file):
            job(random.Random(0))


if __name__ == "__main__":
    main()
