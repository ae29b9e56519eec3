"""Named tensors in registered memory, ours and a peer's."""

import weakref
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from . import _native
from ._describe import page_numbers
from ._errors import ArgumentError
from ._peer import Closing, Peer
from ._transfer import Stream, Transfer

Index: TypeAlias = int | slice | EllipsisType | tuple[int | slice | EllipsisType, ...]


class TensorInfo(NamedTuple):
    """A tensor's shape, and its type as PyTorch and NumPy name it, such as `bfloat16`."""

    shape: tuple[int, ...]
    dtype: str


def _info(native: _native.Tensors | _native.Remote) -> dict[str, TensorInfo]:
    return {name: TensorInfo(tuple(shape), dtype) for name, shape, dtype in native.list()}


def _parts(index: Index) -> Sequence[object]:
    return index if isinstance(index, tuple) else [index]


class RemoteTensors:
    """A peer's tensors, from `Engine.load`. They are selected and indexed as `Tensors` are."""

    # Indexing must not make it look like a sequence.
    __iter__ = None

    def __init__(self, native: _native.Remote, peer: Peer) -> None:
        self._native = native
        self.peer: Peer = peer

    @property
    def info(self) -> dict[str, TensorInfo]:
        """Each tensor's shape and type, by name."""
        return _info(self._native)

    def select(self, *names: str) -> "RemoteTensors":
        """Only these."""
        return RemoteTensors(self._native.select(names), self.peer)

    def __getitem__(self, index: Index) -> "RemoteTensors":
        """The same part of each."""
        return RemoteTensors(self._native.index(_parts(index)), self.peer)

    def __repr__(self) -> str:
        return f"<slingrail.RemoteTensors: {len(self.info)} of {self.peer.name!r}>"


def _close(native: _native.Tensors, _owners: object) -> None:
    native.close()


class Registration:
    """Keeps memory alive until it has been deregistered."""

    def __init__(self, native: _native.Tensors, engine: object, owners: object) -> None:
        self.engine = engine
        self.close: weakref.finalize[..., Any] = weakref.finalize(self, _close, native, owners)


class Tensors(Closing):
    """Registered tensors, from `Engine.register`. Closing them, or any part, deregisters them all.

    A transfer pairs ours with the peer's by name, unless each side has only one. The two may lie
    differently in memory, and one may be on a GPU and the other not.
    """

    __iter__ = None

    def __init__(
        self, native: _native.Tensors, engine: _native.Engine, registration: Registration
    ) -> None:
        self._native, self._engine, self._registration = native, engine, registration
        self._close = registration.close

    @property
    def metadata(self) -> bytes:
        """What a peer passes to `Engine.load`. Whoever has it can read and write this memory."""
        return self._native.metadata(self._engine)

    @property
    def info(self) -> dict[str, TensorInfo]:
        """Each tensor's shape and type, by name."""
        return _info(self._native)

    def select(self, *names: str) -> "Tensors":
        """Only these."""
        return Tensors(self._native.select(names), self._engine, self._registration)

    def __getitem__(self, index: Index) -> "Tensors":
        """The same part of each, as in `cache[:, 4:8]` or `weights[..., ::2]`."""
        return Tensors(self._native.index(_parts(index)), self._engine, self._registration)

    def read(
        self,
        remote: RemoteTensors,
        pages: Any = None,
        remote_pages: Any = None,
        *,
        axis: int = 0,
        notify: bytes | None = None,
        after: Stream | None = None,
        post: bool = True,
    ) -> Transfer:
        """Starts to copy the peer's tensors into these, and returns at once.

        `pages` is a list or array of places along `axis`, and only those move, in every tensor.
        The peer's are `remote_pages`, or else the same. `notify` and `after` are as for
        `Transfer.post`, which is left to the caller if `post` is false.
        """
        return self._start(False, remote, (pages, remote_pages, axis), notify, after, post)

    def write(
        self,
        remote: RemoteTensors,
        pages: Any = None,
        remote_pages: Any = None,
        *,
        axis: int = 0,
        notify: bytes | None = None,
        after: Stream | None = None,
        post: bool = True,
    ) -> Transfer:
        """Starts to copy these into the peer's tensors. The rest is as for `read`."""
        return self._start(True, remote, (pages, remote_pages, axis), notify, after, post)

    def _start(
        self,
        writes: bool,
        remote: RemoteTensors,
        paging: tuple[Any, Any, int],
        notify: bytes | None,
        after: Stream | None,
        post: bool,
    ) -> Transfer:
        ours, theirs, axis = paging
        if not isinstance(remote, RemoteTensors):
            raise ArgumentError(f"a {type(remote).__name__} is not what Engine.load gives")
        if axis < 0 or (ours is None and theirs is not None):
            raise ArgumentError("`remote_pages` needs `pages`, and `axis` counts from 0")
        if not post and (notify is not None or after is not None):
            raise ArgumentError("with post=False, give `notify` and `after` to Transfer.post")
        pages = None
        if ours is not None:
            numbers = page_numbers(ours)
            pages = axis, numbers, numbers if theirs is None else page_numbers(theirs)
        native = self._native.prepare(writes, remote.peer._native, remote._native, pages)
        transfer = Transfer(native, (self, remote))
        return transfer.post(notify, after=after) if post else transfer

    def __repr__(self) -> str:
        return f"<slingrail.Tensors: {len(self.info)}>"
