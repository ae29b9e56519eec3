"""Streams and tensors on the simulated ROCm, which no real framework can run on."""

import ctypes
import functools
import os
import threading
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_void_p
from pathlib import Path

import pytest

from slingrail import _native

needs_rocm = pytest.mark.skipif(
    "SIM_ROCM_VERSION" not in os.environ, reason="needs scripts/with-sim rocm"
)


@functools.cache
def loaded_hip():
    _native.new_stream((True, 0))
    rows = Path("/proc/self/maps").read_text().splitlines()
    return ctypes.CDLL(next(row.split()[-1] for row in rows if "libamdhip64" in row))


class Stream:
    """It looks like PyTorch's."""

    def __init__(self, gpu=0):
        self.device_index, self.cuda_stream = gpu, _native.new_stream((True, gpu))
        self._handle = c_void_p(self.cuda_stream)

    def hold(self, is_held=True):
        """As if a long kernel ran."""
        loaded_hip().sim_rocm_hold_stream(self._handle, is_held)

    def fill(self, tensor, value):
        source, size = c_void_p(), c_size_t(tensor.size)
        assert not loaded_hip().hipHostMalloc(byref(source), size, 0)
        ctypes.memset(source, value, tensor.size)
        to = c_void_p(tensor.address)
        assert not loaded_hip().hipMemcpyAsync(to, source, size, 1, self._handle)

    def is_idle(self):
        status = loaded_hip().hipStreamQuery(self._handle)
        loaded_hip().hipGetLastError()
        return not status

    def release_soon(self):
        threading.Timer(0.3, self.hold, [False]).start()


class Record(ctypes.Structure):
    """A `DLManagedTensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("dtype", c_uint8 * 4),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("unused", c_void_p * 3),
    )


# A consumer reads a record until it lets go of it.
_records = []


class OnGpu:
    """Bytes at an address, as a library on ROCm would export them. It works on `current`."""

    current = None

    def __init__(self, address, size, gpu=0):
        self.address, self.size, self.gpu = address, size, gpu
        self.record = Record(address, (10, gpu), 1, (1, 8, 1, 0), (c_int64 * 1)(size))
        _records.append(self.record)

    def typed(self, dtype, shape, strides=None):
        """`dtype` is DLPack's code and the number of bits."""
        record, sizes = self.record, c_int64 * len(shape)
        record.dtype, record.ndim, record.shape = (*dtype, 1, 0), len(shape), sizes(*shape)
        if strides:
            record.strides = sizes(*strides)
        return self

    def __dlpack_device__(self):
        return 10, self.gpu

    def __dlpack__(self, stream):
        assert stream > 2
        if self.current:
            hip, event, device = loaded_hip(), c_void_p(), ctypes.c_int()
            assert not hip.hipGetDevice(byref(device)) and not hip.hipSetDevice(self.gpu)
            assert not hip.hipEventCreate(byref(event))
            assert not hip.hipEventRecord(event, self.current._handle)
            assert not hip.hipStreamWaitEvent(c_void_p(stream), event, 0)
            assert not hip.hipEventDestroy(event) and not hip.hipSetDevice(device)
        make = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)
        address = ctypes.addressof(self.record)
        return make(("PyCapsule_New", ctypes.pythonapi))(address, b"dltensor", None)


class SimulatedCopy:
    """The memory and the view again, on a simulated GPU. `code` is DLPack's, for the type."""

    def __init__(self, memory, view, code=1):
        self.memory, self.address = memory, ctypes.c_void_p()
        assert not loaded_hip().hipMalloc(ctypes.byref(self.address), memory.nbytes)
        self._copy(self.address, ctypes.c_void_p(memory.ctypes.data), 1)
        first = self.address.value + view.ctypes.data - memory.ctypes.data
        strides = [it // view.itemsize for it in view.strides]
        self.tensor = OnGpu(first, memory.nbytes).typed(
            (code, 8 * view.itemsize), view.shape, strides
        )

    def _copy(self, to, source, kind):
        assert not loaded_hip().hipMemcpy(to, source, ctypes.c_size_t(self.memory.nbytes), kind)

    def fetch(self):
        self._copy(ctypes.c_void_p(self.memory.ctypes.data), self.address, 2)
