"""The child process behind an `Agent`: a NIXL agent and its memory, which answers calls."""

import ctypes
import importlib
import importlib.util
import itertools
import mmap
import sys
import traceback
import types
from multiprocessing.connection import Connection

from . import gpu
from .waiting import wait_until


def import_nixl():
    # Before 1.5, NIXL imports torch, only to recognise tensors.
    if not importlib.util.find_spec("torch"):
        sys.modules["torch"] = types.ModuleType("torch")
        sys.modules["torch"].Tensor = type("Tensor", (), {})
    package = next(
        filter(importlib.util.find_spec, ["nixl_cu12", "nixl_cu13", "nixl_rocm", "nixl"])
    )
    return importlib.import_module(f"{package}._api")


class Worker:
    """A range is (address, size, device, "DRAM" or "VRAM")."""

    def __init__(self):
        self.api = import_nixl()
        self.kept = []
        self.requests = {}
        self.numbers = itertools.count()
        self.agent = None

    def start(self, name, backend, parameters, progress_thread, sync_mode=None):
        config = self.api.nixl_agent_config(enable_prog_thread=progress_thread, backends=[])
        if sync_mode:
            config.sync_mode = self.api.nixl_thread_sync_t[f"NIXL_THREAD_SYNC_{sync_mode}"]
        self.agent = self.api.nixl_agent(name, config)
        self.agent.create_backend(backend, parameters)

    def destroy(self):
        self.requests.clear()
        self.agent = None

    def nixl(self, method, *arguments):
        return getattr(self.agent, method)(*arguments)

    def gpu(self, method, *arguments):
        return getattr(gpu.runtime(), method)(*arguments)

    def run(self, function, *arguments):
        return function(self, *arguments)

    def allocate_host(self, size, at=None):
        call = ctypes.CDLL(None).mmap
        call.restype, call.argtypes = ctypes.c_long, [ctypes.c_long] * 6
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        address = call(at or 0, size, access, flags, -1, 0)
        assert address != -1 and at in (None, address)
        return address

    def store(self, where, data):
        _copy(where, where[0], ctypes.cast(data, ctypes.c_void_p).value)

    def load(self, where):
        data = ctypes.create_string_buffer(where[1])
        _copy(where, ctypes.addressof(data), where[0])
        return data.raw

    def register(self, where):
        self.agent.register_memory([(*where[:3], "")], where[3])

    def deregister(self, where):
        self.agent.deregister_memory(self.agent.get_reg_descs([(*where[:3], "")], where[3]))

    def descriptors(self, where, spans):
        """`spans` are offsets into the range, with sizes."""
        address, _, device, memory = where
        listed = [(address + offset, size, device) for offset, size in spans]
        return self.api.nixlBind.nixlXferDList(self.agent.nixl_mems[memory], listed)

    def prepare(self, operation, peer, local, local_spans, remote, remote_spans):
        sides = self.descriptors(local, local_spans), self.descriptors(remote, remote_spans)
        number = next(self.numbers)
        self.requests[number] = self.agent.initialize_xfer(operation, *sides, peer)
        return number

    def on_request(self, method, number, *arguments):
        return getattr(self.agent, method)(self.requests[number], *arguments)

    def discard(self, number):
        self.requests.pop(number).release()

    def wait(self, number):
        request = self.requests[number]
        wait_until(lambda: self.agent.check_xfer_state(request) == "DONE", "a transfer")

    def notifications(self, at_least):
        found = []

        def has_enough():
            for sender, messages in self.agent.get_new_notifs().items():
                found.extend((sender, message) for message in messages)
            return len(found) >= at_least

        wait_until(has_enough, f"{at_least} notifications")
        return found

    def in_one_go(self, *calls):
        """Leaves no time between the calls, each of which is a method's name and arguments."""
        return [getattr(self, method)(*arguments) for method, *arguments in calls]


def _copy(where, to, source):
    _, size, device, memory = where
    if memory == "VRAM":
        gpu.runtime().use(device)
        gpu.runtime().copy(to, source, size)
    else:
        ctypes.memmove(to, source, size)


def serve(connection):
    worker = Worker()
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return worker.destroy()
        try:
            connection.send((None, getattr(worker, method)(*arguments)))
        except Exception as error:  # noqa: BLE001 (it is raised again in the test)
            connection.send((type(error).__name__, traceback.format_exc()))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
