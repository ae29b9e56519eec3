"""Six agents on three hosts move bytes while they are killed, frozen, cut off and re-registered.

`scripts/chaos` runs it. The seed fixes the work and the faults, but not where a fault strikes.
"""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import random
import time
from pathlib import Path

from rig import hosts, process
from rig.agent import NixlError
from rig.lab import Lab
from rig.memory import KIB, MIB, on_host
from rig.transfers import OPERATIONS, Transfer, shapes
from rig.waiting import SHORT_TIMEOUT, wait_until

HOSTS, MEMBERS, RAILS, SIZE = 3, 6, 2, 768 * KIB
# These are never killed, so that leaks add up in them.
ELDERS = (0, 1)
SLACK_BYTES = MIB
FAULTS = ["none", "kill", "freeze", "cut one link", "cut off", "deregister", "release"]


class Member:
    """An agent, with a buffer for its transfers to each other member and one for theirs to it."""

    def __init__(self, lab, host, number):
        self.agent = lab.agent(f"member{number}", host, timeout=f"{SHORT_TIMEOUT}s", threads="2")
        self.near, self.far = (
            [on_host(self.agent, SIZE).register() for _ in range(MEMBERS)] for _ in "nf"
        )
        self.version, self.known = object(), {}
        # The numbers of the notifications that it has had, and of the last standalone one from each.
        self.heard, self.last_standalone = set(), {}

    def meet(self, other):
        if self.known.get(other.agent.name) is not other.version:
            self.forget(other.agent.name)
            self.agent.meet(other.agent)
            self.known[other.agent.name] = other.version

    def forget(self, name):
        if self.known.pop(name, None):
            self.agent.nixl("remove_remote_agent", name)

    def usage(self):
        maps = Path(f"/proc/{self.agent.process.pid}/maps").read_text()
        return (
            self.agent.descriptor_count(),
            maps.count("/dev/shm/"),
            self.agent.run(process.heap_bytes),
        )


@dataclasses.dataclass
class Errand:
    pair: tuple
    transfer: Transfer
    number: int
    # DONE, PROC, or how it failed.
    state: str = "PROC"
    # What the initiator's buffer held as a read failed.
    remains: bytes = None

    def look(self):
        if self.state == "PROC":
            try:
                self.state = self.transfer.state()
            except NixlError as error:
                self.fail(str(error))
        return self.state != "PROC"

    def fail(self, how):
        self.state = how
        if self.transfer.is_read:
            self.remains = self.transfer.sink.contents()


class Chaos:
    def __init__(self, lab, seed):
        self.lab, self.random, self.switch = lab, random.Random(seed), lab.host()
        self.hosts = [lab.host() for _ in range(HOSTS)]
        hosts.connect_by_switch(self.switch, dict.fromkeys(self.hosts, RAILS))
        for host, rail in itertools.product(self.hosts, range(RAILS)):
            host.limit_rate(f"rail{rail}", 30)
        self.members = [self.start(number) for number in range(MEMBERS)]
        self.pairs = list(itertools.permutations(range(MEMBERS), 2))
        self.numbers, self.sent = itertools.count(), {}
        self.tally = collections.Counter()
        # A deadline that a fault set off can pass a little after the fault has.
        self.excused_until = collections.defaultdict(float)

    def start(self, number):
        return Member(self.lab, self.hosts[number % HOSTS], number)

    def label(self, pair, is_standalone):
        number = next(self.numbers)
        self.sent[number] = pair, is_standalone
        return number

    def prepare(self, pair):
        ours, theirs = (self.members[side] for side in pair)
        ours.meet(theirs)
        pieces = self.random.choice(shapes(SIZE)) * self.random.choice([1, 4])
        sides = ours.near[pair[1]], theirs.far[pair[0]]
        transfer = Transfer(self.random.choice(OPERATIONS), *sides, pieces).expect()
        return Errand(pair, transfer, self.label(pair, False))

    def post(self, errand):
        """Gives the number of the standalone notification that goes with it, if that was taken."""
        try:
            errand.transfer.post(b"%d" % errand.number)
        except NixlError as error:
            errand.fail(str(error))
        number = self.label(errand.pair, True)
        with contextlib.suppress(NixlError):
            errand.transfer.agent.notify(errand.transfer.target, b"%d" % number)
            return number

    def listen(self, number):
        member = self.members[number]
        for sender, message in member.agent.notifications(0):
            (source, target), is_standalone = self.sent[int(message)]
            assert (sender, target) == (f"member{source}", number), "a notification went astray"
            assert int(message) not in member.heard, "a notification came twice"
            member.heard.add(int(message))
            if is_standalone:
                last = member.last_standalone.get(source, -1)
                assert int(message) > last, "notifications came out of order"
                member.last_standalone[source] = int(message)
            self.tally["notifications"] += 1
        return member.heard

    def set_links(self, host, rails, state):
        self.switch.run("\n".join(f"ip link set port{host + 1}-{rail} {state}" for rail in rails))

    def renew(self, member, buffer):
        buffer.register()
        member.version = object()

    @contextlib.contextmanager
    def strike(self, fault, errand, victim):
        """Gives the pairs whose transfers may fail."""
        member, host = self.members[victim], victim % HOSTS
        its = [pair for pair in self.pairs if victim in pair]
        if fault == "kill":
            member.agent.kill()
            yield its
        elif fault == "freeze":
            member.agent.suspend()
            yield its
            member.agent.resume()
        elif fault in ("cut one link", "cut off"):
            rails = range(RAILS) if fault == "cut off" else [self.random.randrange(RAILS)]
            self.set_links(host, rails, "down")
            across = [(a, b) for a, b in self.pairs if (a % HOSTS == host) != (b % HOSTS == host)]
            yield across if fault == "cut off" else []
            self.set_links(host, rails, "up")
        elif fault == "deregister":
            owner = self.members[errand.pair[1]]
            buffer = owner.far[errand.pair[0]]
            buffer.deregister()
            contents = buffer.contents()
            yield [errand.pair]
            buffer.assert_holds(contents)
            self.renew(owner, buffer)
        elif fault == "release" and errand.state == "PROC":
            errand.transfer.release()
            errand.fail("released")
            yield [errand.pair]
        else:
            yield []

    def restart(self, number):
        self.lab.retire(self.members[number].agent)
        self.members[number] = self.start(number)
        for member in self.members:
            # What the dead one had sent may still be on its way, and cannot land after this.
            member.far[number].deregister()
            self.renew(member, member.far[number])
            member.last_standalone.pop(number, None)

    def round(self, fault, pairs):
        errands = [self.prepare(pair) for pair in pairs]
        struck = self.random.choice(errands)
        victim = self.random.choice(struck.pair)
        fault = "freeze" if fault == "kill" and victim in ELDERS else fault
        duration = self.random.choice([0.02, 0.02, 0.3, 1, SHORT_TIMEOUT + 0.5])
        began, notes = time.monotonic(), [self.post(errand) for errand in errands]
        absent = victim if fault in ("kill", "freeze") else None
        with self.strike(fault, struck, victim) as excused:
            deadline, present = (
                time.monotonic() + duration,
                [it for it in errands if it.pair[0] != absent],
            )
            wait_until(
                lambda: (
                    sum(it.look() for it in present) == len(present) or time.monotonic() > deadline
                ),
                "the fault's end",
            )
        for pair in excused:
            self.excused_until[pair] = time.monotonic() + SHORT_TIMEOUT * (
                fault in ("freeze", "cut off")
            )
        dead = victim if fault == "kill" else None
        for errand, note in zip(errands, notes, strict=True):
            if errand.pair[0] != dead:
                self.settle(
                    errand, note, errand.pair[1] != dead, began <= self.excused_until[errand.pair]
                )
        if dead is not None:
            self.restart(dead)
        self.tally[f"rounds with {fault}"] += 1

    def settle(self, errand, note, has_target, is_excused):
        wait_until(errand.look, "a transfer to end")
        transfer, target = errand.transfer, errand.pair[1]
        assert is_excused or errand.state == "DONE", (
            f"{errand.pair} got {errand.state} for no reason"
        )
        awaited = {errand.number} if errand.state == "DONE" else set()
        awaited |= {note} if note is not None and not is_excused else set()
        if has_target:
            wait_until(
                lambda: awaited <= self.listen(target), f"the notifications of {errand.pair}"
            )
        is_complete = errand.state == "DONE" or (
            has_target and errand.number in self.listen(target)
        )
        if is_complete and (has_target or transfer.is_read):
            transfer.verify_sink()
        if errand.remains is not None:
            transfer.sink.assert_holds(errand.remains)
        transfer.agent.discard(transfer.number)
        self.tally[f"transfers that ended {errand.state}"] += 1

    def run(self, seconds, pause):
        deadline = time.monotonic() + seconds
        for count in itertools.count():
            if count >= len(FAULTS) and time.monotonic() > deadline:
                return
            fault = FAULTS[count] if count < len(FAULTS) else self.random.choice(FAULTS)
            self.round(fault, self.random.sample(self.pairs, 8))
            time.sleep(pause)

    def calm_down(self, idle):
        """Everyone has to reach everyone. Gives the elders' use of resources with no peer left."""
        time.sleep(max(0, max(self.excused_until.values()) - time.monotonic()))
        self.round("none", self.pairs)
        for member in self.members:
            for name in list(member.known):
                member.forget(name)

        def usage():
            return [self.members[elder].usage() for elder in ELDERS]

        wait_until(lambda: not any(host.connections() for host in self.hosts), "sockets to close")
        wait_until(lambda: [it[1] for it in usage()] == [it[1] for it in idle], "mappings to go")
        return usage()


def run(seed, seconds, pause=0):
    with Lab() as lab:
        chaos = Chaos(lab, seed)
        idle = [chaos.members[elder].usage() for elder in ELDERS]
        halves = []
        for _ in range(2):
            chaos.run(seconds / 2, pause)
            halves.append(chaos.calm_down(idle))
        print(*(f"{count:8} {what}" for what, count in sorted(chaos.tally.items())), sep="\n")
        print("descriptors, shared mappings and heap bytes: idle, halfway, at the end")
        for usages in zip(idle, *halves, strict=True):
            print(*usages)
            assert usages[2][0] <= usages[1][0], "descriptors have piled up"
            assert usages[2][2] <= usages[1][2] + SLACK_BYTES, "the heap has grown"
        return chaos.tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--pause", type=float, default=0, help="seconds between rounds")
    arguments = parser.parse_args()
    run(arguments.seed, 60 * arguments.minutes, arguments.pause)
    print("passed")
