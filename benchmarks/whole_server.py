"""Runs `vllm serve` with and without Pageloom, on one GPU, with a made-up model of 8B parameters.

It needs the wheel, vLLM 0.35, and the right to make a network namespace. vLLM's development routes
unpickle what they are sent, so all processes run in a namespace that has only loopback.
"""

import argparse
import contextlib
import ctypes
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from replays import print_header, print_row

HELPER = str(Path(__file__).with_name("programs") / "with_vllm.py")
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
}
FLAGS = ["--host=127.0.0.1", "--enable-sleep-mode", "--no-enable-prefix-caching"]
FLAGS += ['--weight-transfer-config={"backend": "ipc"}']
START_SECONDS, CALL_SECONDS = 300, 60


def leave_the_network() -> None:
    if ctypes.CDLL(None).unshare(0x4000_0000) != 0:  # CLONE_NEWNET
        raise SystemExit("cannot make a network namespace: run this as root")
    # SIOCSIFFLAGS, with IFF_UP. Some sandboxes have loopback up already, and lack the call.
    with socket.socket() as handle, contextlib.suppress(OSError):
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))


def seconds_of(action: Callable[..., object], *arguments: object) -> str:
    start = time.perf_counter()
    action(*arguments)
    return f"{time.perf_counter() - start:.2f}"


def prompt(number: int, length: int) -> list[int]:
    return [2 + (number + 7919 * place) % 30_000 for place in range(length)]


class Server:
    def __init__(self, model: Path, port: int, python: list[str], *flags: str) -> None:
        self.url, self.log = f"http://127.0.0.1:{port}", model.with_name(f"{port}.log")
        words = ["-m", "vllm.entrypoints.cli.main", "serve", str(model), f"--port={port}"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*python, *words, *FLAGS, *flags], stdout=log, stderr=log, start_new_session=True
            )

    @contextlib.contextmanager
    def running(self) -> Iterator["Server"]:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not self.is_up():
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("the server did not start")
                time.sleep(0.2)
            yield self
        except Exception:
            print(self.log.read_text()[-5000:], file=sys.stderr)
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def is_up(self) -> bool:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=1):
            return True
        return False

    def post(self, route: str, body: object = None) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/{route}", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=CALL_SECONDS) as answer:
            return json.loads(answer.read() or "null")

    def complete(self, prompts: list[list[int]], count: int) -> str:
        body = {"prompt": prompts, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        return " ".join(each["text"] for each in self.post("v1/completions", body)["choices"])

    def tokens(self) -> str:
        """A checksum of greedy tokens. Each prompt is a batch of its own, for equal kernels."""
        text = " ".join(self.complete([prompt(length, length)], 32) for length in (7, 200, 1200))
        return f"{zlib.crc32(text.encode()):08x}"

    def host_mib(self) -> int:
        """The resident memory of the largest process, which is the worker."""
        pages = [0]
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getpgid(int(folder.name)) == self.process.pid:
                    pages.append(int((folder / "statm").read_text().split()[1]))
        return max(pages) * os.sysconf("SC_PAGE_SIZE") >> 20

    def logged_after(self, words: str) -> str:
        """The word that follows the last `words` in the server's log."""
        return self.log.read_text().rpartition(words)[2].split()[0]


def alone(model: Path, port: int, python: list[str]) -> dict[str, str]:
    server, pipe = Server(model, port, python), subprocess.PIPE
    words = [*python, HELPER, "train", server.url]
    with subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True) as trainer, server.running():
        tokens, batch = [server.tokens()], [prompt(number, 256) for number in range(256)]
        best = min(float(seconds_of(server.complete, batch, 128)) for _ in range(3))
        sleeps, wakes = [], []
        for _ in range(3):
            sleeps.append(seconds_of(server.post, "sleep?level=1"))
            at_level_1 = server.host_mib()
            wakes.append(seconds_of(server.post, "wake_up"))
        tokens.append(server.tokens())
        dropping_sleep, at_level_2 = seconds_of(server.post, "sleep?level=2"), server.host_mib()
        server.post("wake_up?tags=weights")
        updates = trainer.communicate("\n", CALL_SECONDS)[0].splitlines()[-1]
        server.post("wake_up?tags=kv_cache")
        return {
            "tokens: at first, after level 1, after an update": ", ".join(
                [*tokens, server.tokens()]
            ),
            "KV cache, tokens": server.logged_after("KV cache size: "),
            "capturing the graphs, s": server.logged_after("Graph capturing finished in "),
            "new tokens a second": f"{256 * 128 / best:,.0f}",
            "three sleeps at level 1, s": ", ".join(sleeps),
            "their wakes, s": ", ".join(wakes),
            "a sleep at level 2, s": dropping_sleep,
            "the worker's host memory at levels 1 and 2, MiB": f"{at_level_1:,}; {at_level_2:,}",
            "four updates of each weight by itself, s": updates,
        }


def in_turns(model: Path, python: list[str]) -> bool:
    os.environ["PAGELOOM_VLLM_TURNS"] = "1"
    with Server(model, 8003, python, "--gpu-memory-utilization=0.7").running() as first:
        expected, by_itself = first.tokens(), seconds_of(first.complete, [prompt(0, 200)], 1)
        with Server(model, 8004, python, "--gpu-memory-utilization=0.7").running() as second:
            waits, tokens = [], set()
            for server in [first, second] * 3:
                waits.append(seconds_of(server.complete, [prompt(0, 200)], 1))
                tokens.add(server.tokens())
    print_header(["two servers with 70% each, asked in turn", ""])
    print_row(["each gives the tokens that it gives alone", str(tokens == {expected})])
    print_row(["the first token, alone: s", by_itself])
    print_row(["the first token, after each switch: s", ", ".join(waits)])
    return tokens == {expected}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["alone", "turns"], help="of alone, turns")
    parser.add_argument("--folder", type=Path, help="keep the model, kernels and logs here")
    options, is_right = parser.parse_args(), True
    leave_the_network()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        model, plain = folder / "model", [sys.executable]
        served = [*plain, "-m", "pageloom", "run"]
        os.environ.update(VARIABLES, VLLM_CACHE_ROOT=str(folder / "kernels"))
        if not model.exists():
            subprocess.run([*plain, HELPER, "write", model], check=True)
        if "alone" in options.parts:
            # The first server compiles, and picks kernels by timing them. The second gets the same.
            ours, theirs = alone(model, 8001, served), alone(model, 8002, plain)
            print_header(["", "Pageloom", "without"])
            for label in ours:
                print_row([label, ours[label], theirs[label]])
            is_right = next(iter(ours.values())) == next(iter(theirs.values()))
        if "turns" in options.parts:
            is_right &= in_turns(model, served)
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
