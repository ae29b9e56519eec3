"""A planned transfer."""

import functools
import time
from collections.abc import Generator, Iterable
from typing import Any

from . import _arguments, _events, _native
from ._arguments import Timeout
from ._closing import Handle, Resource
from ._errors import Error, WaitTimeoutError
from ._registration import Selection, Selections
from ._streams import After, Stream, raw, to_follow

# For each transfer, the resources whose `close` waits for it, and the handles that it needs. This
# global keeps them alive if a running `Transfer` is garbage-collected.
_needs: dict[_native.Transfer, tuple[tuple[Resource, ...], object]] = {}


def _forget(native: _native.Transfer) -> None:
    native.report()
    for resource in _needs[native][0]:
        resource.transfers.discard(native)
    del _needs[native]


class Transfer(Handle):
    """Made by `Tensors.read` and `Tensors.write`. Wait for it, poll it or `await` it.

    One that is dropped runs to its end. One that is still running at the end of its `with` block
    is cancelled. After an error any part of its bytes may have moved, but no more will.
    """

    def __init__(
        self,
        native: _native.Transfer,
        selection: Selection | Selections,
        writes: bool,
        resources: tuple[Resource, ...],
        handles: object,
    ) -> None:
        self._native, self._selection, self._writes = native, selection, writes
        # Set by a read: a destination tensor that moves meanwhile does not get the bytes.
        self._has_to_check = False
        _needs[native] = resources, handles
        for resource in resources:
            resource.transfers.add(native)

    def post(self, notify: bytes | None = None, *, after: After = None) -> "Transfer":
        """Starts or restarts the transfer, at no cost per piece, and returns at once.

        It begins after the work that is queued on the current stream of each GPU concerned. A stream
        as `after` takes the place of its GPU's, and with `after=False` it waits for none.
        The peer gets `notify` once all the bytes are delivered.
        """
        if notify is not None:
            notify = _arguments.binary("a notification", notify)
        self._selection.check()
        self._native.post(notify, *to_follow(self._selection.frameworks(), after))
        self._has_to_check = not self._writes
        return self

    def hold(self, stream: Stream) -> "Transfer":
        """Makes work queued on `stream` from now on wait for the transfer. Returns at once.

        The stream goes on after a failure too, so call `wait` or `done` before trusting results.
        Until its end, free no GPU memory and launch no kernel for the first time: that can block
        its copies, which ends in a `DeviceError` after `timeout`, or twice that.
        """
        self._native.hold(raw(stream))
        return self

    def _confirm(self, is_done: bool) -> bool:
        if is_done and self._has_to_check:
            self._selection.check()
            self._has_to_check = False
        return is_done

    def done(self) -> bool:
        """Whether its bytes have been delivered. If it has failed, this raises the reason."""
        return self._confirm(self._native.poll())

    def wait(self, timeout: Timeout = None) -> None:
        """Waits until its bytes have been delivered, or raises the reason why they will not be.

        After `timeout`, which is a `WaitTimeoutError`, or Ctrl-C, the transfer goes on.
        """
        seconds = _arguments.seconds(timeout)
        if not self._confirm(self._native.wait(seconds)):
            raise WaitTimeoutError(f"the transfer is still running after {seconds} s")

    def __await__(self) -> Generator[Any, None, None]:
        """As `wait`. Cancelling the task that awaits it leaves the transfer running."""
        number = next(_events.numbers)
        try:
            while True:
                with _events.awaiting(number) as ended:
                    if self._native.watch(number):
                        yield from ended.wait().__await__()
                    elif self.done():
                        return
        finally:
            _events.forget(number)

    def cancel(self) -> None:
        """Stops the transfer, which can be reposted. Returns once it cannot touch our memory."""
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
        native = self._native
        if native.is_running():
            number = next(_events.numbers)
            _events.waiters[number] = functools.partial(_forget, native)
            if native.watch(number):
                return
            del _events.waiters[number]
        _forget(native)


def wait_all(transfers: Iterable[Transfer], timeout: Timeout = None) -> None:
    """Waits until all the transfers have ended, and then raises the first failure in the list.

    `timeout` is for them all. After it, which is a `WaitTimeoutError`, or Ctrl-C, they go on.
    """
    seconds = _arguments.seconds(timeout)
    listed = list(transfers) if isinstance(transfers, Iterable) else None
    if listed is None or not all(isinstance(it, Transfer) for it in listed):
        raise _arguments.wrong_type("`transfers`", "a list of transfers", transfers)
    deadline, failure = time.monotonic() + seconds, None
    for transfer in listed:
        try:
            transfer.wait(deadline - time.monotonic())
        except WaitTimeoutError:
            raise WaitTimeoutError(f"a transfer is still running after {seconds} s") from failure
        except Error as error:
            failure = failure or error
    if failure:
        raise failure
