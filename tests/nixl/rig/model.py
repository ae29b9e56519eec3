"""What a model does on its GPU: through PyTorch on a real one, and by the simulator's controls."""

import ctypes
import functools

from . import gpu
from .memory import CHUNK


class Torch:
    def __init__(self):
        import torch

        self.torch, self.cuda = torch, torch.cuda

    def allocate(self, size, is_vmm):
        self.tensor = self.torch.empty(size, dtype=self.torch.uint8, device="cuda")
        assert all(part["is_expandable"] == is_vmm for part in self.cuda.memory_snapshot())
        return self.tensor.data_ptr()

    def free(self):
        del self.tensor
        self.cuda.empty_cache()

    def free_bytes(self):
        return self.cuda.mem_get_info()[0]

    def compute(self):
        """Starts a kernel of some seconds, on the default stream."""
        self.cuda._sleep(5_000_000_000)

    def is_computing(self):
        return not self.cuda.default_stream().query()

    def finish_computing(self):
        self.cuda.synchronize()

    def begin_capture(self):
        self.steps, self.graph = self.torch.zeros(1, device="cuda"), self.cuda.CUDAGraph()
        self.capture = self.cuda.graph(self.graph, capture_error_mode="global")
        self.capture.__enter__()
        self.steps += 1

    def end_capture(self):
        """Says whether the graph is sound."""
        self.steps += 1
        self.capture.__exit__(None, None, None)
        self.graph.replay()
        return self.steps.item() == 2


class Simulated:
    def __init__(self):
        self.hip = gpu.runtime()

    def allocate(self, size, is_vmm):
        self.size, self.is_vmm = -(-size // CHUNK) * CHUNK, is_vmm
        self.base = self.hip.reserve(self.size) if is_vmm else self.hip.allocate(size, 0)
        if is_vmm:
            for address in range(self.base, self.base + self.size, CHUNK):
                self.hip.map(address, CHUNK, 0)
            self.hip.grant(self.base, self.size, 0)
        return self.base

    def free(self):
        if self.is_vmm:
            self.hip.unmap(self.base, self.size)
            self.hip.call("MemAddressFree", self.base, self.size)
        else:
            self.hip.call("Free", self.base)

    def free_bytes(self):
        free = ctypes.c_uint64()
        self.hip.call("MemGetInfo", ctypes.byref(free), 0)
        return free.value

    def compute(self):
        scratch, self.stream = self.hip.allocate(2, 0), ctypes.c_void_p()
        self.hip.call("StreamCreateWithFlags", ctypes.byref(self.stream), 1)
        self.hip.library.sim_rocm_hold_stream(self.stream, 1)
        self.hip.call("MemcpyAsync", scratch, scratch + 1, 1, gpu.INFER_DIRECTION, self.stream)

    def is_computing(self):
        return self.hip.library.hipStreamQuery(self.stream) != 0

    def finish_computing(self):
        self.hip.library.sim_rocm_hold_stream(self.stream, 0)

    def begin_capture(self):
        self.hip.library.sim_rocm_set_capturing(1)

    def end_capture(self):
        self.hip.library.sim_rocm_set_capturing(0)
        return self.hip.simulator_counter("captures_invalidated") == 0


@functools.cache
def _model():
    return Simulated() if hasattr(gpu.runtime().library, "sim_rocm_counter") else Torch()


def does(_, method, *arguments):
    """For `Agent.run`."""
    return getattr(_model(), method)(*arguments)
