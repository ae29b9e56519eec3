import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import slingrail


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="run test_real_gpu*.py")


def pytest_configure():
    # In a background job SIGINT starts out ignored, and Python then installs no handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(params=["shm", "tcp"])
def engines(request):
    settings = {"provider": request.param, "timeout": "60s"}
    with slingrail.Engine("a", **settings) as a, slingrail.Engine("b", **settings) as b:
        yield a, b


@pytest.fixture
def join(engines):
    """Registers tensors on each side, and gives ours and theirs as we see them."""
    kept = []

    def both(ours, theirs):
        kept.append(engines[1].register(theirs))
        return engines[0].register(ours), engines[0].load(kept[-1].metadata)

    return both


class Target:
    """An engine on tcp in another process, with 1 MiB of sevens."""

    SCRIPT = """
import pickle, sys, slingrail
engine = slingrail.Engine(sys.argv[1], provider="tcp")
tensors = engine.register(data := bytearray([7]) * (1 << 20))
answer = tensors.metadata
while True:
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
    if not sys.stdin.readline():
        break
    answer = set(data), [it.message for it in engine.notifications()]
"""

    def __init__(self, name):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, "-c", self.SCRIPT, name], **pipes)
        self.metadata = pickle.load(self.process.stdout)

    def state(self):
        """The values of its bytes, and the notifications that have come."""
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def suspend(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


@pytest.fixture
def start_target():
    started = []
    yield lambda name="target": started.append(Target(name)) or started[-1]
    for target in started:
        target.process.kill()
        target.process.communicate()


@pytest.fixture
def root():
    return Path(__file__).resolve().parents[2]
