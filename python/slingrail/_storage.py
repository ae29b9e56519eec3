"""Keeps PyTorch from freeing registered memory, and detects when a tensor is moved.

Holding a storage is not enough, since `resize_` and `share_memory_` give the same storage other
memory. So those methods first close the registrations, and what would resize it from C++ is refused.
"""

import ctypes
import functools
import gc
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

# A storage's methods that free its memory, with what they do to its tensors.
_MOVES = {
    "resize_": "its storage was resized",
    "_share_fd_cpu_": "it was moved to shared memory",
    "_share_filename_cpu_": "it was moved to shared memory",
    "_swap_data_ptr_": "its storage was given other memory",
}
NEW_DATA = "it was given other data"
REPLACED = "its module was given another in its place"


class Listener(Protocol):
    def on_moved(self, name: str, how: str) -> None:
        """Returns once no transfer accesses the tensor's memory, and its guard is released."""


def _torch() -> Any:
    return sys.modules["torch"]


@functools.cache
def _resizable_offset() -> int | None:
    """The offset of `StorageImpl`'s resizable flag, which Python can read but not set.

    The flag follows the data pointer and the size. It is the byte that changes `resizable()`.
    """
    probe = _torch().UntypedStorage(8, device="cpu")
    for offset in range(56, 72):
        byte = ctypes.c_uint8.from_address(probe._cdata + offset)
        if byte.value == 1:
            byte.value = 0
            is_flag, byte.value = not probe.resizable(), 1
            if is_flag:
                return offset
    return None


def _set_resizable(storage: Any, is_resizable: bool) -> None:
    if offset := _resizable_offset():
        ctypes.c_bool.from_address(storage._cdata + offset).value = is_resizable


@functools.cache
def _announces_free() -> bool:
    """Whether a storage's Python object is always finalized before its memory (PyTorch 2.10+)."""
    torch = _torch()
    tensor = torch.empty(8, device="cpu")
    storage = tensor.untyped_storage()
    in_cpp, in_python = storage._weak_ref(), weakref.finalize(storage, lambda: None)
    del storage, tensor
    has_ended = not in_python.alive
    torch.UntypedStorage._free_weak_ref(in_cpp)
    return has_ended


def _is_shared_by_descriptor(storage: Any) -> bool:
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return False
    return True


class Guard:
    """Watches one storage for all the registrations that use it."""

    def __init__(self, storage: Any) -> None:
        self._key: int = storage._cdata
        # Each listener maps to the name of one of its tensors in the storage.
        self.listeners: dict[Listener, str] = {}
        # The registered tensors hold the storage, so it is freed only once they all have other
        # data.
        self._storage = weakref.ref(storage, lambda _: self.announce(NEW_DATA))
        self._held = None if _announces_free() else storage
        self._was_resizable: bool = storage.resizable()
        _set_resizable(storage, False)
        for method in filter(functools.partial(hasattr, storage), _MOVES):
            setattr(storage, method, functools.partial(self._intercept, method))

    def announce(self, how: str) -> None:
        for listener, name in self.listeners.copy().items():
            listener.on_moved(name, how)

    def _intercept(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        storage: Any = self._storage()
        if method == "resize_":
            if self._was_resizable and arguments == (storage.nbytes(),):
                return storage
            moves = self._was_resizable
        elif method.startswith("_share") and storage.is_shared():
            moves = _is_shared_by_descriptor(storage) != (method == "_share_fd_cpu_")
        else:
            moves = True
        if moves:
            self.announce(_MOVES[method])
        return getattr(type(storage), method)(storage, *arguments, **keywords)

    def release(self, listener: Listener) -> None:
        with _lock:
            if self.listeners.pop(listener, None) is None or self.listeners:
                return
            del _guards[self._key]
            if (storage := self._storage()) is not None:
                _set_resizable(storage, self._was_resizable)
                for method in _MOVES:
                    vars(storage).pop(method, None)
            self._held = None


_guards: dict[int, Guard] = {}
# Reentrant, since the garbage collector can call `release` while this thread holds the lock.
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def guard(tensor: Any, listener: Listener, name: str) -> Guard:
    """Guards the tensor's storage. Read the tensor's address only after this returns."""
    storage = tensor.untyped_storage()
    _watch_modules()
    with _lock:
        found = _guards.get(storage._cdata)
        if found is not None:
            found.listeners.setdefault(listener, name)
        if found is None or _guards.get(storage._cdata) is not found:
            found = _guards[storage._cdata] = Guard(storage)
            found.listeners[listener] = name
    # A multiprocessing queue's thread may be moving the storage to shared memory, so wait for it.
    if sharing := _torch().storage._share_memory_map.get(storage._cdata):
        with sharing:
            pass
    return found


# By a module's id and a name in it, the guard and the place of a registered tensor that it has held.
_slots: dict[int, dict[str, tuple[Guard, object]]] = {}


def watch_slot(module: Any, name: str, tensor: Any) -> None:
    """Has the tensor's guard told if the module is given another of that name."""
    if id(module) not in _slots:
        _slots[id(module)] = {}
        weakref.finalize(module, _slots.pop, id(module), None).atexit = False
    if found := _guards.get(tensor.untyped_storage()._cdata):
        _slots[id(module)][name] = found, place(tensor)


@functools.cache
def _watch_modules() -> None:
    torch = _torch()

    def on_assigned(slots: str, module: Any, name: str, new: Any) -> None:
        if torch.compiler.is_compiling() or not _guards:
            return
        try:
            old = getattr(module, slots)[name]
            found, old_place = _guards[old.untyped_storage()._cdata], place(old)
        except (AttributeError, KeyError, RuntimeError, ValueError):
            # The old one may have been deleted first.
            if (watched := _slots.get(id(module), {}).get(name)) is None:
                return
            found, old_place = watched
        if new is None or place(new) != old_place:
            found.announce(REPLACED)

    hooks = torch.nn.modules.module
    hooks.register_module_parameter_registration_hook(functools.partial(on_assigned, "_parameters"))
    hooks.register_module_buffer_registration_hook(functools.partial(on_assigned, "_buffers"))


def place(tensor: Any) -> object:
    try:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    except (RuntimeError, ValueError):
        return id(tensor)


def parameters_for(aliases: Iterable[Any]) -> list[Any]:
    """The parameters that a state dict's tensors stand for, or else the tensors themselves.

    `param.data = ...` leaves the state dict's alias as it was, and the alias does not refer to the
    parameter, so the parameter is looked for among all objects.
    """
    torch = _torch()
    kinds = [torch.nn.Parameter]
    for kind in kinds:
        kinds += kind.__subclasses__()
    wanted = set(kinds)
    found = {place(it): it for it in gc.get_objects() if type(it) in wanted}
    return [found.get(place(it), it) if type(it) is torch.Tensor else it for it in aliases]
