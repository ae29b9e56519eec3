"""Functions that `Agent.run` calls inside the agent's process."""

import contextlib
import ctypes
import importlib.util
import os
import signal
import socket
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


def destroy_with_requests_running(worker):
    """Python would release each request first, so they are disowned."""
    for request in worker.requests.values():
        request._released = True
    worker.destroy()


def expect_refusal(worker, method, *arguments):
    with contextlib.suppress(worker.api.nixlBind.nixlBackendError):
        getattr(worker, method)(*arguments)
        raise AssertionError(f"{method} was not refused")


def cause_hip_error(_):
    return gpu.runtime().library.hipSetDevice(99)


def cxi_counters(_):
    """The totals of the cxi test provider's run."""
    values = (ctypes.c_uint64 * 10)()
    assert ctypes.CDLL(os.environ["SIM_CXI_LIBRARY"]).sim_cxi_read_counters(-1, -1, values) == 0
    return {"rma_bytes_out": values[0], "message_bytes_out": values[4], "rules_broken": values[9]}


def create_engine_directly(_, plugin, inserted_words):
    """Calls the plugin as a NIXL would whose record starts with more fields. Says if that worked."""
    record = (ctypes.c_uint64 * 24)(*[1] * inserted_words)
    for index in (inserted_words, inserted_words + 4):
        # A short std::string points at its own third word.
        record[index : index + 3] = ctypes.addressof(record) + 8 * (index + 2), 1, ord("x")
    init = ctypes.CDLL(plugin).nixl_plugin_init
    init.restype = ctypes.POINTER(ctypes.c_void_p)
    create, destroy = (ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(f) for f in init()[1:3])
    engine = create(record)
    destroy(engine)
    return engine is not None


def send_and_stay_connected(worker, address, messages):
    host, port = address.split(":")
    for message in messages:
        worker.kept.append(socket.create_connection((host, int(port))))
        worker.kept[-1].sendall(message)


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
