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
# Held from taking lines until they are written, so that exit cannot come between.
_logging = threading.RLock()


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
        # A handler can block, so lines have a thread of their own.
        has_lines = threading.Event()
        start_thread(lambda: _watch(descriptor, has_lines))
        start_thread(lambda: _write_lines(has_lines))


def _watch(descriptor: int, has_lines: threading.Event) -> None:
    while os.read(descriptor, 8):
        if _wake():
            has_lines.set()


def _write_lines(has_lines: threading.Event) -> None:
    while has_lines.wait():
        has_lines.clear()
        _log(patience=-1)


def deliver() -> None:
    """Does now what the threads would do soon, and lets them finish the lines that they hold."""
    _wake()
    _log(patience=2)


def _log(patience: float) -> None:
    """Gives up after `patience` seconds if a handler blocks another thread."""
    if (lock := _logging).acquire(timeout=patience):
        try:
            for level, line in _native.take_lines():
                logger.log(level, "%s", line)
        finally:
            lock.release()


def _after_fork() -> None:
    global _logging
    _logging = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def _wake() -> bool:
    """Returns whether lines wait."""
    ended, has_lines = _native.take_events()
    for number in ended:
        if waiter := waiters.pop(number, None):
            waiter()
        for event, loop in _awaited.get(number, {}).copy().items():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(event.set)
    return has_lines
