"""Another engine."""

import weakref
from typing import TypeVar

from . import _native

_Self = TypeVar("_Self", bound="Closing")


class Closing:
    """Closes at the end of a `with` block, when it is collected, and when Python exits."""

    _close: "weakref.finalize[..., Closing]"

    def close(self) -> None:
        """Closes it. Its transfers fail, and have stopped when this returns."""
        self._close()

    def __enter__(self: _Self) -> _Self:  # noqa: PYI019 (typing.Self needs Python 3.11)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Peer(Closing):
    """An engine whose metadata we have loaded. It need not have loaded ours."""

    def __init__(self, native: _native.Peer, engine: object) -> None:
        self._native, self._engine = native, engine
        self._close = weakref.finalize(self, native.close)
        self.name: str = native.name()

    def notify(self, message: bytes) -> None:
        """Sends up to 16 MiB, and returns without waiting for them to arrive."""
        self._native.notify(message)

    @property
    def counters(self) -> dict[str, int]:
        """The totals of our transfers with it."""
        return self._native.counters()

    def __repr__(self) -> str:
        return f"<slingrail.Peer {self.name!r}>"
