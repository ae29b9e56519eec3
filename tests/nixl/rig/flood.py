"""Plain sockets that fill a link, which `Agent.run` calls inside an agent's process."""

import contextlib
import socket
import threading

PORT = 9000


def _aside(function, *arguments):
    def run():
        with contextlib.suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()


def _send(connection):
    while True:
        connection.sendall(bytes(1 << 16))


def _receive(address):
    connection = socket.create_connection((address, PORT))
    while connection.recv(1 << 16):
        pass


def serve(_, address):
    """Sends without end to whoever connects."""
    listener = socket.create_server((address, PORT), backlog=128)

    def accept():
        while True:
            _aside(_send, listener.accept()[0])

    _aside(accept)


def pull(_, address, count):
    for _ in range(count):
        _aside(_receive, address)
