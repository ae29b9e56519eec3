"""A NIXL agent in a process of its own, with one registered pool."""

import importlib
import multiprocessing
import os
import signal
import statistics
import time
import zlib
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from shapes import Form, Shape

POOL_BYTES = 256 << 20
HUGE_PAGE = 2 << 20
TIMEOUT_SECONDS = 60


class Timing(NamedTuple):
    """Seconds from a request's start until it has been released, posted and created."""

    total: float
    posting: float
    creating: float


class AgentError(Exception):
    """The agent failed, hung or died."""


class Local:
    """The part that runs in the agent's process."""

    def __init__(self, name: str, backend: str, progress_thread: bool) -> None:
        nixl = importlib.import_module("nixl_cu12._api")
        config = nixl.nixl_agent_config(enable_prog_thread=progress_thread, backends=[])
        self.agent = nixl.nixl_agent(name, config)
        self.agent.create_backend(backend, {})
        # Otherwise chance decides whether a short transfer is on huge pages, which copy faster.
        memory = np.ones(POOL_BYTES + HUGE_PAGE, np.uint8)
        self.pool = memory[-memory.ctypes.data % HUGE_PAGE :][:POOL_BYTES]
        self.agent.register_memory([(self.address(), POOL_BYTES, 0, "")], "DRAM")

    def address(self) -> int:
        return int(self.pool.ctypes.data)

    def metadata(self) -> bytes:
        return bytes(self.agent.get_agent_metadata())

    def load(self, metadata: bytes) -> None:
        self.agent.add_remote_agent(metadata)

    def scramble(self) -> None:
        self.pool.view(np.uint64)[:] = np.random.SFC64().random_raw(POOL_BYTES // 8)

    def digest(self, shape: Shape, is_remote: bool) -> int:
        return zlib.crc32(self.pool.reshape(-1, shape.size)[shape.blocks(is_remote)].data)

    def describe(self, shape: Shape, address: int, blocks: npt.NDArray[np.int32]) -> Any:
        table = np.zeros((len(blocks), 3), np.uint64)
        table[:, 0], table[:, 1] = address + blocks.astype(np.int64) * shape.size, shape.size
        return self.agent.get_xfer_descs(table, "DRAM")

    def choose(self, shape: Shape, remote_address: int) -> None:
        """Does a client's one-time setup, and stores its per-request call in `self.create`."""
        agent, lists, arguments = self.agent, [], []
        for owner, address in (("NIXL_INIT_AGENT", self.address()), ("target", remote_address)):
            blocks, indexes = (
                shape.blocks(owner == "target"),
                np.arange(shape.pieces, dtype=np.int32),
            )
            if shape.form is Form.INDEXED:
                blocks, indexes = np.arange(2 * shape.pieces, dtype=np.int32), blocks
            lists.append(self.describe(shape, address, blocks))
            arguments += [agent.prep_xfer_dlist(owner, lists[-1]), indexes]
        self.create = (
            partial(agent.initialize_xfer, shape.operation, *lists, "target")
            if shape.form is Form.UNPREPARED
            else partial(agent.make_prepped_xfer, shape.operation, *arguments)
        )

    def repeat(self, seconds: float) -> Timing:
        """Makes a new request each time, as an inference server does, and gives the medians."""
        agent, clock = self.agent, time.perf_counter
        samples: list[tuple[float, float, float]] = []
        deadline = clock() + seconds
        while (began := clock()) < deadline or len(samples) < 3:
            request = self.create()
            created = clock()
            state = agent.transfer(request)
            posted = clock()
            while state == "PROC":
                state = agent.check_xfer_state(request)
            if state != "DONE":
                raise AgentError(f"the transfer ended as {state}")
            request.release()
            samples.append((clock() - began, posted - began, created - began))
        return Timing(*map(statistics.median, zip(*samples[1:], strict=True)))


def serve(pipe: Connection, name: str, backend: str, progress_thread: bool) -> None:
    # NIXL's Python layer logs to stdout, where the tables go.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    local = Local(name, backend, progress_thread)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(local, method)(*arguments))


class Agent:
    """Calls the methods of a `Local` that was started with `variables` added to the environment."""

    def __init__(
        self, name: str, backend: str, progress_thread: bool, variables: dict[str, str]
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far = context.Pipe()
        self.process = context.Process(target=serve, args=(far, name, backend, progress_thread))
        original = os.environ.copy()
        os.environ.update(variables)
        self.process.start()
        os.environ.clear()
        os.environ.update(original)
        far.close()

    def call(self, method: str, *arguments: object) -> Any:
        try:
            self.pipe.send((method, arguments))
            if self.pipe.poll(TIMEOUT_SECONDS):
                return self.pipe.recv()
        except (EOFError, ConnectionError) as error:
            raise AgentError(f"it died in {method}") from error
        raise AgentError(f"it hung in {method}")

    def send_signal(self, number: signal.Signals) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, number)

    def close(self) -> None:
        self.process.kill()
        self.process.join()
