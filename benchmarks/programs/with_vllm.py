"""The other programs of whole_server.py. Usage: with_vllm.py write MODEL | train URL"""

import sys
import time
from typing import Any

import torch
import transformers


def made_up_model() -> Any:
    """Qwen3's shape of 8B parameters, with the same random weights each time."""
    config = transformers.Qwen3Config(
        intermediate_size=12288,
        num_hidden_layers=36,
        num_key_value_heads=8,
        max_position_embeddings=4096,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write(folder: str) -> None:
    import tokenizers

    model = made_up_model()
    model.save_pretrained(folder)
    words = {f"t{number}": number for number in range(model.config.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="t1"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def train(url: str) -> None:
    """After a line of input, sends each weight to the server four times, and prints the seconds."""
    from vllm.distributed.weight_transfer import base, clients, ipc_engine

    if not sys.stdin.readline():
        return
    source, client = base.ModuleSource(made_up_model()), clients.HTTPVLLMWeightSyncClient(url)
    torch.cuda.synchronize()
    how, seconds = ipc_engine.IPCTrainerInitInfo(rank=0, packed=False), []
    engine = ipc_engine.IPCTrainerWeightTransferEngine
    for _ in range(4):
        start = time.perf_counter()
        engine.trainer_init(how, client=client, source=source).send_weights()
        seconds.append(f"{time.perf_counter() - start:.2f}")
    print(", ".join(seconds))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
