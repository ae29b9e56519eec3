"""Host memory that is not plainly readable and writable, made by `Agent.run`."""

import ctypes
import mmap
import tempfile

import numpy


def map_file(worker, data, protection, flags):
    """Gives its address."""
    worker.file = tempfile.TemporaryFile(dir="/var/tmp")  # noqa: SIM115
    worker.file.write(data)
    worker.file.flush()
    mapping = mmap.mmap(worker.file.fileno(), 0, flags=flags, prot=protection)
    worker.kept.append(mapping)
    return numpy.frombuffer(mapping, numpy.uint8).ctypes.data


def cut_file(worker, size):
    worker.file.truncate(size)


def protect(_, address, size, protection):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), protection) == 0


def register_views(worker, address, size, count):
    views = [(address + index * size, size, 0, "") for index in range(count)]
    worker.views = worker.agent.register_memory(views, "DRAM")


def deregister_views(worker):
    worker.agent.deregister_memory(worker.views)
