"""Owns the hosts, simulators and agents of one test."""

import contextlib
import sys

from . import hosts, software
from .agent import Agent


class Lab(contextlib.ExitStack):
    def __init__(self, shows_logs=False):
        """After an error, the agents' logs are printed regardless."""
        super().__init__()
        self.shows_logs = shows_logs
        self.environment = software.clean_environment()
        self.agents = []

    def __exit__(self, kind, *details):
        is_clean = False
        try:
            if kind is None:
                for agent in self.agents:
                    agent.finish()
                is_clean = True
        finally:
            for agent in self.agents:
                if (log := agent.log()) and (self.shows_logs or not is_clean):
                    print(f"--- the log of {agent.name}\n{log[-6000:]}", file=sys.stderr)
                agent.close()
            super().__exit__(kind, *details)

    def retire(self, agent):
        """Lets go of an agent that has been killed."""
        agent.finish()
        agent.close()
        self.agents.remove(agent)

    def simulate(self, hardware, rocm=7):
        """Later agents run as under `scripts/with-sim`."""
        self.environment = self.enter_context(software.simulated(hardware, rocm))

    def host(self):
        return self.enter_context(contextlib.closing(hosts.Host()))

    def two_hosts(self, rails=1):
        first, second = self.host(), self.host()
        hosts.connect(first, second, rails)
        return first, second

    def spawn(self, name, host, *, wheel=None, libfabric=None, variables=(), launcher=()):
        """A process that has no NIXL agent yet."""
        environment = self.environment | {"NIXL_PLUGIN_DIR": str(software.PLUGIN_DIR)}
        search = [software.libfabric_directory(libfabric), environment.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = ":".join(map(str, filter(None, search)))
        self.agents.append(Agent(name, host, environment | dict(variables), wheel, launcher))
        return self.agents[-1]

    def agent(self, name, host, *, backend="SLINGRAIL", progress_thread=True, **options):
        """`options` are those of `spawn`, and the backend's parameters."""
        for_spawn = {"wheel", "libfabric", "variables", "launcher"} & options.keys()
        agent = self.spawn(name, host, **{key: options.pop(key) for key in for_spawn})
        # With no namespace, traffic has to be kept off the machine's own network.
        assert host or options.get("provider") == "shm" or options.get("nics") == "lo"
        agent.start(name, backend, {"timeout": "60s"} | options, progress_thread)
        return agent

    def pair(self, path, rails=1, **options):
        """An initiator and a target on the `path` "tcp", over veth, or "host"."""
        if path == "tcp":
            self.hosts = self.two_hosts(rails)
            options = {"provider": "tcp"} | options
        else:
            self.hosts = (self.host(),) * 2
        names = ("initiator", "target")
        return [
            self.agent(name, host, **options) for name, host in zip(names, self.hosts, strict=True)
        ]
