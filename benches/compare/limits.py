"""What the machine can move with no library in the way."""

import multiprocessing
import socket
import time
from contextlib import suppress
from typing import Protocol

import numpy as np

BYTES = 128 << 20
# The fastest of the send sizes that were tried.
SEND_BYTES = 764 << 10


class Limit(Protocol):
    name: str

    def move(self) -> None: ...
    def close(self) -> None: ...


def rate_of(limit: Limit) -> float:
    """The rate in bytes a second, after one move to warm up."""
    limit.move()
    began = time.perf_counter()
    limit.move()
    return BYTES / (time.perf_counter() - began)


class OneCoreCopy:
    name = "one-core memcpy"

    def __init__(self) -> None:
        self.source, self.target = np.ones(BYTES, np.uint8), np.ones(BYTES, np.uint8)

    def move(self) -> None:
        np.copyto(self.target, self.source)

    def close(self) -> None:
        del self.source, self.target


def send_on_request(address: tuple[str, int]) -> None:
    source = np.ones(BYTES, np.uint8).data
    with socket.create_connection(address) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while connection.recv(1):
            for offset in range(0, BYTES, SEND_BYTES):
                connection.sendall(source[offset : offset + SEND_BYTES])


class OneSocket:
    name = "one plain socket"

    def __init__(self) -> None:
        self.target = np.ones(BYTES, np.uint8).data
        with socket.create_server(("127.0.0.1", 0)) as server:
            context = multiprocessing.get_context("spawn")
            self.sender = context.Process(target=send_on_request, args=(server.getsockname(),))
            self.sender.start()
            self.connection = server.accept()[0]

    def move(self) -> None:
        """The receiver spins, as the backends do, which is quicker than waiting."""
        self.connection.send(b"!")
        done = 0
        while done < BYTES:
            with suppress(BlockingIOError):
                moved = self.connection.recv_into(self.target[done:], 0, socket.MSG_DONTWAIT)
                if moved == 0:
                    raise ConnectionError("the other end stopped early")
                done += moved

    def close(self) -> None:
        self.connection.close()
        self.sender.join()
