"""Times backends in short alternating laps, so that a machine's shifts in speed hit all alike."""

import random
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import limits
from agent import Agent, AgentError, Timing
from shapes import MIB, Shape

OURS = "SLINGRAIL"
LAP_SECONDS = 0.015
FEWEST_LAPS = 3


class Entrant(NamedTuple):
    backend: str
    # Whether the initiator has a progress thread. The target always has one.
    threaded: bool


@dataclass
class Lap:
    timings: dict[Entrant, Timing] = field(default_factory=dict)
    # The reference rate in bytes a second. Short transfers have none.
    limit: float | None = None


class Pair:
    """Two agents, which are suspended while they are not in use, since some backends spin."""

    def __init__(self, entrant: Entrant, variables: dict[str, str], cleanup: ExitStack) -> None:
        self.agents = self.initiator, self.target = [
            cleanup.enter_context(closing(Agent(name, entrant.backend, threaded, variables)))
            for name, threaded in (("initiator", entrant.threaded), ("target", True))
        ]
        self.entrant, self.has_failed = entrant, False
        with self.running():
            self.initiator.call("load", self.target.call("metadata"))
            self.target.call("load", self.initiator.call("metadata"))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Resumes both agents. A failing backend other than ours is dropped from the round."""
        for agent in self.agents:
            agent.send_signal(signal.SIGCONT)
        try:
            yield
        except AgentError as error:
            if self.entrant.backend == OURS:
                raise
            print(f"\n{self.entrant} is left out of the rest of a round: {error}", flush=True)
            self.has_failed = True
        for agent in self.agents:
            agent.send_signal(signal.SIGSTOP)

    def choose(self, shape: Shape) -> None:
        self.agents[shape.operation == "READ"].call("scramble")
        self.initiator.call("choose", shape, self.target.call("address"))

    def verify(self, shape: Shape) -> None:
        # The other backends report a write as done before it has landed.
        time.sleep(0.05)
        if self.initiator.call("digest", shape, False) != self.target.call("digest", shape, True):
            raise AgentError(f"the bytes of {shape} are wrong")


def race(pairs: list[Pair], limit: limits.Limit, shape: Shape, seconds: float) -> list[Lap]:
    """Takes about `seconds` for each pair. Only pairs whose bytes were right have timings."""

    def remaining() -> list[Pair]:
        return [pair for pair in random.sample(pairs, len(pairs)) if not pair.has_failed]

    for pair in remaining():
        with pair.running():
            pair.choose(shape)
    laps: list[Lap] = []
    deadline = time.monotonic() + seconds * len(pairs)
    while time.monotonic() < deadline or len(laps) < FEWEST_LAPS:
        laps.append(Lap(limit=limits.rate_of(limit) if shape.total() > MIB else None))
        for pair in remaining():
            with pair.running():
                laps[-1].timings[pair.entrant] = pair.initiator.call("repeat", LAP_SECONDS)
    for pair in remaining():
        with pair.running():
            pair.verify(shape)
    verified = [pair.entrant for pair in remaining()]
    return [Lap({each: lap.timings[each] for each in verified}, lap.limit) for lap in laps]
