"""Turns what users pass into what the native module takes, or refuses it."""

import array
import datetime
import logging
import math
import operator
import os
import sys
from collections.abc import Iterable, Mapping
from collections.abc import Set as AbstractSet
from typing import Any, TypeAlias

from ._errors import ArgumentError, ArgumentTypeError

Timeout: TypeAlias = float | datetime.timedelta | None

_LEVELS = {"trace": 5, "debug": 10, "info": 20, "warn": 30, "error": 40, "off": 60}


def wrong_type(what: str, takes: str, value: object) -> ArgumentTypeError:
    return ArgumentTypeError(f"{what} must be {takes}, not {type(value).__name__}")


def _kind(value: Any) -> str:
    """NumPy's letter for the type of an array or a scalar, or else an empty string."""
    return str(getattr(getattr(value, "dtype", None), "kind", ""))


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(what, "a str", value)
    try:
        value.encode()
    except UnicodeError as error:
        raise ArgumentError(f"{what} is not valid Unicode: {error}") from error
    return value


def binary(what: str, value: Any) -> bytes:
    if type(value) is bytes:
        return value
    try:
        return bytes(memoryview(value))
    except (TypeError, ValueError):
        raise wrong_type(what, "bytes", value) from None


def seconds(timeout: Any) -> float:
    if timeout is None:
        return math.inf
    if _kind(timeout) == "m":
        timeout = timeout.astype("timedelta64[us]").item()
    if isinstance(timeout, datetime.timedelta):
        return timeout.total_seconds()
    try:
        if not math.isnan(timeout):
            return float(timeout)
    except OverflowError:
        return math.inf if timeout > 0 else 0
    except (TypeError, ValueError):
        raise wrong_type("a timeout", "seconds, a timedelta or None", timeout) from None
    raise ArgumentError("a timeout cannot be NaN")


def log_level(level: object) -> int | None:
    """Converts a level's number or name, `logging`'s or slingrail's, to a `logging` number."""
    if isinstance(level, int) and not isinstance(level, bool):
        return level
    name = str(level).strip()
    number = _LEVELS.get(name.lower(), logging.getLevelName(name.upper()))
    return number if isinstance(number, int) else None


def setting(name: str, value: Any) -> str:
    if name == "log" and (number := log_level(value)) is not None:
        return next((word for word, its in _LEVELS.items() if its >= number), "off")
    if isinstance(value, datetime.timedelta) or _kind(value) == "m":
        return str(seconds(value))
    if isinstance(value, list | tuple | AbstractSet):
        return ",".join(setting(name, it) for it in value)
    is_path = isinstance(value, bytes | os.PathLike)
    return text(f"the setting {name}", os.fsdecode(value) if is_path else str(value))


def _is_bool(value: object) -> bool:
    return type(value) is bool or "bool" in str(getattr(value, "dtype", ""))


def integer(what: str, value: Any) -> int:
    """Refuses bools and one-element arrays, which NumPy does not treat as integer indexes."""
    if type(value) is not int:
        try:
            if _is_bool(value) or getattr(value, "ndim", 0) != 0:
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise wrong_type(what, "an integer", value) from None
    return max(-sys.maxsize, min(int(value), sys.maxsize))


def index(parts: object) -> list[object]:
    try:
        return [
            it if it is ... or isinstance(it, slice) else integer("an index", it)
            for it in (parts if isinstance(parts, tuple) else [parts])
        ]
    except ArgumentTypeError:
        raise ArgumentTypeError(
            "an index is made of integers, slices and `...`; select() takes names, "
            "and the `pages` of read() and write() take lists and masks"
        ) from None


def names(given: Iterable[object]) -> list[str]:
    """Tensor names as strings. A tensor that was registered in a list is named by its index."""
    return [str(it) if type(it) is int else text("a tensor's name", it) for it in given]


def pages(given: Any) -> tuple[bytes, int | None]:
    """The page numbers as 64-bit integers, and the mask's length if `given` is a mask."""
    try:
        if hasattr(given, "cpu"):
            given = given.cpu()
        if (numpy := sys.modules.get("numpy")) and hasattr(given, "__array__"):
            return _pages_of_array(numpy.asarray(given))
        if isinstance(given, str | bytes | AbstractSet | Mapping):
            raise TypeError(f"these are a {type(given).__name__}")
        given = given.tolist() if hasattr(given, "tolist") else list(given)
        if given and all(map(_is_bool, given)):
            return array.array("q", (at for at, it in enumerate(given) if it)).tobytes(), len(given)
        return array.array("q", given).tobytes(), None
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ArgumentTypeError(
            f"pages are one list or array, of integers or of bools: {error}"
        ) from error


def _pages_of_array(given: Any) -> tuple[bytes, int | None]:
    """The fast path for NumPy arrays, which creates no Python object per page."""
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise TypeError(f"these have the shape {given.shape} and the type {given.dtype}")
    if given.dtype.kind == "b":
        return given.nonzero()[0].astype("=i8").tobytes(), len(given)
    return given.astype("=i8", copy=False).tobytes(), None
