"""A NIXL agent in a process of its own, with one registered pool."""

import importlib
import multiprocessing
import os
import statistics
import time
import zlib
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import numpy.typing as npt

POOL_BYTES = 256 << 20
PATIENCE_SECONDS = 60

Table = npt.NDArray[np.uint64]


@dataclass(frozen=True)
class Timing:
    """Median seconds for a request's whole life, and for creating and posting it."""

    total: float
    posting: float


class AgentError(Exception):
    """The agent failed, hung or died."""


class Local:
    """The part that runs in the agent's process."""

    def __init__(self, name: str, backend: str, progress_thread: bool) -> None:
        nixl = importlib.import_module("nixl_cu12._api")
        config = nixl.nixl_agent_config(enable_prog_thread=progress_thread, backends=[])
        self.agent = nixl.nixl_agent(name, config)
        self.agent.create_backend(backend, {})
        self.pool = np.ones(POOL_BYTES, np.uint8)
        self.agent.register_memory([(self.address(), POOL_BYTES, 0, "")], "DRAM")

    def address(self) -> int:
        return int(self.pool.ctypes.data)

    def metadata(self) -> bytes:
        return bytes(self.agent.get_agent_metadata())

    def load(self, metadata: bytes) -> None:
        self.agent.add_remote_agent(metadata)

    def scramble(self, seed: int) -> None:
        self.pool.view(np.uint64)[:] = np.random.SFC64(seed).random_raw(POOL_BYTES // 8)

    def digest(self, table: Table) -> int:
        size = int(table[0, 1])
        blocks = (table[:, 0] - np.uint64(self.address())) // np.uint64(size)
        return zlib.crc32(self.pool.reshape(-1, size)[blocks].data)

    def repeat(self, operation: str, local: Table, remote: Table, seconds: float) -> Timing:
        """Makes a new request each time, as an inference server does."""
        agent, rows = self.agent, np.arange(len(local), dtype=np.int32)
        ours = agent.prep_xfer_dlist("NIXL_INIT_AGENT", agent.get_xfer_descs(local, "DRAM"))
        theirs = agent.prep_xfer_dlist("target", agent.get_xfer_descs(remote, "DRAM"))
        samples: list[tuple[float, float]] = []
        deadline = time.perf_counter() + seconds
        while (began := time.perf_counter()) < deadline or len(samples) < 5:
            request = agent.make_prepped_xfer(operation, ours, rows, theirs, rows)
            state = agent.transfer(request)
            posted = time.perf_counter()
            while state == "PROC":
                state = agent.check_xfer_state(request)
            if state != "DONE":
                raise AgentError(f"the transfer ended as {state}")
            request.release()
            samples.append((time.perf_counter() - began, posted - began))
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
            if self.pipe.poll(PATIENCE_SECONDS):
                return self.pipe.recv()
        except (EOFError, ConnectionError) as error:
            raise AgentError(f"it died in {method}") from error
        raise AgentError(f"it hung in {method}")

    def close(self) -> None:
        self.process.kill()
        self.process.join()
