"""Host memory that is not plainly readable and writable, made by `Agent.run`."""

import ctypes
import mmap
import tempfile


def map_file(worker, data, protection, flags):
    """Gives its address."""
    worker.file = tempfile.TemporaryFile(dir="/var/tmp")  # noqa: SIM115
    worker.file.write(data)
    worker.file.flush()
    return _map(worker.file, len(data), protection, flags)


def map_pool(worker, size):
    """Gives the address of a file in /dev/shm that has no pages yet."""
    worker.file = tempfile.TemporaryFile(dir="/dev/shm")  # noqa: SIM115
    worker.file.truncate(size)
    return _map(worker.file, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED)


def _map(file, size, protection, flags):
    call = ctypes.CDLL(None).mmap
    call.restype, call.argtypes = ctypes.c_long, [ctypes.c_long] * 6
    return call(0, size, protection, flags, file.fileno(), 0)


def cut_file(worker, size):
    worker.file.truncate(size)


def protect(_, address, size, protection):
    assert (
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), protection) == 0
    )


def register_views(worker, address, size, count):
    views = [(address + index * size, size, 0, "") for index in range(count)]
    worker.views = worker.agent.register_memory(views, "DRAM")


def deregister_views(worker):
    worker.agent.deregister_memory(worker.views)
