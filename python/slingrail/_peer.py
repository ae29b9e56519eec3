"""Another engine."""

from . import _arguments, _native
from ._closing import Closing, Resource, when_collected
from ._registration import Registry
from ._streams import After, to_follow


class Peer(Closing):
    """An engine whose metadata we have loaded. It need not have loaded ours."""

    def __init__(self, native: _native.Peer, engine: object, registry: Registry) -> None:
        self._native, self._engine, self._registry = native, engine, registry
        self._resource = Resource(native, registry.timeout)
        when_collected(self, self._resource.close)
        self.name: str = native.name()

    def notify(self, message: bytes, *, after: After = None) -> None:
        """Sends up to 16 MiB, and returns without waiting for them to arrive.

        The message is sent after the work that is queued on the current stream of each GPU on which
        the engine has tensors. `after` is as for `Transfer.post`.
        """
        message = _arguments.binary("a notification", message)
        self._registry.look_for_moves()
        self._native.notify(message, *to_follow(self._registry.frameworks(), after))

    @property
    def counters(self) -> dict[str, int]:
        """The counters of our transfers with this peer."""
        return self._native.counters()

    def __repr__(self) -> str:
        return f"<slingrail.Peer {self.name!r}>"
