"""slingrail's VMM memory for PyTorch, on ROCm and CUDA."""

import contextlib
import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from . import _native
from ._arguments import integer, wrong_type
from ._engine import Engine
from ._errors import ArgumentError, DeviceError
from ._tensors import Tensors

__all__ = ["GrowingCache", "MemoryPool"]

_allocators: list[Any] = []


def _ordinal(device: "torch.device | str | int | None") -> int:
    try:
        chosen = torch.device("cuda" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"{device!r} names no device: {error}") from error
    if chosen.type != "cuda":
        raise ArgumentError(f"VMM memory is on a GPU, and {chosen} is none")
    if not 0 <= (chosen.index or 0) < torch.cuda.device_count():
        raise DeviceError(f"there is no {chosen}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return int(torch.cuda.current_device() if chosen.index is None else chosen.index)


class MemoryPool:
    """A `torch.cuda.MemPool` whose memory comes from slingrail's VMM allocator.

    with pool.use():
        weights = torch.empty(4096, 4096, device="cuda")
    """

    def __init__(self, device: "torch.device | str | int | None" = None) -> None:
        self._ordinal = _ordinal(device)
        # PyTorch calls an allocator after its pool is gone, so all pools share a permanent one.
        if not _allocators:
            functions = _native.allocator_functions(bool(torch.version.hip))
            _allocators.append(torch._C._cuda_customAllocator(*functions))
        with torch.cuda.device(self._ordinal):
            self.pool: torch.cuda.MemPool = torch.cuda.MemPool(_allocators[0])

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        """In this context, this thread's tensors on the pool's GPU are made in the pool."""
        with torch.cuda.use_mem_pool(self.pool, self._ordinal):
            yield

    def cache(
        self,
        engine: Engine,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        limit: int,
        layers: int = 1,
    ) -> "GrowingCache":
        """`layers` registered tensors of that shape, whose first axis can grow up to `limit`."""
        return GrowingCache(engine, self._ordinal, shape, dtype, limit, layers)


class _Arena:
    def __init__(self, ordinal: int, limit: int) -> None:
        self.native = _native.Arena((bool(torch.version.hip), ordinal), limit)
        # Unmapping does not wait for the kernels that use it.
        weakref.finalize(
            self, lambda _: torch.cuda.synchronize(ordinal), self.native
        ).atexit = False


class _Bytes:
    """Exposes an arena's memory to a tensor, which keeps this object and the arena alive."""

    def __init__(self, arena: _Arena, size: int) -> None:
        self._arena = arena
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (arena.native.grow(size), False),
            "version": 2,
        }


class GrowingCache:
    """Tensors that gain pages without moving, from `MemoryPool.cache`.

    Their earlier views, transfers and captured graphs stay valid, and so does metadata that peers
    have loaded. A peer needs `registered.metadata` again only to reach the new pages.
    """

    tensors: list[torch.Tensor]
    registered: Tensors

    def __init__(
        self,
        engine: Engine,
        ordinal: int,
        shape: Sequence[int],
        dtype: torch.dtype,
        limit: int,
        layers: int,
    ) -> None:
        if not isinstance(engine, Engine):
            raise wrong_type("`engine`", "an Engine", engine)
        if not isinstance(dtype, torch.dtype):
            raise wrong_type("`dtype`", "a torch.dtype", dtype)
        if not isinstance(shape, Sequence):
            raise wrong_type("`shape`", "a sequence", shape)
        shape = [integer("a length", it) for it in shape]
        limit, layers = integer("`limit`", limit), integer("`layers`", layers)
        if limit * math.prod(shape[1:]) * dtype.itemsize > sys.maxsize:
            raise ArgumentError(
                f"{limit} pages of shape {tuple(shape[1:])} fit in no address space"
            )
        if min(shape, default=0) < 1 or layers < 1 or limit < shape[0]:
            raise ArgumentError(
                f"{layers} layers of shape {tuple(shape)} cannot grow to {limit} pages"
            )
        self._engine, self._ordinal, self._dtype, self._limit = engine, ordinal, dtype, limit
        self._page, self._page_bytes = tuple(shape[1:]), math.prod(shape[1:]) * dtype.itemsize
        self._arenas = [_Arena(ordinal, limit * self._page_bytes) for _ in range(layers)]
        self._registrations: list[Tensors] = []
        self.pages: int = 0
        self.grow(shape[0])

    def grow(self, pages: int) -> None:
        """Gives each tensor this many pages in all, the new ones of unspecified content.

        If the GPU has no room, this raises `DeviceError` and the tensors stay as they were.
        """
        pages = integer("`pages`", pages)
        if pages > self._limit:
            raise ArgumentError(f"{pages} pages are more than the cache's limit of {self._limit}")
        if pages <= self.pages:
            return
        with torch.cuda.device(self._ordinal):
            flat = [
                torch.as_tensor(_Bytes(arena, pages * self._page_bytes), device="cuda")
                for arena in self._arenas
            ]
        tensors = [it.view(self._dtype).view(pages, *self._page) for it in flat]
        self._registrations.append(self._engine.register(tensors))
        self.tensors, self.registered, self.pages = tensors, self._registrations[-1], pages

    def close(self) -> None:
        """Deregisters the cache. Its memory is freed with its last tensor."""
        for registration in self._registrations:
            registration.close()

    def __enter__(self) -> "GrowingCache":  # noqa: PYI034 (typing.Self needs Python 3.11)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
