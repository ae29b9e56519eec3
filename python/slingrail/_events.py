"""Brings the engines' log lines, and the completions of awaited transfers, into Python."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator

from . import _arguments, _native

logger = logging.getLogger("slingrail")

# Completion callbacks, by the number that was passed to `Transfer.watch`.
waiters: dict[int, Callable[[], None]] = {}
numbers = itertools.count()
# The asyncio events to set, each with its loop, when the native side reports that number.
_awaited: dict[int, dict[asyncio.Event, asyncio.AbstractEventLoop]] = {}


@contextlib.contextmanager
def awaiting(number: int) -> Iterator[asyncio.Event]:
    """An event that is set once `number` is reported. Tasks of any loop can await one number."""
    event, events = asyncio.Event(), _awaited.setdefault(number, {})
    events[event] = asyncio.get_running_loop()
    try:
        yield event
    finally:
        del events[event]


def forget(number: int) -> None:
    """Nobody will await `number` again."""
    _awaited.pop(number, None)


def start_thread(work: Callable[[], None]) -> None:
    """Starts a thread with all signals blocked, so that the application's threads get them."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        threading.Thread(target=work, name="slingrail", daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start(level: object) -> None:
    """`level` is the setting `log`. Without that, the logger's own level counts."""
    if number := _arguments.log_level(os.environ.get("SLINGRAIL_LOG") or level):
        logger.setLevel(number)
    descriptor = _native.open_events(max(0, min(logger.getEffectiveLevel(), 255)))
    if descriptor is not None:
        start_thread(lambda: _watch(descriptor))


def _watch(descriptor: int) -> None:
    while os.read(descriptor, 8):
        deliver()


def deliver() -> None:
    lines, ended = _native.take_events()
    for level, line in lines:
        logger.log(level, "%s", line)
    for number in ended:
        if waiter := waiters.pop(number, None):
            waiter()
        for event, loop in _awaited.get(number, {}).copy().items():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(event.set)
