"""Runs vLLM's own engine loop. Each step reads a block of weights, in place of a model."""

import collections
import contextlib
import os
import queue
import threading
from unittest.mock import Mock

import pageloom
import vllm_worker
from common import block, other_process, values
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCoreProc, EngineShutdownState
from vllm.v1.executor.uniproc_executor import UniProcExecutor


class Executor(UniProcExecutor):
    def _init_executor(self):
        self.driver_worker = vllm_worker.start_with(self.vllm_config)


class Engine(EngineCoreProc):
    """Answers each request with the weights' values, and whether any page is on the host."""

    engines_running = publish_dp_lb_stats = enable_fault_tolerance = reject_new_requests = False
    process_input_queue_block = True
    batch_queue = None
    shutdown_state = EngineShutdownState.RUNNING

    def __init__(self, pipe, byte):
        self.pipe, self.vllm_config = pipe, vllm_worker.configure("--gpu-memory-utilization=0.7")
        self.executor, self.weights = Executor(self.vllm_config), block(600, byte)
        self.input_queue, self.aborts_queue = queue.Queue(), queue.Queue()
        self._deferred_inputs, self._idle_state_callbacks = collections.deque(), []
        self.request = None
        self.scheduler = Mock(has_requests=lambda: self.request is not None)
        self.scheduler.get_num_unfinished_requests.return_value = 0
        self.scheduler.finish_requests.return_value = []

    def add_request(self, request, _wave):
        self.request = request

    def step_fn(self):
        if self.request in ("once", "until the next request"):
            self.pipe.send((values(self.weights), has_pages_on_the_host()))
            self.request = None if self.request == "once" else "answered"
        return {}, True

    def post_step(self, _has_executed):
        pass

    def listen(self):
        for request in iter(self.pipe.recv, None):
            self.input_queue.put((EngineCoreRequestType.ADD, (request, 0)))
        # These two lines are how vLLM's signal handler asks for a shutdown.
        self.shutdown_state = EngineShutdownState.REQUESTED
        self.input_queue.put((EngineCoreRequestType.WAKEUP, None))


def has_pages_on_the_host():
    return pageloom.Allocator().stats().live_host_bytes > 0


class Client:
    def __init__(self, pipe):
        self._pipe = pipe
        self.pid = self._answer()

    def _answer(self):
        assert self._pipe.poll(90), "the engine waits for ever"
        return self._pipe.recv()

    def ask(self, request="once"):
        self._pipe.send(request)
        return self._answer()

    def stop(self):
        """Shuts the engine down. Returns whether any of its pages was still on the host."""
        return self.ask(None)


@contextlib.contextmanager
def started(byte):
    def run(pipe):
        engine = Engine(pipe, byte)
        threading.Thread(target=engine.listen, daemon=True).start()
        pipe.send(os.getpid())
        with contextlib.suppress(SystemExit):
            engine.run_busy_loop()
        pipe.send(has_pages_on_the_host())

    with other_process(run) as pipe:
        yield Client(pipe)
