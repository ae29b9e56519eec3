"""Buffers in an agent, filled with noise, of which a part is registered and the rest is a guard."""

import dataclasses
import itertools
import random

from .agent import Agent

KIB, MIB = 1 << 10, 1 << 20
# Odd, so that registered ranges start inside their allocations and are not aligned.
GUARD = 4099
# A multiple of every GPU's granularity.
CHUNK = 2 * MIB

_seeds = itertools.count()


@dataclasses.dataclass
class Buffer:
    agent: Agent
    base: int
    total: int
    guard: int
    memory: str
    device: int = 0
    # The device and the memory type that NIXL is told, where they are not the true ones.
    stated: tuple = ()

    @property
    def size(self):
        return self.total - 2 * self.guard

    @property
    def range(self):
        return self.base + self.guard, self.size, *(self.stated or (self.device, self.memory))

    @property
    def whole(self):
        return self.base, self.total, self.device, self.memory

    def scramble(self):
        # A prime period, so that misplaced bytes show.
        period = random.Random(next(_seeds)).randbytes(min(self.total, 1_000_003))
        self.agent.store(self.whole, (period * (self.total // len(period) + 1))[: self.total])
        return self

    def contents(self):
        """With the guards."""
        return self.agent.load(self.whole)

    def assert_holds(self, expected):
        assert_same(self.contents(), expected, f"a buffer of {self.agent.name}")

    def register(self):
        self.agent.register(self.range)
        return self

    def deregister(self):
        self.agent.deregister(self.range)


def on_host(agent, size, at=None):
    total = size + 2 * GUARD
    return Buffer(agent, agent.allocate_host(total, at), total, GUARD, "DRAM").scramble()


def on_gpu(agent, size, device=0):
    total = size + 2 * GUARD
    return Buffer(
        agent, agent.gpu("allocate", total, device), total, GUARD, "VRAM", device
    ).scramble()


def in_five_chunks(agent, device=0):
    """VMM memory, whose registered range starts and ends in the middle of a chunk."""
    base = agent.gpu("reserve", 5 * CHUNK)
    buffer = Buffer(agent, base, 5 * CHUNK, CHUNK // 2 + GUARD, "VRAM", device)
    map_chunks(buffer)
    return buffer.scramble()


def map_chunks(buffer):
    for address in range(buffer.base, buffer.base + buffer.total, CHUNK):
        buffer.agent.gpu("map", address, CHUNK, buffer.device)
    buffer.agent.gpu("grant", buffer.base, buffer.total, buffer.device)


def unmap_chunks(buffer):
    for address in range(buffer.base, buffer.base + buffer.total, CHUNK):
        buffer.agent.gpu("unmap", address, CHUNK)


def assert_same(found, expected, what):
    """pytest would take minutes to explain a difference between megabytes."""
    if found != expected:
        first = next(
            index
            for index, pair in enumerate(zip(found, expected, strict=True))
            if pair[0] != pair[1]
        )
        raise AssertionError(f"{what}: wrong bytes, first at {first} of {len(expected)}")
