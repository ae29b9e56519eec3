"""Hosts, each a network namespace with a /dev/shm of its own, and the links between them."""

import os
import subprocess
from pathlib import Path

from .waiting import wait_until


class Host:
    """Lasts until it is closed or this process ends, so nothing is ever left behind."""

    def __init__(self):
        setup = "mount -t tmpfs tmpfs /dev/shm; ip link set lo up; echo ready; exec cat"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-ec", setup],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "cannot make namespaces; use scripts/checks/nixl"
        self.pid = self._holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--mount"]

    def close(self):
        self._holder.communicate()

    def run(self, script):
        return subprocess.check_output([*self.enter, "sh", "-ec", script], text=True)

    def shared_files(self):
        return set(os.listdir(f"/proc/{self.pid}/root/dev/shm"))

    def traffic(self):
        """The bytes that each interface has received and sent, in that order."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()[2:]
        rows = [line.replace(":", " ").split() for line in lines]
        return {row[0]: (int(row[1]), int(row[9])) for row in rows}

    def listening(self):
        return {line.split()[3] for line in self.run("ss -Hltn").splitlines()}

    def carried(self, interface):
        return sum(self.traffic()[interface])

    def limit_rate(self, interface, megabytes_per_second):
        rate = f"rate {megabytes_per_second}mbps burst 256k limit 16m"
        self.run(f"tc qdisc replace dev {interface} root tbf {rate}")

    def dead_end(self, name, *addresses):
        """An interface that is up and leads nowhere, as a bridge for containers does."""
        self.run(
            f"ip link add {name} up type veth; ip link set $(ip -o link show {name} | sed 's/.*@//; s/:.*//') up"
        )
        self.add_addresses(name, *addresses)

    def add_addresses(self, interface, *addresses):
        for address in addresses:
            self.run(f"ip address add {address} dev {interface} {'nodad' * (':' in address)}")

    def connections(self):
        """The local and the remote port of each."""
        rows = [row.split()[2:4] for row in self.run("ss -Htn state established").splitlines()]
        return [[int(end.rsplit(":", 1)[1]) for end in row] for row in rows]

    def wait_for_links(self):
        wait_until(lambda: "DOWN" not in self.run("ip -brief link show type veth"), "the links")


def wire(name, *ends):
    """Joins two hosts. Each end is a host and its addresses."""
    ends[0][0].run(f"ip link add {name} type veth peer name {name} netns {ends[1][0].pid}")
    for host, *addresses in ends:
        host.add_addresses(name, *addresses)
        host.run(f"ip link set {name} up")
    for host, *_ in ends:
        host.wait_for_links()


def connect(first, second, rails=1):
    """Joins two hosts by veth pairs named rail0 and so on, each a subnet of its own."""
    for rail in range(rails):
        first.run(f"ip link add rail{rail} type veth peer name rail{rail} netns {second.pid}")
    for number, host in enumerate((first, second), 1):
        host.run(
            "\n".join(
                f"ip address add 10.77.{rail}.{number}/24 dev rail{rail}; ip link set rail{rail} up"
                for rail in range(rails)
            )
        )
    first.wait_for_links()
    second.wait_for_links()


def connect_by_switch(switch, rails_of_hosts):
    """Puts every rail in one subnet. As on a real multi-rail host, each address keeps to its link."""
    switch.run("ip link add name fabric type bridge; ip link set fabric up")
    for number, (host, rails) in enumerate(rails_of_hosts.items(), 1):
        for rail in range(rails):
            port, address = f"port{number}-{rail}", f"10.77.{number}.{rail + 1}"
            switch.run(
                f"""ip link add {port} type veth peer name rail{rail} netns {host.pid}
                ip link set {port} master fabric up"""
            )
            host.run(
                f"""echo 1 >/proc/sys/net/ipv4/conf/rail{rail}/arp_ignore
                echo 2 >/proc/sys/net/ipv4/conf/rail{rail}/rp_filter
                ip address add {address}/16 dev rail{rail}
                ip link set rail{rail} up
                ip route add 10.77.0.0/16 dev rail{rail} table {100 + rail}
                ip rule add from {address} table {100 + rail}"""
            )
    for host in (switch, *rails_of_hosts):
        host.wait_for_links()
