"""A tensor transport for Ray's actors.

Call `slingrail.ray.register()` before making them, and mark a method with
`@ray.method(tensor_transport="slingrail")`. What it returns is copied at once, so that it arrives as
it was then. With `"slingrail_no_copy"` receivers read the actor's own tensors, as they are by that
time. Settings come from the variables `SLINGRAIL_*`.
"""

import collections
import contextlib
import dataclasses
import functools
import pickle
import threading
import weakref
from typing import Any

import ray
import torch
from ray.exceptions import RayDirectTransportError
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    FetchRequest,
    TensorTransportManager,
    TensorTransportMetadata,
)

from ._engine import Engine
from ._errors import Error, WaitTimeoutError
from ._peer import Peer
from ._tensors import Tensors
from ._transfer import Transfer

__all__ = ["register", "unfetched"]

# The connections to this many of the latest sources stay open.
_KEPT_PEERS = 1000
# The metadata follows a result within microseconds, on a machine that is not overloaded.
_METADATA_SECONDS = 10


@functools.cache
def register() -> None:
    """Makes the transports known to Ray, for the actors that this process makes from now on."""
    for transport in _Transport, _NoCopyTransport:
        # In an actor, Ray may have registered the transport already.
        with contextlib.suppress(ValueError):
            ray.experimental.register_tensor_transport(
                transport.NAME, ["cuda", "cpu"], transport, torch.Tensor
            )
    make_actor = ray.actor.ActorClass._remote

    @functools.wraps(make_actor)
    def make_marked_actor(actor_class: Any, *arguments: Any, **options: Any) -> Any:
        if (metadata := actor_class.__ray_metadata__).enable_tensor_transport:
            metadata.modified_class._slingrail_transports = _RegistersWhenLoaded()
        return make_actor(actor_class, *arguments, **options)

    ray.actor.ActorClass._remote = make_marked_actor


def unfetched(reference: Any) -> list[Any]:
    """Waits for a method's result, and returns `[reference]`, which an actor is given unfetched.

    Ray can pass it that way only once it has the transport's metadata, which is after `ray.wait`.
    """
    ray.wait([reference], fetch_local=False)
    manager = ray._private.worker.global_worker.rdt_manager
    name = reference.hex()
    is_managed = manager.is_managed_object(name)
    if is_managed and not manager.wait_for_tensor_transport_metadata(name, _METADATA_SECONDS):
        ray.get(reference)  # The method has failed, and this raises its error.
    return [reference]


class _RegistersWhenLoaded:
    """Ray registers an actor's transports only once, but loads its class at each restart."""

    def __reduce__(self) -> tuple[Any, ...]:
        return register, ()


@dataclasses.dataclass
class _Metadata(TensorTransportMetadata):  # type: ignore[misc]
    tensors_metadata: bytes = b""
    # Each tensor's kind of device.
    devices: list[str] = dataclasses.field(default_factory=list)
    # Tensors that are not plain strided arrays, such as sparse ones, by their index.
    pickled: dict[int, bytes] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _Fetch(FetchRequest):  # type: ignore[misc]
    transfer: Transfer
    registered: Tensors

    def __del__(self) -> None:
        """Ray drops the fetches that it abandons, and their buffers must not be written later."""
        self.transfer.cancel()


def _is_array(tensor: torch.Tensor) -> bool:
    is_odd = tensor.is_quantized or tensor.is_meta
    return bool(tensor.layout == torch.strided and not is_odd)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_array(tensor):
        return tensor.detach().clone()
    try:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    except torch.cuda.OutOfMemoryError:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return copy.copy_(tensor.detach())


def _identity(tensor: torch.Tensor) -> object:
    """A key that is equal for tied tensors."""
    if not _is_array(tensor):
        return id(tensor)
    place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return place, tensor.is_conj(), tensor.is_neg()


_lock = threading.Lock()
_opened: list[Engine] = []


def _engine() -> Engine:
    with _lock:
        if not _opened:
            _opened.append(Engine(f"ray-{ray.get_runtime_context().get_actor_id() or 'driver'}"))
        return _opened[0]


class _Transport(TensorTransportManager):  # type: ignore[misc]
    """The receiver reads, and sends no notification."""

    NAME = "SLINGRAIL"

    def __init__(self) -> None:
        self._offered: dict[str, tuple[Tensors, _Metadata]] = {}
        self._fetching: weakref.WeakKeyDictionary[Transfer, str] = weakref.WeakKeyDictionary()
        self._peers: collections.OrderedDict[Peer, None] = collections.OrderedDict()

    def tensor_transport_backend(self) -> str:
        return self.NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def _tensors_to_offer(self, obj_id: str, returned: list[torch.Tensor]) -> list[torch.Tensor]:
        distinct = {_identity(it): it for it in returned}
        copies = {identity: _copy(it) for identity, it in distinct.items()}
        offered = [copies[_identity(it)] for it in returned]
        # The actor itself gets the object from Ray's store, and so does `_use_object_store`.
        store = ray._private.worker.global_worker.rdt_manager.rdt_store
        store.pop_object(obj_id)
        store.add_object(obj_id, offered, is_primary=True)
        return offered

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[torch.Tensor]
    ) -> _Metadata:
        # A task that is tried again keeps its first result.
        if known := self._offered.get(obj_id):
            return known[1]
        # Ray's methods need not wait for the streams that they have used.
        for gpu in {tensor.device for tensor in rdt_object if tensor.is_cuda}:
            torch.cuda.synchronize(gpu)
        offered = dict(enumerate(self._tensors_to_offer(obj_id, rdt_object)))
        pickled = {at: pickle.dumps(it) for at, it in offered.items() if not _is_array(it)}
        arrays = {at: it for at, it in offered.items() if at not in pickled}
        registered = _engine().register(arrays, read_only=True)
        devices = ["cuda" if it.is_cuda else "cpu" for it in rdt_object]
        metadata = _Metadata(
            tensor_meta=[(it.shape, it.dtype) for it in rdt_object],
            tensor_device=next(iter(devices), None),
            tensors_metadata=registered.metadata,
            devices=devices,
            pickled=pickled,
        )
        self._offered[obj_id] = registered, metadata
        return metadata

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Metadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> _Fetch:
        offered, engine, tensors = tensor_transport_metadata, _engine(), []
        for at, (shape, dtype) in enumerate(offered.tensor_meta):
            if at in offered.pickled:
                tensors.append(pickle.loads(offered.pickled[at]))
            elif target_buffers:
                tensors.append(target_buffers[at])
            else:
                tensors.append(torch.empty(shape, dtype=dtype, device=offered.devices[at]))
        arrays = {at: it for at, it in enumerate(tensors) if at not in offered.pickled}
        try:
            registered, remote = engine.register(arrays), engine.load(offered.tensors_metadata)
            transfer = registered.read(remote)
        except Error as error:
            raise RayDirectTransportError(f"cannot read the object {obj_id}: {error}") from error
        with _lock:
            self._fetching[transfer] = obj_id
            self._peers[remote.peer] = None
            self._peers.move_to_end(remote.peer)
            if len(self._peers) > _KEPT_PEERS:
                self._peers.popitem(last=False)
        return _Fetch(obj_id=obj_id, tensors=tensors, transfer=transfer, registered=registered)

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[torch.Tensor]:
        try:
            with fetch_request.registered, fetch_request.transfer:
                fetch_request.transfer.wait(None if timeout < 0 else timeout)
        except WaitTimeoutError:
            raise
        except Error as error:
            raise RayDirectTransportError(
                f"cannot read the object {fetch_request.obj_id}: {error}"
            ) from error
        return list(fetch_request.tensors)

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Metadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> list[torch.Tensor]:
        return self.wait_fetch_complete(
            self.fetch_multiple_tensors(
                obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
            )
        )

    def send_multiple_tensors(self, *_: Any) -> None:
        raise NotImplementedError("the receiver reads, so Ray has nothing to send")

    def garbage_collect(self, obj_id: str, *_: Any) -> None:
        if offered := self._offered.pop(obj_id, None):
            offered[0].close()

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        with _lock:
            aborted = [transfer for transfer, its in self._fetching.items() if its == obj_id]
        for transfer in aborted:
            transfer.cancel()


class _NoCopyTransport(_Transport):
    NAME = "SLINGRAIL_NO_COPY"

    def _tensors_to_offer(self, obj_id: str, returned: list[torch.Tensor]) -> list[torch.Tensor]:
        """Receivers get contiguous tensors, and a copy is the quick way to that layout."""
        return [
            it.resolve_conj().resolve_neg().contiguous() if _is_array(it) else it for it in returned
        ]
