"""A test's handle to a NIXL agent in a child process."""

import functools
import os
import re
import signal
import subprocess
import tempfile
from multiprocessing import Pipe
from pathlib import Path

from . import software
from .waiting import TIME_LIMIT, wait_until


class NixlError(Exception):
    """Its text is NIXL's status, such as RemoteDisconnect."""


class Agent:
    """Any method of `Worker` can be called on it."""

    def __init__(self, name, host, environment, wheel, launcher):
        self.name = name
        self._log = tempfile.TemporaryFile(mode="a+", errors="replace")  # noqa: SIM115
        self._connection, theirs = Pipe()
        python = software.python_with_nixl(wheel)
        command = [*launcher, python, "-m", "rig.worker", str(theirs.fileno())]
        search = [str(Path(__file__).resolve().parents[1]), environment.get("PYTHONPATH")]
        fixed = {"PYTHONPATH": ":".join(filter(None, search)), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self.process = subprocess.Popen(
                [*(host.enter if host else []), *command],
                env=environment | fixed,
                pass_fds=[theirs.fileno()],
                stdout=subprocess.DEVNULL,
                stderr=self._log,
            )

    def __getattr__(self, method):
        return functools.partial(self.call, method)

    def call(self, method, *arguments, time_limit=2 * TIME_LIMIT):
        self.begin(method, *arguments)
        return self.result(time_limit)

    def begin(self, method, *arguments):
        self._connection.send((method, arguments))

    def result(self, time_limit=2 * TIME_LIMIT):
        assert self._connection.poll(time_limit), f"{self.name} hangs"
        try:
            error, value = self._connection.recv()
        except (EOFError, ConnectionError):
            raise AssertionError(f"{self.name} ended with {self.process.wait()}") from None
        if status := re.fullmatch(r"nixl(\w+)Error", error or ""):
            raise NixlError(status[1])
        assert not error, f"in {self.name}: {value}"
        return value

    def metadata(self):
        return self.nixl("get_agent_metadata")

    def meet(self, other):
        self.nixl("add_remote_agent", other.metadata())

    def forget(self, other):
        self.nixl("remove_remote_agent", other.name)

    def notify(self, other, message):
        self.nixl("send_notif", other.name, message)

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def warnings(self):
        return [
            line
            for line in self.log().splitlines()
            if "WARN" in line.upper() and "slingrail" in line
        ]

    def descriptor_count(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def final_counters(self):
        """Destroys the agent, and gives the counters of each rail from its log, at `log=info`."""
        self.destroy()
        return {
            rail: {name: int(value) for name, value in re.findall(r"(\w+): (\d+)", counters)}
            for rail, counters in re.findall(r"rail (\S+): Counters \{(.*)\}", self.log())
        }

    def suspend(self):
        self.process.send_signal(signal.SIGSTOP)
        wait_until(
            lambda: os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG), "a stop"
        )

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._connection.close()

    def finish(self):
        """Lets the process end, and checks that it does so cleanly."""
        if not self._connection.closed:
            self.resume()
            self._connection.close()
            assert self.process.wait(TIME_LIMIT) == 0, f"{self.name} did not end cleanly"
        assert "panicked" not in self.log()

    def close(self):
        self.kill()
        self._log.close()
