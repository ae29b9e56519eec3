"""Functions that `Agent.run` calls inside the agent's process."""

import ctypes
import importlib.util
import os
import signal
import statistics
import time

from . import gpu


def loaded_file(_, name):
    with open("/proc/self/maps") as maps:
        return next(line.split(maxsplit=5)[5].strip() for line in maps if name in line)


def libfabric_version(_):
    return "{}.{}".format(*divmod(ctypes.CDLL("libfabric.so.1").fi_version(), 1 << 16))


def count_signals(worker, numbers):
    worker.signals = []
    for number in numbers:
        signal.signal(number, lambda caught, _: worker.signals.append(caught))


def raise_signals(worker, numbers):
    for number in numbers:
        signal.raise_signal(number)
    return worker.signals


def exit_at_once(_):
    """As a C program's exit: the agent and its requests are not destroyed first."""
    ctypes.CDLL(None).exit(0)


def fork_and_exit(worker):
    if child := os.fork():
        return os.waitpid(child, 0)[1]
    return exit_at_once(worker)


def has_torch(_):
    return importlib.util.find_spec("torch") is not None


def make_tensor(worker, size):
    """Gives the address of a GPU tensor of `size` bytes, and whether it is in an expandable segment."""
    import torch

    # The first one makes the second start in the middle of a mapping.
    worker.kept += [torch.empty(n, dtype=torch.uint8, device="cuda") for n in (3 << 20, size)]
    segments = torch.cuda.memory_snapshot()
    return worker.kept[-1].data_ptr(), all(segment["is_expandable"] for segment in segments)


def tensor_bytes(worker):
    return worker.kept[-1].cpu().numpy().tobytes()


def median_seconds(work, rounds):
    def timed():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return statistics.median([timed() for _ in range(rounds + 1)][1:])


def time_transfer(worker, number, rounds):
    agent, request = worker.agent, worker.requests[number]

    def transfer():
        state = agent.transfer(request)
        while state != "DONE":
            state = agent.check_xfer_state(request)

    return median_seconds(transfer, rounds)


def time_gpu_copy(_, to, source, size, rounds):
    return median_seconds(lambda: gpu.runtime().copy(to, source, size), rounds)
