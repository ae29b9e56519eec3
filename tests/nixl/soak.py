"""Checks that memory and file descriptors stay flat under long use. `scripts/soak` runs it."""

import argparse
import dataclasses
import os
import sys
import time
from pathlib import Path

from rig import churn, memory
from rig.lab import Lab
from rig.memory import KIB, MIB, assert_same
from rig.transfers import check_one

# A phase runs in this many steps. Those of the first half warm pools and allocators up.
STEPS = 4
SLACK_BYTES = 2 * MIB
MEMBER_BYTES = 32 * KIB


@dataclasses.dataclass
class Scale:
    requests: int
    cycles: int
    peers: int


SHORT, FULL = Scale(4000, 80, 12), Scale(200_000, 2000, 300)


@dataclasses.dataclass
class Usage:
    # Private bytes only: shared memory is a file of a fixed size, which fills slowly.
    resident: int
    descriptors: int


def usage(agent):
    agent.run(churn.return_free_memory)
    process = Path(f"/proc/{agent.process.pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    return Usage(int(status["RssAnon"].split()[0]) * KIB, len(os.listdir(process / "fd")))


def is_flat(before, after):
    return all(
        now.resident <= then.resident + SLACK_BYTES and now.descriptors <= then.descriptors
        for then, now in zip(before, after, strict=True)
    )


class Soak:
    def __init__(self, lab, path):
        self.lab, self.path = lab, path
        self.settings = {"tcp": {"provider": "tcp"}, "host": {}, "shm": {"gpu_path": "direct"}}[
            path
        ]
        self.allocate = memory.on_gpu if path == "shm" else memory.on_host
        if path == "shm":
            lab.simulate("rocm")
        self.agents = lab.pair("tcp" if path == "tcp" else "host", **self.settings)
        self.initiator, self.target = self.agents
        self.initiator.run(churn.allow_many_files)
        self.buffers = [self.allocate(agent, MIB).register() for agent in self.agents]
        self.ranges = [buffer.range for buffer in self.buffers]
        self.initiator.meet(self.target)

    def requests(self, count):
        while count > 0:
            batch = min(count, 5000)
            sent = self.initiator.run(churn.requests, "target", *self.ranges, batch)
            assert len(self.target.notifications(sent)) == sent
            count -= batch

    def cycles(self, count):
        self.initiator.forget(self.target)
        self.initiator.run(churn.peer_cycles, self.target.metadata(), *self.ranges, count)
        self.initiator.meet(self.target)

    def crowd(self, count):
        """New agents, to all of which the initiator writes at once, and which all write back."""
        process = self.lab.spawn("crowd", self.lab.hosts[1])
        process.run(churn.allow_many_files)
        ours, theirs = self.crowd_buffer, self.allocate(process, count * MEMBER_BYTES)
        parts = [
            [
                (buffer.range[0] + n * MEMBER_BYTES, MEMBER_BYTES, *buffer.range[2:])
                for n in range(count)
            ]
            for buffer in (ours, theirs)
        ]
        names = [f"member {number}" for number in range(count)]
        settings = self.settings | {"timeout": "60s"}
        members = process.run(churn.open_crowd, settings, dict(zip(names, parts[1], strict=True)))

        self.initiator.run(churn.write_to_crowd, list(zip(members, *parts, strict=True)))
        assert_same(process.load(theirs.range), self.initiator.load(ours.range), "the crowd")
        theirs.scramble()
        process.run(churn.write_from_crowd, self.initiator.metadata(), parts[0])
        assert_same(self.initiator.load(ours.range), process.load(theirs.range), "the initiator")
        for name in names:
            self.initiator.nixl("remove_remote_agent", name)
        process.run(churn.close_crowd)
        process.finish()

    def measure(self):
        check_one(*self.buffers)
        # Links that have closed are cleared away within half a second.
        time.sleep(0.6)
        return [usage(agent) for agent in self.agents]

    def phase(self, title, step, count):
        """Says whether both agents stayed flat."""

        def half():
            for _ in range(STEPS // 2):
                step(count)
            return self.measure()

        start = time.monotonic()
        halfway, end = half(), half()
        # A busy machine clears them away later. A leak stays.
        for _ in range(10):
            end = end if is_flat(halfway, end) else self.measure()
        row = [self.path, title]
        for then, now in zip(halfway, end, strict=True):
            row += [f"{then.resident / MIB:.1f}, {now.resident / MIB:.1f}"]
            row += [f"{then.descriptors}, {now.descriptors}"]
        row += [f"{time.monotonic() - start:.0f}", "yes" if is_flat(halfway, end) else "NO"]
        print(f"| {' | '.join(row)} |", flush=True)
        return is_flat(halfway, end)

    def run(self, scale):
        self.crowd_buffer = self.allocate(self.initiator, scale.peers * MEMBER_BYTES).register()
        return all(
            [
                self.phase(f"{scale.requests:,} requests", self.requests, scale.requests // STEPS),
                self.phase(f"{scale.cycles:,} peer cycles", self.cycles, scale.cycles // STEPS),
                self.phase(f"{STEPS} times {scale.peers} peers", self.crowd, scale.peers),
            ]
        )


def main():
    paths = ["tcp", "host", "shm"]
    parser = argparse.ArgumentParser(
        prog="scripts/soak",
        description="Checks that memory and file descriptors stay flat under long use through NIXL.",
    )
    parser.add_argument(
        "--full",
        action="store_true",
        help="200,000 requests, 2,000 peer cycles and 300 peers at once",
    )
    parser.add_argument(
        "--path",
        action="append",
        choices=paths,
        help="shm moves simulated GPU memory (default: all)",
    )
    arguments = parser.parse_args()

    print("Each pair of figures is from halfway through a phase and from its end.\n")
    print("| Path | Phase | Initiator, MiB | Descriptors | Target, MiB | Descriptors | s | Flat |")
    print("|---" * 8 + "|", flush=True)
    all_flat = True
    for path in arguments.path or paths:
        with Lab() as lab:
            all_flat &= Soak(lab, path).run(FULL if arguments.full else SHORT)
    return 0 if all_flat else "error: memory or descriptors grew"


if __name__ == "__main__":
    sys.exit(main())
