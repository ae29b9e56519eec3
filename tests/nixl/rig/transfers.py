"""Transfers between buffers, checked byte for byte. A piece is (local offset, remote offset, size)."""

import random
import time

from .memory import KIB, assert_same, on_host
from .waiting import wait_until

OPERATIONS = ("READ", "WRITE")


def whole(size):
    return [(0, 0, size)]


def scattered(size, piece):
    """Every other block of the local side, against shuffled blocks of the remote side."""
    remote = list(range(0, size - piece + 1, piece))
    random.Random(piece).shuffle(remote)
    return [
        (*offsets, piece)
        for offsets in zip(range(0, size - piece + 1, 2 * piece), remote, strict=False)
    ]


def endless(size):
    """The same range over and over, for longer than any test runs on."""
    return whole(size) * ((64 << 30) // size)


def shapes(size):
    """Between them they are split, packed and sent as they are."""
    return [whole(size), [(size - 1, 0, 1)], scattered(size, 64 * KIB + 1), scattered(size, 1021)]


class Transfer:
    def __init__(self, operation, local, remote, pieces):
        self.agent, self.target, self.pieces = local.agent, remote.agent, pieces
        self.is_read = operation == "READ"
        self.source, self.sink = (remote, local) if self.is_read else (local, remote)
        ours, theirs = ([(piece[side], piece[2]) for piece in pieces] for side in (0, 1))
        self.number = self.agent.prepare(
            operation, remote.agent.name, local.range, ours, remote.range, theirs
        )

    @property
    def size(self):
        return sum(size for *_, size in self.pieces)

    def post(self, notification=b""):
        self.agent.on_request("transfer", self.number, notification)
        return self

    def state(self):
        return self.agent.on_request("check_xfer_state", self.number)

    def let_it_start(self):
        """Gives the engine the turns to send all that it can without an answer."""
        for _ in range(20):
            assert self.state() == "PROC"
            time.sleep(0.001)

    def wait(self):
        self.agent.wait(self.number)

    def release(self):
        self.agent.on_request("release_xfer_handle", self.number)

    def expect(self):
        """Fills the sink with new noise, and works out what it has to hold afterwards."""
        self._source, self._sink = (
            self.source.contents(),
            bytearray(self.sink.scramble().contents()),
        )
        for local, remote, size in self.pieces:
            start, to = (remote, local) if self.is_read else (local, remote)
            start, to = start + self.source.guard, to + self.sink.guard
            self._sink[to : to + size] = self._source[start : start + size]
        return self

    def __str__(self):
        return f"{len(self.pieces)} pieces from {self.source.agent.name} to {self.sink.agent.name}"

    def verify_sink(self):
        assert_same(self.sink.contents(), self._sink, self)

    def verify(self):
        self.verify_sink()
        assert_same(self.source.contents(), self._source, f"the source of {self}")

    def check(self):
        """Runs it with a notification, which has to come once."""
        self.expect().post(b"done").wait()
        assert self.target.notifications(1) == [(self.agent.name, b"done")]
        self.verify()
        return self


def check_all_shapes(local, remote):
    """Gives the bytes that moved in each direction."""
    for operation in OPERATIONS:
        moved = 0
        for pieces in shapes(min(local.size, remote.size)):
            transfer = Transfer(operation, local, remote, pieces).check()
            transfer.release()
            moved += transfer.size
    return moved


def host_buffers(initiator, target, size):
    """A registered buffer in each, with the target's metadata loaded."""
    buffers = on_host(initiator, size).register(), on_host(target, size).register()
    initiator.meet(target)
    return buffers


def check_one(local, remote):
    Transfer("WRITE", local, remote, whole(min(local.size, remote.size))).check().release()


def start_endless(operation, local, remote):
    """Returns once its bytes are arriving."""
    transfer = Transfer(operation, local, remote, endless(local.size))
    before = transfer.sink.scramble().contents()
    transfer.post(b"never")
    wait_until(lambda: transfer.sink.contents() != before, "the first bytes")
    assert transfer.state() == "PROC"
    return transfer
