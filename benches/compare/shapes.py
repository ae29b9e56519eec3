"""The transfers that are timed."""

from enum import Enum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

KIB, MIB = 1 << 10, 1 << 20


class Form(Enum):
    """How a client passes its descriptors to NIXL."""

    LISTED = "`make_prepped_xfer` on lists of the scattered pieces"
    INDEXED = "`make_prepped_xfer` with indexes into lists of all blocks, as vLLM does"
    UNPREPARED = "`initialize_xfer`, as SGLang does"


class Shape(NamedTuple):
    """The pieces lie at random in a range of twice their total size."""

    operation: str
    pieces: int
    size: int
    form: Form = Form.LISTED

    def __str__(self) -> str:
        return f"{self.operation} {self.pieces:,} x {self.size_name()}"

    def size_name(self) -> str:
        unit, name = next(
            pair for pair in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if self.size >= pair[0]
        )
        return f"{self.size // unit} {name}"

    def total(self) -> int:
        return self.pieces * self.size

    def blocks(self, is_remote: bool) -> npt.NDArray[np.int32]:
        order = np.random.default_rng(int(is_remote)).permutation(2 * self.pieces)
        return order[: self.pieces].astype(np.int32)


KV_CACHE = Shape("READ", 20480, 4 * KIB)
SWEEP = [
    Shape("READ", 32768, 256),
    Shape("READ", 32768, KIB),
    KV_CACHE,
    Shape("READ", 4096, 32 * KIB),
    Shape("READ", 512, 256 * KIB),
    Shape("READ", 1, 128 * MIB),
]
RATES = [
    Shape("READ", 1, 4 * KIB),
    Shape("READ", 1, MIB),
    *SWEEP,
    *(SWEEP[index]._replace(operation="WRITE") for index in (0, 2, 5)),
]
POSTINGS = [KV_CACHE._replace(form=form) for form in Form]
