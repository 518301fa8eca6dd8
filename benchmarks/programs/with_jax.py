"""JAX programs for any_program.py. Usage: with_jax.py train|beside_torch [--keep]

With --keep, the release threshold of the driver's pool is raised first.
"""

import ctypes
import json
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp

WIDTH, LAYERS = 2048, 12
# The batch, and the length of its sequences.
SHAPES = [(32, 1024), (128, 384), (8, 3072), (64, 640)]
ROUNDS = 6
RELEASE_THRESHOLD, RESERVED_HIGH, USED_HIGH = 4, 6, 8


def pool_attribute(name: str, attribute: int, value: int = 0) -> int:
    """Gets or sets an attribute of the first device's current pool."""
    driver, pool, word = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64(value)
    driver.cuDeviceGetMemPool(ctypes.byref(pool), 0)
    getattr(driver, f"cuMemPool{name}Attribute")(pool, attribute, ctypes.byref(word))
    return word.value


def loss_of(layers: Any, x: Any) -> Any:
    target = jnp.roll(x, 1, axis=1)
    for mix, up, down in layers:
        shares = jax.nn.softmax(x @ mix @ x.swapaxes(1, 2) / WIDTH)
        x = x + jax.nn.gelu(shares @ x @ up) @ down
    return jnp.mean((x - target) ** 2)


def step(layers: Any, x: Any) -> Any:
    loss, gradients = jax.value_and_grad(loss_of)(layers, x)
    return jax.tree.map(lambda weight, slope: weight - 0.01 * slope, layers, gradients), loss


def train() -> dict[str, object]:
    keys, compiled = iter(jax.random.split(jax.random.key(0), 99)), jax.jit(step)
    shapes = [(WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    layers = [[jax.random.normal(next(keys), it) / 128 for it in shapes] for _ in range(LAYERS)]
    batches = [jax.random.normal(next(keys), (*shape, WIDTH)) for shape in SHAPES]
    # The first round compiles.
    for number in range(ROUNDS + 1):
        if number == 1:
            start = time.perf_counter()
        for batch in batches:
            layers, loss = compiled(layers, batch)
            result = float(loss)
    seconds, stats = time.perf_counter() - start, jax.devices()[0].memory_stats()
    live = stats["peak_bytes_in_use"] or pool_attribute("Get", USED_HIGH)
    held = pool_attribute("Get", RESERVED_HIGH) or stats.get("peak_pool_bytes", 0)
    return {"result": result, "seconds": round(seconds, 3), "held / live": round(held / live, 3)}


def beside_torch() -> dict[str, object]:
    """Each library takes 70% of the GPU, and frees that before the other's turn."""
    import torch

    count, start, result = torch.cuda.mem_get_info()[1] * 7 // 10 >> 30, time.perf_counter(), 0
    for turn in range(1, 4):
        arrays = [jnp.full(1 << 28, turn, jnp.int32) for _ in range(count)]
        result += sum(int(array.max()) for array in arrays)
        del arrays
        tensors = [torch.full([1 << 28], turn, dtype=torch.int32, device=0) for _ in range(count)]
        result += sum(int(tensor.max()) for tensor in tensors)
        del tensors
    return {"result": result, "seconds": round(time.perf_counter() - start, 3)}


if __name__ == "__main__":
    jnp.zeros(1).block_until_ready()
    if "--keep" in sys.argv:
        pool_attribute("Set", RELEASE_THRESHOLD, 2**64 - 1)
    print(json.dumps({"train": train, "beside_torch": beside_torch}[sys.argv[1]]()))
