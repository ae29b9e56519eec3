"""What the Python benchmarks share: the libraries, the workloads, and two processes to run them."""

import argparse
import functools
import importlib
import math
import multiprocessing
import multiprocessing.connection
import os
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

import slingrail

Pages = tuple[Any, Any] | None
Wait = Callable[[], object]

# KV caches as (layers, pages moved per layer, page bytes). A cache has twice the pages that move.
CACHES = {
    "vLLM": (80, 128, 32768),
    "SGLang, 512 tokens": (160, 512, 256),
    "SGLang": (160, 8192, 256),
}
WORDS = 120 << 20
MOONCAKE = {
    "tcp": {
        "MC_FORCE_TCP": "1",
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
        "MC_NUM_TCP_IO_THREADS": "4",
        "MC_TCP_LANES_PER_PEER": "4",
    },
    "host": {"MC_INTRANODE_NVLINK": "1"},
}
UCX = {"tcp": {"UCX_TLS": "tcp,cuda_copy"}, "host": {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}}


def shapes(workload: str) -> list[tuple[int, ...]]:
    """The workload's tensor shapes, in 8-byte elements."""
    if workload in CACHES:
        layers, pages, size = CACHES[workload]
        return [(2 * pages, size // 8)] * layers
    if workload == "one piece":
        return [(40 << 20,)]
    # Qwen2.5-0.5B in 16 bits.
    layer = [(896, 224), (224,), (128, 224), (32,), (128, 224), (32,), (896, 224)]
    layer += [(4864, 224), (4864, 224), (896, 1216), (224,), (224,)]
    return [(151936, 224), *layer * 24, (224,)]


class Slingrail:
    def __init__(self, name: str, path: str, _: str) -> None:
        self.engine = slingrail.Engine(
            name, provider="tcp" if path == "tcp" else "auto", log="error"
        )

    def register(self, tensors: list[torch.Tensor]) -> Any:
        self.ours = self.engine.register(tensors)
        return self.ours.metadata

    def meet(self, metadata: Any) -> None:
        self.theirs = self.engine.load(metadata)

    def post(self, pages: Pages, reads: bool) -> Wait:
        move = self.ours.read if reads else self.ours.write
        return move(self.theirs, *pages or ()).wait


class Mooncake:
    def __init__(self, _: str, path: str, address: str) -> None:
        os.environ.update(MOONCAKE[path], GLOG_minloglevel="2", MC_LOG_LEVEL="ERROR")
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        protocol = "tcp" if path == "tcp" else "nvlink_intra"
        succeed(self.engine.initialize(address, "P2PHANDSHAKE", protocol, ""))
        self.has_registered = False
        self.name = f"{address}:{self.engine.get_rpc_port()}"

    def register(self, tensors: list[torch.Tensor]) -> Any:
        self.ours = np.array([it.data_ptr() for it in tensors], np.int64)
        self.sizes = np.array([it.nbytes for it in tensors], np.int64)
        self.page_bytes = np.array([it[0].nbytes for it in tensors], np.int64)
        # Mooncake registers each allocation only once.
        if not self.has_registered:
            storage, self.has_registered = tensors[0].untyped_storage(), True
            succeed(self.engine.register_memory(storage.data_ptr(), storage.nbytes()))
        return self.name, self.ours

    def meet(self, metadata: Any) -> None:
        self.peer, self.theirs = metadata
        stride = self.page_bytes
        self.fields = np.stack([self.ours, stride, self.theirs, stride, stride], axis=1)

    def post(self, pages: Pages, reads: bool) -> Wait:
        call = f"batch_transfer_sync_{'read' if reads else 'write'}"
        if pages is None:
            move = getattr(self.engine, f"{call}_arrays")
            status = move(self.peer, self.ours, self.theirs, self.sizes)
        else:
            status = getattr(self.engine, f"{call}_pages")(self.peer, *pages, self.fields)
        return lambda: succeed(status)


class NixlLists:
    """As SGLang drives NIXL, with slingrail's plugin below it."""

    backend, threads = "SLINGRAIL", 0

    def __init__(self, name: str, path: str, _: str) -> None:
        os.environ.update(
            SLINGRAIL_PROVIDER="tcp" if path == "tcp" else "auto", SLINGRAIL_LOG="error"
        )
        api = importlib.import_module(f"{os.environ.get('NIXL_PACKAGE', 'nixl')}._api")
        config = api.nixl_agent_config(backends=[self.backend], num_threads=self.threads)
        self.agent = api.nixl_agent(name, config)

    def register(self, tensors: list[torch.Tensor]) -> Any:
        self.agent.register_memory(tensors)
        self.ours, self.page_bytes = (
            np.array([it.data_ptr() for it in tensors]),
            tensors[0][0].nbytes,
        )
        self.kind = "VRAM" if tensors[0].is_cuda else "DRAM"
        return self.agent.get_agent_metadata(), self.ours

    def meet(self, metadata: Any) -> None:
        self.peer, self.theirs = self.agent.add_remote_agent(metadata[0]), metadata[1]

    def post(self, pages: Pages, reads: bool) -> Wait:
        sides = []
        for bases, numbers in zip((self.ours, self.theirs), pages or (), strict=True):
            rows = np.zeros((len(bases) * len(numbers), 3), np.int64)
            rows[:, 0], rows[:, 1] = (
                (bases[:, None] + numbers * self.page_bytes).ravel(),
                self.page_bytes,
            )
            sides.append(self.agent.get_xfer_descs(rows, self.kind))
        request = self.agent.initialize_xfer("READ" if reads else "WRITE", *sides, self.peer)
        self.agent.transfer(request)

        def wait() -> None:
            while self.agent.check_xfer_state(request) == "PROC":
                # A loop that held the GIL would slow a model in the same process.
                time.sleep(1e-4)
            request.release()

        return wait


class Ucx(NixlLists):
    backend = "UCX"

    def __init__(self, name: str, path: str, address: str) -> None:
        os.environ.update(UCX[path])
        super().__init__(name, path, address)


class UcxThreads(Ucx):
    threads = 4


def succeed(status: int) -> None:
    if status:
        raise RuntimeError(f"Mooncake gave {status}")


def lay_out(workload: str, memory: torch.Tensor) -> list[torch.Tensor]:
    """Places the tensors with gaps, so that no two can be merged."""
    tensors, at = [], 0
    for shape in shapes(workload):
        tensors.append(memory[at : at + math.prod(shape)].view(shape))
        at += math.prod(shape) + 512
    return tensors


def digest(tensors: list[torch.Tensor], pages: Any) -> int:
    parts = [(it if pages is None else it[torch.from_numpy(pages)]).flatten() for it in tensors]
    return hash(
        tuple(int((it * torch.arange(1, 2 * len(it), 2, device=it.device)).sum()) for it in parts)
    )


# Turns a workload's size, and a function that posts it, into figures.
Drive = Callable[[int, Callable[[], Wait]], tuple[float, ...]]
Figures = dict[str, tuple[float, ...]]


def side(
    drives: bool,
    kind: type,
    case: str,
    workloads: list[str],
    drive: Drive,
    options: argparse.Namespace,
    peer: Connection,
    out: Connection,
) -> None:
    device, path = case.split("/")
    if options.apart:
        halves = np.array_split(sorted(os.sched_getaffinity(0)), 2)
        os.sched_setaffinity(0, halves[0 if drives else 1].tolist())
    library = kind(f"side {drives}", path, options.address)
    is_source = drives != options.reads
    memory = torch.zeros(WORDS, dtype=torch.int64, device=device)
    results: Figures = {}
    for number, workload in enumerate(workloads):
        tensors, pages = lay_out(workload, memory), None
        if is_source:
            torch.arange(WORDS, out=memory).add_(number + 1)
        if workload in CACHES:
            count, rng = CACHES[workload][1], np.random.default_rng(1)
            pages = rng.permutation(2 * count)[:count], rng.permutation(2 * count)[:count]
        look = functools.partial(digest, tensors, pages and pages[0 if drives else 1])
        before = look()
        peer.send(library.register(tensors))
        library.meet(peer.recv())
        if not drives:
            peer.recv()
            peer.send(before if is_source else look())
            continue
        size = sum(it.nbytes for it in tensors) // (2 if pages else 1)
        results[workload] = drive(size, functools.partial(library.post, pages, options.reads))
        peer.send(None)
        if peer.recv() != (before if is_source else look()):
            raise RuntimeError(f"{kind.__name__} moved wrong bytes in {workload}")
    out.send(results)
    out.recv()


def measure(
    kind: type, case: str, workloads: list[str], drive: Drive, options: argparse.Namespace
) -> Figures:
    """Returns no figures for a library that fails, or takes too long."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    between, reports = context.Pipe(), [context.Pipe() for _ in range(2)]
    shared = kind, case, workloads, drive, options
    sides = [
        context.Process(
            target=side,
            args=(number == 0, *shared, between[number], reports[number][1]),
        )
        for number in range(2)
    ]
    for process in sides:
        process.start()
    report = reports[0][0]
    ready = multiprocessing.connection.wait(
        [report, *(it.sentinel for it in sides)], options.time_limit
    )
    results: Figures = report.recv() if report in ready else {}
    for process, (ours, _) in zip(sides, reports, strict=True):
        ours.send(None)
        process.join(5 if results else 0)
        process.kill()
    return results


def parse_options(description: str, seconds: float, reads: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.set_defaults(reads=reads)
    cases = ["cpu/tcp", "cuda/tcp", "cuda/host"]
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=cases,
        default=cases if torch.cuda.is_available() else cases[:1],
    )
    parser.add_argument("--address", default="10.77.0.1", help="one of this host's, for Mooncake")
    parser.add_argument("--apart", action="store_true", help="give each side half of the CPUs")
    parser.add_argument("--seconds", type=float, default=seconds, help="for each workload")
    parser.add_argument("--time-limit", type=float, default=120, help="for each library")
    return parser.parse_args()
