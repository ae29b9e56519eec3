"""The engine."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _arguments, _events, _native, _process
from ._arguments import Timeout
from ._closing import Closing, when_collected
from ._peer import Peer
from ._registration import Registration, Selection
from ._streams import After
from ._tensors import Owner, Pairs, RemoteTensors, Tensors, checked_pairs, start
from ._transfer import Transfer


class Notification(NamedTuple):
    """A message, with the name of the engine that sent it."""

    sender: str
    message: bytes


class Engine(Closing):
    """Moves tensors between this process and its peers. Threads can share it; a fork opens its own.

    Peers see `name` as the sender of our notifications. `settings` are slingrail's, such as
    `timeout="30s"`, `nics=["cxi0"]` or `log=logging.INFO`, and the variables `SLINGRAIL_*` override them.
    """

    def __init__(self, name: str, **settings: object) -> None:
        given = [
            (key, _arguments.setting(key, value))
            for key, value in settings.items()
            if value is not None
        ]
        _events.start(settings.get("log"))
        try:
            self._native = _native.Engine(_arguments.text("an engine's name", name), given)
        finally:
            _events.deliver()
        self._resource = self._open = _process.OpenEngine(self._native)
        when_collected(self, self._open.close_soon)
        self._peers: weakref.WeakValueDictionary[bytes, Peer] = weakref.WeakValueDictionary()
        self._number = next(_events.numbers)
        weakref.finalize(self, _events.forget, self._number).atexit = False
        self.name: str = name

    @property
    def metadata(self) -> bytes:
        """What a peer passes to `connect`, if it only wants to send us notifications."""
        return self._native.metadata()

    def register(self, tensors: Any, *, read_only: bool = False, after: After = None) -> Tensors:
        """Registers a tensor, or a dict or list of them, and keeps them alive until it is closed.

        A tensor is anything with DLPack or the buffer protocol, in host or GPU memory. It may be
        strided, empty or tied to another. If one is given other memory, the registration closes.

        With `read_only`, neither a peer nor this engine writes them. It returns once the current
        stream, or `after`, has done its work. With `after=False` no call waits for their streams.
        """
        registration = Registration(self._open.registry)
        try:
            native = registration.open(self._native, tensors, bool(read_only), after)
        except BaseException:
            registration.close()
            raise
        _events.deliver()
        owner = Owner(self, self._native, self._open, registration)
        return Tensors(native, owner, Selection(registration, registration.members))

    def connect(self, metadata: bytes) -> Peer:
        """The peer with this `Engine.metadata`, which may be our own. Nothing is sent yet."""
        metadata = _arguments.binary("metadata", metadata)
        peer = self._peers.get(metadata)
        if peer is None or not peer._resource.is_open:
            peer = Peer(self._native.connect(metadata), self, self._open.registry)
            self._peers[metadata] = peer
            _events.deliver()
        return peer

    def load(self, metadata: bytes) -> RemoteTensors:
        """The tensors with this `Tensors.metadata`. Their peer is connected, unless it has been."""
        metadata = _arguments.binary("metadata", metadata)
        peer = self.connect(_native.engine_of(metadata))
        return RemoteTensors(_native.Remote(peer._native, metadata), peer)

    def read(
        self, pairs: Pairs, *, notify: bytes | None = None, after: After = None, post: bool = True
    ) -> Transfer:
        """Starts one transfer for all the pairs `(ours, theirs)`, each as `ours.read(theirs)`.

        Ours may be views of several registrations. Theirs are all of one peer, which gets `notify`
        once every pair has been delivered.
        """
        return start(False, checked_pairs(pairs, self._open), None, notify, after, post)

    def write(
        self, pairs: Pairs, *, notify: bytes | None = None, after: After = None, post: bool = True
    ) -> Transfer:
        """As `read`, with each pair as `ours.write(theirs)`."""
        return start(True, checked_pairs(pairs, self._open), None, notify, after, post)

    def notifications(self, timeout: Timeout = 0) -> list[Notification]:
        """Takes the notifications that have arrived, each sender's in order.

        If there are none, it waits for up to `timeout` seconds, or for ever if that is `None`.
        """
        return self._take(self._native.notifications, _arguments.seconds(timeout))

    async def next_notifications(self) -> list[Notification]:
        """As `notifications(timeout=None)`, for asyncio. Cancelling the task loses none."""
        while True:
            with _events.awaiting(self._number) as event:
                if arrived := self._take(self._native.watch_notifications, self._number):
                    return arrived
                await event.wait()

    def _take(self, collect: Callable[..., None], argument: float) -> list[Notification]:
        taken: list[tuple[str, bytes]] = []
        try:
            collect(argument, taken)
            return [Notification(*it) for it in taken]
        except BaseException:  # Such as Ctrl-C, which must lose none.
            self._native.put_back(taken)
            raise

    @property
    def rails(self) -> dict[str, dict[str, int]]:
        """The engine's rails by name, each with the counters of the transfers started on it."""
        return dict(self._native.rails())

    def __repr__(self) -> str:
        return f"<slingrail.Engine {self.name!r}>"
