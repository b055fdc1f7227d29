"""Makes hosts out of network namespaces, joined by a bridge that leads nowhere else.

    with network() as net:
        a, b = net.add_host("a"), net.add_host("b")
        net.set_names({"routers": [a.ipv4]})
        with launch("baton-router", ..., port=8000, host=a) as router:  # or Popen([*a.prefix, ...])
            router.call("/health")

The machine's own network is not touched: the bridge has a namespace too. A host has only `lo` and `eth0`, no default
route and no name server, so names come from `set_names` alone. Hosts share the machine's files and process ids.
"""

import ctypes
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

CLONE_NEWNET = 0x40000000
SETTINGS = Path("/etc/netns")  # `ip netns exec NAME` lays the files of SETTINGS/NAME over those of /etc
# UCX would otherwise see that the hosts are one machine, and copy KV straight between their processes.
KV_OVER_THE_NETWORK = {"UCX_TLS": "tcp,self"}


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True)


def enter(namespace_fd: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace_fd, CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")


@dataclass(frozen=True)
class Host:
    namespace: str
    ipv4: str | None
    ipv6: str | None

    @property
    def address(self) -> str:
        return self.ipv4 or self.ipv6

    @property
    def prefix(self) -> list[str]:
        """Before a command, runs it on this host under the same process id."""
        return ["ip", "netns", "exec", self.namespace]

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets that this thread makes meanwhile belong to the host, for good."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.namespace}") as away:
            enter(away.fileno())
            try:
                yield
            finally:
                enter(home.fileno())

    def set_link(self, up: bool) -> None:
        """Pulls the cable, or puts it back. Peers are told nothing, and the host keeps its addresses."""
        switch, number = self.namespace.split("-")[:2]
        ip(f"-n {switch} link set port{number} {'master bridge0' if up else 'nomaster'}")

    def received_bytes(self) -> int:
        command = [*self.prefix, "cat", "/sys/class/net/eth0/statistics/rx_bytes"]
        return int(subprocess.run(command, check=True, capture_output=True).stdout)


@dataclass
class Network:
    switch: str
    hosts: list[Host] = field(default_factory=list)
    names: dict[str, list[str]] = field(default_factory=dict)

    def add_host(self, label: str, ipv4: bool = True, ipv6: bool = False) -> Host:
        number = len(self.hosts) + 1
        name = f"{self.switch}-{number}-{label}"
        # Both ranges are reserved for documentation.
        host = Host(name, f"192.0.2.{number}" if ipv4 else None, f"2001:db8::{number}" if ipv6 else None)
        self.hosts.append(host)
        ip(f"netns add {name}")
        ip(f"-n {self.switch} link add port{number} type veth peer name eth0 netns {name}")
        ip(f"-n {self.switch} link set port{number} master bridge0 up")
        if ipv4:
            ip(f"-n {name} address add {host.ipv4}/24 dev eth0")
        if ipv6:
            ip(f"-n {name} address add {host.ipv6}/64 dev eth0 nodad")
        ip(f"-n {name} link set lo up")
        ip(f"-n {name} link set eth0 up")
        (SETTINGS / name).mkdir(parents=True)
        (SETTINGS / name / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (SETTINGS / name / "host.conf").write_text("multi on\n")
        self.set_names(self.names)
        return host

    def set_names(self, names: dict[str, list[str]]) -> None:
        """Replaces what names resolve to on every host, for running processes too."""
        self.names = names
        everything = {"localhost": ["127.0.0.1", "::1"]} | names
        text = "".join(f"{address} {name}\n" for name, addresses in everything.items() for address in addresses)
        for host in self.hosts:
            # In place, since a new file would not be the one that is mounted; and never empty meanwhile.
            with open(os.open(SETTINGS / host.namespace / "hosts", os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:
                file.write(text.ljust(4096, "\n"))


@contextmanager
def network() -> Iterator[Network]:
    """Skips the test where namespaces cannot be made. End the hosts' processes before leaving."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    net = Network(f"baton{secrets.token_hex(4)}")
    try:
        try:
            ip(f"netns add {net.switch}")
            ip(f"-n {net.switch} link add bridge0 up type bridge mcast_snooping 0")
        except subprocess.CalledProcessError as refusal:
            pytest.skip(f"this machine allows no network namespace with a bridge: {refusal.stderr.strip()}")
        yield net
    finally:
        for name in [*(host.namespace for host in net.hosts), net.switch]:
            with suppress(subprocess.CalledProcessError):
                ip(f"netns delete {name}")
            shutil.rmtree(SETTINGS / name, ignore_errors=True)
