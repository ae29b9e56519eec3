"""A tensor transport for Ray's actors.

Call `slingrail.ray.register()` before making them, and mark a method with
`@ray.method(tensor_transport="slingrail")`. Settings come from the variables `SLINGRAIL_*`.
"""

import collections
import dataclasses
import functools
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
from ._errors import ArgumentError, Error
from ._peer import Peer
from ._tensors import Tensors
from ._transfer import Transfer

__all__ = ["register"]

_NAME = "SLINGRAIL"
# The connections to this many of the latest sources stay open.
_KEPT_PEERS = 1000


@functools.cache
def register() -> None:
    """Makes the transport known to Ray, for the actors that this process makes from now on."""
    ray.experimental.register_tensor_transport(_NAME, ["cuda", "cpu"], _Transport, torch.Tensor)


@dataclasses.dataclass
class _Metadata(TensorTransportMetadata):  # type: ignore[misc]
    tensors_metadata: bytes = b""


@dataclasses.dataclass
class _Fetch(FetchRequest):  # type: ignore[misc]
    transfer: Transfer
    registered: Tensors


def _gpus(tensors: list[torch.Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if tensor.is_cuda}


class _Transport(TensorTransportManager):  # type: ignore[misc]
    """The receiver reads, and sends no notification."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opened: Engine | None = None
        self._offered: dict[str, Tensors] = {}
        self._fetching: weakref.WeakKeyDictionary[Transfer, str] = weakref.WeakKeyDictionary()
        self._peers: collections.OrderedDict[Peer, None] = collections.OrderedDict()

    def _engine(self) -> Engine:
        with self._lock:
            if self._opened is None:
                self._opened = Engine(f"ray-{ray.get_runtime_context().get_actor_id() or 'driver'}")
            return self._opened

    def tensor_transport_backend(self) -> str:
        return _NAME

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

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[torch.Tensor]
    ) -> _Metadata:
        kinds = {tensor.device.type for tensor in rdt_object}
        if len(kinds) > 1:
            raise ArgumentError("Ray needs an object's tensors all on the CPU, or all on GPUs")
        for gpu in _gpus(rdt_object):
            torch.cuda.synchronize(gpu)
        registered = self._offered[obj_id] = self._engine().register(rdt_object)
        return _Metadata(
            tensors_metadata=registered.metadata,
            tensor_meta=[(it.shape, it.dtype) for it in rdt_object],
            tensor_device=next(iter(kinds), None),
        )

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Metadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> _Fetch:
        offered, engine = tensor_transport_metadata, self._engine()
        tensors = target_buffers or [
            torch.empty(shape, dtype=dtype, device=offered.tensor_device)
            for shape, dtype in offered.tensor_meta
        ]
        # Their memory may have been another tensor's, on which kernels still work.
        for gpu in _gpus(tensors):
            torch.cuda.current_stream(gpu).synchronize()
        try:
            registered, remote = engine.register(tensors), engine.load(offered.tensors_metadata)
            transfer = registered.read(remote)
        except Error as error:
            raise RayDirectTransportError(f"cannot read the object {obj_id}: {error}") from error
        with self._lock:
            self._fetching[transfer] = obj_id
            self._peers[remote.peer] = None
            self._peers.move_to_end(remote.peer)
            if len(self._peers) > _KEPT_PEERS:
                self._peers.popitem(last=False)
        return _Fetch(obj_id=obj_id, tensors=tensors, transfer=transfer, registered=registered)

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[torch.Tensor]:
        try:
            with fetch_request.registered:
                fetch_request.transfer.wait(None if timeout < 0 else timeout)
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
        if registered := self._offered.pop(obj_id, None):
            registered.close()

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        with self._lock:
            doomed = [transfer for transfer, its in self._fetching.items() if its == obj_id]
        for transfer in doomed:
            transfer.cancel()
