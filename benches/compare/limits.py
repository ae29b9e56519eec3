"""What the machine can move with no library in the way, in bytes a second."""

import multiprocessing
import socket
import statistics
import time
from collections.abc import Callable

import numpy as np

BYTES = 128 << 20
REPEATS = 9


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


def send_on_request(address: tuple[str, int]) -> None:
    source = np.ones(BYTES, np.uint8)
    with socket.create_connection(address) as connection:
        while connection.recv(1):
            connection.sendall(source.data)


def one_socket() -> float:
    target = np.ones(BYTES, np.uint8)
    with socket.create_server(("127.0.0.1", 0)) as server:
        context = multiprocessing.get_context("spawn")
        sender = context.Process(target=send_on_request, args=(server.getsockname(),))
        sender.start()
        with server.accept()[0] as connection:

            def receive() -> None:
                connection.send(b"!")
                if connection.recv_into(target.data, BYTES, socket.MSG_WAITALL) != BYTES:
                    raise ConnectionError("the sender stopped early")

            rate = rate_of(receive)
        sender.join()
    return rate
