"""The state of one registration, and an engine's registry of them all."""

import time
from collections.abc import Hashable, Iterable
from typing import Any

from . import _arguments, _events, _models, _native, _storage
from ._closing import Resource
from ._describe import Description, describe, flatten, is_of_a_model
from ._errors import ArgumentError, MovedError
from ._streams import After, Framework, to_follow

# Seconds. A check for moved tensors that takes longer is rate-limited during a burst of calls.
_QUICK_CHECK = 1e-3


class Registration(Resource):
    """Keeps memory alive until it has been deregistered."""

    def __init__(self, registry: "Registry") -> None:
        super().__init__(None, registry.timeout)
        self.registry = registry
        self.members: dict[str, Description] = {}
        self.frameworks: dict[Hashable, Framework] = {}
        # Each PyTorch tensor, with the address and the strides that it had.
        self.movable: dict[str, tuple[Any, int, tuple[int, ...]]] = {}
        # Where a model holds them.
        self._slots: dict[str, _models.Slot] = {}
        # The error message, if the registration has closed because a tensor moved.
        self.moved: str | None = None
        self._guards: set[_storage.Guard] = set()

    def open(
        self, engine: _native.Engine, tensors: Any, read_only: bool, after: After
    ) -> _native.Tensors:
        listed = []
        for name, tensor in flatten(tensors):
            if _arguments.text("a tensor's name", name) in self.members:
                raise ArgumentError(f"two tensors have the name {name!r}; rename one")
            it = self.members[name] = describe(name, tensor, self._guard)
            is_writable = it.is_writable and not read_only
            listed.append(
                (name, it.address, it.dtype, it.item_bytes, it.shape, it.strides, is_writable)
            )
            if it.framework and after is not False:
                self.frameworks[it.framework.key] = it.framework
            if it.is_movable:
                self.movable[name] = tensor, it.address, tensor.stride()
        movable = {name: it[0] for name, it in self.movable.items()}
        if is_of_a_model(tensors, movable.values()):
            self._slots = _models.find_slots(movable)
        self.registry.add(self)
        _native.synchronize(*to_follow(list(self.frameworks.values()), after))
        self.check(())
        native = self.native = _native.Tensors(engine, listed)
        self.check(())
        return native

    def _guard(self, name: str, tensor: Any) -> None:
        self._guards.add(_storage.guard(tensor, self, name))

    def look_for_moves(self, names: Iterable[str]) -> None:
        """Compares addresses: a guard misses `param.data = ...` if the old storage lives on."""
        movable, slots = self.movable, self._slots
        for name in names if movable else ():
            tensor, address, strides = movable[name]
            if tensor.data_ptr() != address or tensor.stride() != strides:
                self.on_moved(name, _storage.NEW_DATA)
                break
            if name in slots and slots[name].has_left():
                self.on_moved(name, _storage.REPLACED)
                break

    def check(self, names: Iterable[str]) -> None:
        self.look_for_moves(names)
        if self.moved:
            raise MovedError(self.moved)

    def on_moved(self, name: str, how: str) -> None:
        if self.is_open and self.moved is None:
            self.moved = (
                f"the tensor {name!r} has left its registered memory, since {how}, so its "
                "registration is closed; register it again, and give peers the new metadata"
            )
            _events.logger.warning("%s", self.moved)
            if isinstance(self.native, _native.Tensors):
                self.native.keep_metadata()
        self.close()

    def release(self) -> None:
        self.registry.remove(self)
        for guard in list(self._guards):
            guard.release(self)
        self.members, self.frameworks, self.movable, self._slots = {}, {}, {}, {}


class Selection:
    """Some of a registration's tensors. Only names are kept, so that closing releases them."""

    def __init__(self, registration: Registration, names: Iterable[str]) -> None:
        self.registration, members = registration, registration.members
        found = {name: members[name] for name in names if name in members}
        self._movable = [name for name, it in found.items() if it.is_movable]
        self._keys = {it.framework.key for it in found.values() if it.framework}

    def look_for_moves(self) -> None:
        self.registration.look_for_moves(self._movable)

    def check(self) -> None:
        """Raises `MovedError` if a selected tensor has moved."""
        self.registration.check(self._movable)

    def frameworks(self) -> Iterable[Framework]:
        return filter(None, map(self.registration.frameworks.get, self._keys))


class Selections:
    """The selections of a list of pairs, which act as one."""

    def __init__(self, selections: Iterable[Selection]) -> None:
        self._all = set(selections)

    def check(self) -> None:
        for selection in self._all:
            selection.check()

    def frameworks(self) -> Iterable[Framework]:
        return {it.key: it for selection in self._all for it in selection.frameworks()}.values()


class Registry:
    """An engine's open registrations. A notification may refer to any of them."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.all: set[Registration] = set()
        self._frameworks: dict[Hashable, dict[Registration, Framework]] = {}
        self._next_check = 0.0

    def add(self, registration: Registration) -> None:
        self.all.add(registration)
        for key, framework in registration.frameworks.items():
            self._frameworks.setdefault(key, {})[registration] = framework

    def remove(self, registration: Registration) -> None:
        self.all.discard(registration)
        for key in list(registration.frameworks):
            self._frameworks.get(key, {}).pop(registration, None)

    def frameworks(self) -> list[Framework]:
        """One framework per key. The iteration runs no Python code, so it needs no lock."""
        in_use = filter(None, self._frameworks.values())
        return list(map(next, map(iter, map(dict.values, in_use))))

    def look_for_moves(self) -> None:
        began = time.monotonic()
        if began >= self._next_check:
            for registration in list(self.all):
                registration.look_for_moves(registration.movable)
            if (took := time.monotonic() - began) > _QUICK_CHECK:
                self._next_check = began + 10 * took
