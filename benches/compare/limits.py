"""What the machine can move with no library in the way, in bytes a second."""

import multiprocessing
import socket
import statistics
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

BYTES = 128 << 20
STEP = 1 << 20
REPEATS = 15


def rate_of(move: Callable[[], object]) -> float:
    seconds = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        move()
        seconds.append(time.perf_counter() - began)
    return BYTES / statistics.median(seconds)


def one_core_copy() -> float:
    source, target = np.ones(BYTES, np.uint8), np.ones(BYTES, np.uint8)
    return rate_of(lambda: np.copyto(target, source))


def spin(move: Callable[[memoryview], int], data: memoryview) -> None:
    """Never sleeps, as the backends do not, so that each end keeps a core to itself."""
    done = 0
    while done < len(data):
        with suppress(BlockingIOError):
            moved = move(data[done : done + STEP])
            if moved == 0:
                raise ConnectionError("the other end stopped early")
            done += moved


def send_on_request(address: tuple[str, int]) -> None:
    source = np.ones(BYTES, np.uint8)
    with socket.create_connection(address) as connection:
        connection.setblocking(False)
        for _ in range(REPEATS):
            spin(connection.recv_into, memoryview(bytearray(1)))
            spin(connection.send, source.data)


def one_socket() -> float:
    target = np.ones(BYTES, np.uint8)
    with socket.create_server(("127.0.0.1", 0)) as server:
        context = multiprocessing.get_context("spawn")
        sender = context.Process(target=send_on_request, args=(server.getsockname(),))
        sender.start()
        with server.accept()[0] as connection:
            connection.setblocking(False)

            def receive() -> None:
                connection.send(b"!")
                spin(connection.recv_into, target.data)

            rate = rate_of(receive)
        sender.join()
    return rate
