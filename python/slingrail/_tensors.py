"""Named tensors in registered memory, ours and a peer's."""

from collections.abc import Iterable
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from . import _arguments, _native
from ._closing import Closing, Handle, Resource, when_collected
from ._errors import ArgumentError
from ._peer import Peer
from ._registration import Registration, Selection, Selections
from ._streams import After, to_follow
from ._transfer import Transfer

Index: TypeAlias = int | slice | EllipsisType | tuple[int | slice | EllipsisType, ...]


class TensorInfo(NamedTuple):
    """A tensor's shape, and its type as PyTorch and NumPy name it, such as `bfloat16`."""

    shape: tuple[int, ...]
    dtype: str


def _info(native: _native.Tensors | _native.Remote) -> dict[str, TensorInfo]:
    return {name: TensorInfo(tuple(shape), dtype) for name, shape, dtype in native.list()}


class RemoteTensors(Handle):
    """A peer's tensors, from `Engine.load`. They are selected and indexed as `Tensors` are."""

    # Indexing must not make this object look like a sequence.
    __iter__ = None

    def __init__(self, native: _native.Remote, peer: Peer) -> None:
        self._native = native
        self.peer: Peer = peer

    @property
    def info(self) -> dict[str, TensorInfo]:
        """Each tensor's shape and type, by name."""
        return _info(self._native)

    def select(self, *names: str | int) -> "RemoteTensors":
        """Only the tensors with these names."""
        return RemoteTensors(self._native.select(_arguments.names(names)), self.peer)

    def __getitem__(self, index: Index) -> "RemoteTensors":
        """The same slice of each tensor."""
        return RemoteTensors(self._native.index(_arguments.index(index)), self.peer)

    def __repr__(self) -> str:
        return f"<slingrail.RemoteTensors: {len(self.info)} of {self.peer.name!r}>"


class Owner:
    """Shared by all views of a registration, which closes when this is garbage-collected."""

    def __init__(
        self, engine: object, native: _native.Engine, opened: Resource, registration: Registration
    ) -> None:
        self._engine, self.native_engine, self.opened = engine, native, opened
        when_collected(self, registration.close)


class Tensors(Closing):
    """Registered tensors, from `Engine.register`. Closing them, or any part, deregisters them all.

    A transfer pairs ours with the peer's by name, unless each side has only one. The two may lie
    differently in memory, and one may be on a GPU and the other not.
    """

    __iter__ = None

    def __init__(self, native: _native.Tensors, owner: Owner, selection: Selection) -> None:
        self._native, self._owner, self._selection = native, owner, selection
        self._resource = selection.registration

    @property
    def metadata(self) -> bytes:
        """What a peer passes to `Engine.load`, once the current stream has done its work on them.

        Whoever has it can read this memory, and write it unless it is read-only. If a tensor has
        moved, those transfers are refused.
        """
        self._selection.look_for_moves()
        _native.synchronize(*to_follow(self._selection.frameworks(), None))
        return self._native.metadata(self._owner.native_engine)

    @property
    def info(self) -> dict[str, TensorInfo]:
        """Each tensor's shape and type, by name."""
        return _info(self._native)

    def select(self, *names: str | int) -> "Tensors":
        """Only the tensors with these names."""
        chosen = _arguments.names(names)
        selection = Selection(self._selection.registration, chosen)
        return Tensors(self._native.select(chosen), self._owner, selection)

    def __getitem__(self, index: Index) -> "Tensors":
        """The same slice of each tensor, as in `cache[:, 4:8]` or `weights[..., ::2]`."""
        return Tensors(self._native.index(_arguments.index(index)), self._owner, self._selection)

    def read(
        self,
        remote: RemoteTensors,
        pages: Any = None,
        remote_pages: Any = None,
        *,
        axis: int = 0,
        notify: bytes | None = None,
        after: After = None,
        post: bool = True,
    ) -> Transfer:
        """Starts to copy the peer's tensors into these, and returns at once.

        `pages` is a list, array or mask of indexes along `axis`, and only those move, in every
        tensor. The peer's are `remote_pages`, or else the same. `notify` and `after` are as for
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
        after: After = None,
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
        after: After,
        post: bool,
    ) -> Transfer:
        ours, theirs, axis = paging
        if not isinstance(remote, RemoteTensors):
            raise _arguments.wrong_type("`remote`", "what Engine.load gives", remote)
        if ours is None and theirs is not None:
            raise ArgumentError("`remote_pages` needs `pages`")
        pages = None
        if ours is not None:
            here = _arguments.pages(ours)
            there = here if theirs is None else _arguments.pages(theirs)
            pages = _arguments.integer("`axis`", axis), here, there
        return start(writes, [(self, remote)], pages, notify, after, post)

    def __repr__(self) -> str:
        return f"<slingrail.Tensors: {len(self.info)}>"


Pairs: TypeAlias = Iterable[tuple[Tensors, RemoteTensors]]


def checked_pairs(given: Any, engine: Resource) -> list[tuple[Tensors, RemoteTensors]]:
    takes = "a list of (Tensors, RemoteTensors)"
    try:
        pairs = [(ours, theirs) for ours, theirs in given]
    except (TypeError, ValueError):
        raise _arguments.wrong_type("`pairs`", takes, given) from None
    if not pairs:
        raise ArgumentError("`pairs` is empty, so it names no peer; use Peer.notify instead")
    for ours, theirs in pairs:
        if not isinstance(ours, Tensors) or not isinstance(theirs, RemoteTensors):
            wrong = theirs if isinstance(ours, Tensors) else ours
            raise _arguments.wrong_type("each pair", "(Tensors, RemoteTensors)", wrong)
        if ours._owner.opened is not engine:
            raise ArgumentError("a pair's own tensors are registered with another engine")
        if theirs.peer is not pairs[0][1].peer:
            raise ArgumentError(
                f"one transfer has one peer, not {pairs[0][1].peer.name!r} and "
                f"{theirs.peer.name!r}; start one for each, and use slingrail.wait_all"
            )
    return pairs


def start(
    writes: bool,
    pairs: list[tuple[Tensors, RemoteTensors]],
    pages: Any,
    notify: bytes | None,
    after: After,
    post: bool,
) -> Transfer:
    """Plans one transfer for pairs of one engine and one peer."""
    if not post and (notify is not None or after is not None):
        raise ArgumentError("with post=False, give `notify` and `after` to Transfer.post")
    first, peer = pairs[0][0], pairs[0][1].peer
    owners = {ours._resource: ours._owner for ours, _ in pairs}
    for ours, _ in pairs:
        ours._selection.registration.check(())
    natives = [(ours._native, theirs._native) for ours, theirs in pairs]
    native = _native.prepare(writes, peer._native, natives, pages)
    selection = (
        first._selection if len(pairs) == 1 else Selections(it._selection for it, _ in pairs)
    )
    resources = first._owner.opened, *owners, peer._resource
    transfer = Transfer(native, selection, writes, resources, (owners, peer))
    return transfer.post(notify, after=after) if post else transfer
