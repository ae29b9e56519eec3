"""Brings the engines' log lines, and the ends of awaited transfers, into Python."""

import atexit
import logging
import os
import threading
from collections.abc import Callable

from . import _native

logger = logging.getLogger("slingrail")

# What to call when the transfer of that number has ended.
waiters: dict[int, Callable[[], None]] = {}

_LEVELS = {"off": 60, "error": 40, "warn": 30, "warning": 30, "info": 20, "debug": 10, "trace": 5}


def start(level: object) -> None:
    """`level` is the setting `log`. Without that, the logger's own level counts."""
    if number := _LEVELS.get(str(os.environ.get("SLINGRAIL_LOG") or level).strip().lower()):
        logger.setLevel(number)
    descriptor = _native.open_events(min(logger.getEffectiveLevel(), 255))
    if descriptor is not None:
        threading.Thread(target=_watch, args=[descriptor], name="slingrail", daemon=True).start()


def _watch(descriptor: int) -> None:
    while os.read(descriptor, 8):
        deliver()


@atexit.register
def deliver() -> None:
    lines, ended = _native.take_events()
    for number in ended:
        if waiter := waiters.pop(number, None):
            waiter()
    for level, line in lines:
        logger.log(level, "%s", line)
