"""A planned transfer."""

import asyncio
import contextlib
import itertools
import math
import sys
from collections.abc import Generator
from typing import Any, Protocol

from . import _events, _native
from ._errors import ArgumentError, CancelledError, ClosedError, Error


class Stream(Protocol):
    """A `torch.cuda.Stream`, on CUDA or on ROCm."""

    @property
    def cuda_stream(self) -> int: ...
    @property
    def device_index(self) -> int: ...


def _raw(stream: Stream) -> tuple[tuple[bool, int], int]:
    try:
        is_hip = bool(sys.modules["torch"].version.hip)
        return (is_hip, stream.device_index), stream.cuda_stream
    except (KeyError, AttributeError):
        raise ArgumentError(f"a {type(stream).__name__} is not a torch.cuda.Stream") from None


# The transfers that were dropped as they ran, each with what it needs.
_orphans: dict[_native.Transfer, object] = {}
_numbers = itertools.count()


def _adopt(native: _native.Transfer, needs: object) -> None:
    def release() -> None:
        try:
            native.poll()
        except (CancelledError, ClosedError):
            pass
        except Error as error:
            _events.logger.warning("a transfer that nobody waited for has failed: %s", error)
        del _orphans[native]

    number = next(_numbers)
    _orphans[native], _events.waiters[number] = needs, release
    with contextlib.suppress(Error):
        if not native.watch(number):
            return
    if _events.waiters.pop(number, None):
        release()


class Transfer:
    """Made by `Tensors.read` and `Tensors.write`. Wait for it, poll it or `await` it.

    One that is dropped runs to its end. One that is still running at the end of its `with` block
    is cancelled. After an error any part of its bytes may have moved, but no more will.
    """

    def __init__(self, native: _native.Transfer, needs: object) -> None:
        self._native, self._needs = native, needs

    def post(self, notify: bytes | None = None, *, after: Stream | None = None) -> "Transfer":
        """Starts it, or starts it again, at no cost for each piece. It returns at once.

        The peer gets `notify` once all the bytes are delivered. With `after`, it begins when that
        stream has done what has been queued on it so far.
        """
        self._native.post(notify, None if after is None else _raw(after))
        return self

    def hold(self, stream: Stream) -> "Transfer":
        """Makes what is queued on `stream` from now on wait for its end. It returns at once.

        The stream goes on after a failure too, so call `wait` or `done` before trusting results.
        Until its end, free no GPU memory and launch no kernel for the first time: that can block
        its copies, which ends in a `DeviceError` after `timeout`, or twice that.
        """
        self._native.hold(_raw(stream))
        return self

    def done(self) -> bool:
        """Whether its bytes have been delivered. If it has failed, this raises the reason."""
        return self._native.poll()

    def wait(self, timeout: float | None = None) -> None:
        """Waits until its bytes have been delivered, or raises the reason why they will not be.

        After `timeout` seconds, which is a `TimeoutError`, or Ctrl-C, the transfer goes on.
        """
        if not self._native.wait(math.inf if timeout is None else timeout):
            raise TimeoutError(f"the transfer is still running after {timeout} s")

    def __await__(self) -> Generator[Any, None, None]:
        """As `wait`. Cancelling the task that awaits it leaves the transfer running."""
        loop, ended, number = asyncio.get_running_loop(), asyncio.Event(), next(_numbers)

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ended.set)

        try:
            while True:
                _events.waiters[number] = wake
                if self._native.watch(number):
                    return
                yield from ended.wait().__await__()
                ended.clear()
        finally:
            _events.waiters.pop(number, None)

    def cancel(self) -> None:
        """Stops it, and returns once nothing of it moves in our memory. It can be posted again."""
        self._native.cancel()

    @property
    def nbytes(self) -> int:
        """The bytes that one posting moves."""
        return self._native.size()

    def __enter__(self) -> "Transfer":  # noqa: PYI034 (typing.Self needs Python 3.11)
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        if self._native.is_running():
            _adopt(self._native, self._needs)
