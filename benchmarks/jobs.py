"""Six PyTorch jobs with random weights. Each yields a loss or an output after every step."""

import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import peft
import torch
import torchvision
import transformers
from torch_geometric.nn import GAT

Steps = Iterator[Any]
STEPS = 200
VOCABULARY = 32_000
GPU = torch.device("cuda", 0)


def skewed(dice: random.Random, least: int, most: int) -> int:
    """Mostly short, with a long tail, as the lengths of real inputs are."""
    return round(min(most, max(least, 0.4 * most * dice.lognormvariate(0, 0.6))))


def tokens(rows: int, columns: int) -> Any:
    return torch.randint(VOCABULARY, (rows, columns), device=GPU)


def fit(model: Any, loss_of: Callable[[Any], Any], inputs: Iterable[Any], mixed: bool) -> Steps:
    trained = (each for each in model.parameters() if each.requires_grad)
    optimizer = torch.optim.AdamW(trained, lr=1e-5)
    for each in inputs:
        with torch.autocast("cuda", dtype=torch.bfloat16, enabled=mixed):
            loss = loss_of(each)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


def fit_language(model: Any, batch: int, lengths: list[int], mixed: bool) -> Steps:
    batches = (tokens(batch, length) for length in lengths)
    return fit(model, lambda ids: model(input_ids=ids, labels=ids).loss, batches, mixed)


def llama(layers: int) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        max_position_embeddings=16_384,
    )
    with GPU:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def gpt2_varlen(dice: random.Random, batch: int = 16, steps: int = STEPS) -> Steps:
    with GPU:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    return fit_language(model, batch, [skewed(dice, 64, 1024) for _ in range(steps)], mixed=True)


def llama_lora_ckpt(dice: random.Random) -> Steps:
    model = llama(6)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    lengths = [skewed(dice, 128, 4096) for _ in range(STEPS)]
    return fit_language(model.train(), 4, lengths, mixed=False)


def llama_decode(dice: random.Random) -> Steps:
    model = llama(8).eval()
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0}
    for _ in range(STEPS):
        prompts = tokens(dice.choice([2, 4, 8, 12, 16]), skewed(dice, 64, 4096))
        yield model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)


def resnet_fixed(dice: random.Random) -> Steps:
    model = torchvision.models.resnet50().to(GPU)

    def loss_of(batch: int) -> Any:
        scores = model(torch.randn(batch, 3, 224, 224, device=GPU))
        return torch.nn.functional.cross_entropy(scores, torch.randint(1000, (batch,), device=GPU))

    return fit(model, loss_of, [128] * STEPS, mixed=True)


def gnn_sampled(dice: random.Random) -> Steps:
    model = GAT(in_channels=256, hidden_channels=512, num_layers=3, out_channels=64, heads=4).to(
        GPU
    )

    def loss_of(nodes: int) -> Any:
        edges = torch.randint(nodes, (2, nodes * dice.randint(4, 12)), device=GPU)
        return model(torch.randn(nodes, 256, device=GPU), edges).float().pow(2).mean()

    return fit(model, loss_of, (skewed(dice, 5_000, 200_000) for _ in range(STEPS)), mixed=True)


def streams_serving(dice: random.Random) -> Steps:
    model = torchvision.models.resnet50().to(GPU).half().eval().requires_grad_(False)
    streams = [torch.cuda.Stream() for _ in range(8)]
    torch.cuda.synchronize()
    for _ in range(STEPS):
        batch, side = dice.choice([8, 32, 96]), dice.choice([224, 320, 448])
        with torch.cuda.stream(stream := dice.choice(streams)):
            scores = model(torch.randn(batch, 3, side, side, dtype=torch.half, device=GPU))
        # Whoever uses the scores waits for them. The next request does not.
        torch.cuda.current_stream().wait_stream(stream)
        yield scores


JOBS: dict[str, Callable[..., Steps]] = {
    job.__name__: job
    for job in [
        gnn_sampled,
        gpt2_varlen,
        llama_decode,
        llama_lora_ckpt,
        resnet_fixed,
        streams_serving,
    ]
}
