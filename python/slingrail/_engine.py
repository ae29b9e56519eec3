"""The engine."""

import collections
import math
import time
import weakref
from typing import Any, NamedTuple

from . import _events, _native
from ._describe import describe, flatten
from ._errors import ArgumentError
from ._peer import Closing, Peer
from ._tensors import Registration, RemoteTensors, Tensors


class Notification(NamedTuple):
    """A message, with the name of the engine that sent it."""

    sender: str
    message: bytes


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


class Engine(Closing):
    """Moves tensors between this process and its peers. Threads can share it; a fork cannot.

    Peers see `name` as the sender of our notifications. `settings` are slingrail's, such as
    `timeout="30s"` or `nics=["cxi0"]`, and the variables `SLINGRAIL_*` override them.
    """

    def __init__(self, name: str, **settings: object) -> None:
        _events.start(settings.get("log"))
        given = [(key, _text(value)) for key, value in settings.items() if value is not None]
        try:
            self._native = _native.Engine(name, given)
        finally:
            _events.deliver()
        self._close = weakref.finalize(self, self._native.close)
        self._peers: weakref.WeakValueDictionary[bytes, Peer] = weakref.WeakValueDictionary()
        self.name: str = name

    @property
    def metadata(self) -> bytes:
        """What a peer passes to `connect`, if it only wants to send us notifications."""
        return self._native.metadata()

    def register(self, tensors: Any) -> Tensors:
        """Registers a tensor, or a dict or list of them, and keeps them alive until it is closed.

        A tensor is anything with DLPack or the buffer protocol, in host or GPU memory. It may be
        strided, empty, read-only or tied to another. Do not resize it meanwhile.
        """
        found = [(name, describe(name, tensor)) for name, tensor in flatten(tensors)]
        for name, count in collections.Counter(name for name, _ in found).most_common(1):
            if count > 1:
                raise ArgumentError(f"{count} tensors have the name {name!r}; rename some")
        listed = [
            (name, it.address, it.dtype, it.item_bytes, it.shape, it.strides, it.is_writable)
            for name, it in found
        ]
        native = _native.Tensors(self._native, listed)
        registered = Tensors(native, self._native, Registration(native, self, found))
        _events.deliver()
        return registered

    def connect(self, metadata: bytes) -> Peer:
        """The peer with this `Engine.metadata`, which may be our own. Nothing is sent yet."""
        metadata = bytes(memoryview(metadata))
        peer = self._peers.get(metadata)
        if peer is None or not peer._close.alive:
            peer = self._peers[metadata] = Peer(self._native.connect(metadata), self)
            _events.deliver()
        return peer

    def load(self, metadata: bytes) -> RemoteTensors:
        """The tensors with this `Tensors.metadata`. Their peer is connected, unless it has been."""
        metadata = bytes(memoryview(metadata))
        peer = self.connect(_native.engine_of(metadata))
        return RemoteTensors(_native.Remote(peer._native, metadata), peer)

    def notifications(self, timeout: float | None = 0) -> list[Notification]:
        """Takes those that have arrived, each sender's in order.

        If there are none, it waits for up to `timeout` seconds, or for ever if that is `None`.
        """
        began, patience = time.monotonic(), math.inf if timeout is None else timeout
        while not (arrived := self._native.notifications()):
            waited = time.monotonic() - began
            if waited >= patience:
                break
            time.sleep(min(waited / 16, 0.001))
        return [Notification(*it) for it in arrived]

    @property
    def rails(self) -> dict[str, dict[str, int]]:
        """Its ways out, by name, each with the totals of the transfers that we started on it."""
        return dict(self._native.rails())

    def __repr__(self) -> str:
        return f"<slingrail.Engine {self.name!r}>"
