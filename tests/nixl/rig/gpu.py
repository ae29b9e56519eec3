"""GPU memory as an application gets it, from HIP or CUDA, whichever has a device."""

import ctypes
import functools
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p

PINNED, ON_DEVICE, READ_WRITE, INFER_DIRECTION = 1, 1, 3, 4


class Gpu:
    """The two runtimes agree on the VMM calls and their records, but for a prefix."""

    def call(self, name, *arguments):
        wide = [c_uint64(value) if isinstance(value, int) else value for value in arguments]
        status = getattr(self.library, self.prefix + name)(*wide)
        if status:
            raise RuntimeError(f"{self.prefix}{name} gave error {status}")

    def _ask(self, name, *arguments, kind=c_uint64):
        result = kind()
        self.call(name, byref(result), *arguments)
        return result.value

    def reserve(self, size):
        return self._ask("MemAddressReserve", size, 0, 0, 0)

    def map(self, address, size, device):
        """Puts new pages at `address`, which nobody may use yet."""
        self.use(device)
        properties = (c_uint32 * 8)(PINNED, 0, ON_DEVICE, device)
        handle = self._ask("MemCreate", size, properties, 0)
        self.call("MemMap", address, size, 0, handle, 0)
        self.call("MemRelease", handle)

    def grant(self, address, size, device):
        self.call("MemSetAccess", address, size, (c_uint32 * 3)(ON_DEVICE, device, READ_WRITE), 1)

    def unmap(self, address, size):
        self.call("MemUnmap", address, size)


class Hip(Gpu):
    prefix = "hip"

    def __init__(self):
        self.library = ctypes.CDLL("libamdhip64.so")
        self.use(0)

    def use(self, device):
        self.call("SetDevice", device)

    def allocate(self, size, device):
        self.use(device)
        return self._ask("Malloc", size)

    def allocate_pinned(self, size):
        return self._ask("HostMalloc", size, 0)

    def copy(self, to, source, size):
        self.call("Memcpy", to, source, size, INFER_DIRECTION)
        self.call("DeviceSynchronize")

    def thread_state(self):
        """The last error, which this clears, and the current device."""
        return self.library.hipGetLastError(), self._ask("GetDevice", kind=c_int)

    def simulator_counter(self, name):
        self.library.sim_rocm_counter.restype = c_uint64
        return self.library.sim_rocm_counter(name.encode())


class Cuda(Gpu):
    prefix = "cu"

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.call("Init", 0)
        self.use(0)

    def use(self, device):
        self.call("CtxSetCurrent", self._ask("DevicePrimaryCtxRetain", device, kind=c_void_p))

    def allocate(self, size, device):
        self.use(device)
        return self._ask("MemAlloc_v2", size)

    def allocate_pinned(self, size):
        return self._ask("MemHostAlloc", size, 0)

    def copy(self, to, source, size):
        self.call("Memcpy", to, source, size)
        self.call("CtxSynchronize")


@functools.cache
def runtime():
    reasons = []
    for kind in (Hip, Cuda):
        try:
            return kind()
        except (OSError, RuntimeError) as error:
            reasons.append(str(error))
    raise RuntimeError(f"no GPU: {'; '.join(reasons)}")
