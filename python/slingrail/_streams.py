"""Finds the GPU streams whose queued work a call has to follow."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from . import _native
from ._arguments import wrong_type

# A GPU as (is_hip, ordinal).
Gpu: TypeAlias = tuple[bool, int]
RawStream: TypeAlias = tuple[Gpu, int]


class Stream(Protocol):
    """A `torch.cuda.Stream`, on CUDA or on ROCm."""

    @property
    def cuda_stream(self) -> int: ...
    @property
    def device_index(self) -> int: ...


After: TypeAlias = Stream | Literal[False] | None


class Framework(NamedTuple):
    """A library that may have work queued on a tensor. Equal keys mean the same streams."""

    key: Hashable
    current_streams: Callable[[], list[RawStream]]


def raw(stream: Stream) -> RawStream:
    try:
        is_hip = bool(sys.modules["torch"].version.hip)
        return (is_hip, stream.device_index), stream.cuda_stream
    except (KeyError, AttributeError):
        raise wrong_type("a stream", "a torch.cuda.Stream", stream) from None


def to_follow(
    frameworks: Iterable[Framework], after: After
) -> tuple[list[RawStream], RawStream | None]:
    """The current streams, and the one that the user has given."""
    current: list[RawStream] = []
    if after is False:
        return current, None
    for framework in frameworks:
        current += framework.current_streams()
    return current, None if after is None else raw(after)


@functools.cache
def of_torch(ordinal: int) -> Framework:
    torch = sys.modules["torch"]
    # `torch.cuda.current_stream` takes ten times as long.
    gpu, handle = (bool(torch.version.hip), ordinal), torch._C._cuda_getCurrentRawStream
    return Framework(("torch", ordinal), lambda: [(gpu, handle(ordinal))])


@functools.cache
def of_pinned() -> Framework:
    """Any GPU that is in use may be copying to or from pinned memory."""
    torch = sys.modules["torch"]
    ordinals, is_in_use = range(torch.cuda.device_count()), torch._C._cuda_hasPrimaryContext
    return Framework(
        "pinned", lambda: [of_torch(it).current_streams()[0] for it in filter(is_in_use, ordinals)]
    )


@functools.cache
def own_stream(gpu: Gpu) -> int:
    return _native.new_stream(gpu)


def of_dlpack(tensor: Any, gpu: Gpu) -> Framework:
    """A DLPack export makes the given stream wait for the library's current stream."""
    if (cupy := sys.modules.get("cupy")) and isinstance(tensor, cupy.ndarray):
        return Framework(("cupy", gpu), lambda: [(gpu, cupy.cuda.get_current_stream(gpu[1]).ptr)])

    def current_streams() -> list[RawStream]:
        tensor.__dlpack__(stream=own_stream(gpu))
        return [(gpu, own_stream(gpu))]

    return Framework((type(tensor), gpu), current_streams)
