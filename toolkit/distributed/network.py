"""This host's network interfaces, and the ones that gloo and NCCL take when they are not told."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

GLOO, NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
BLOCK = 32
"""Ranks in one gloo group. Each holds a connection to every other, and a sum passes through them one by one."""


def interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that is up, IPv4 first. Gloo and NCCL use an interface's first."""
    down: set[str] = set()
    with suppress(OSError):  # A sandbox may not say.
        down = {name for name, status in psutil.net_if_stats().items() if not status.isup}
    found = {
        name: [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        for name, entries in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses and name not in down}


def describe_interfaces() -> str:
    return ", ".join(f"{name} ({addresses[0]})" for name, addresses in interfaces().items())


def source_address(destination: str) -> str | None:
    """The address from which this host would talk to another. Nothing is sent."""
    with suppress(OSError):
        for family, kind, _, _, address in sorted(socket.getaddrinfo(destination, 1, type=socket.SOCK_DGRAM)):
            with suppress(OSError), socket.socket(family, kind) as route:
                route.connect(address)
                return route.getsockname()[0]
    return None


def interface_towards(destination: str) -> str | None:
    source = source_address(destination)
    return next((name for name, addresses in interfaces().items() if source in addresses), None)


def listen(address: str) -> socket.socket:
    """On any free port."""
    family, _, _, _, resolved = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(resolved, family=family)


def gloo_address() -> str | None:
    """Where gloo will listen. None if it was told an interface that this host lacks."""
    if given := os.environ.get(GLOO):
        first = given.split(",")[0]
        return interfaces().get(first, [None])[0]
    with suppress(OSError):
        for *_, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), listen(str(address[0])):
                return str(address[0])
    return "127.0.0.1"


def nccl_is_told() -> bool:
    """By the user or by the site."""
    users = os.environ.get("NCCL_CONF_FILE") or f"{os.environ.get('HOME', '')}/.nccl.conf"
    files = [Path(users), Path("/etc/nccl.conf")]
    lines = [line for file in files if os.access(file, os.R_OK) for line in file.read_bytes().splitlines()]
    return bool(os.environ.get(NCCL)) or any(line.startswith(f"{NCCL}=".encode()) for line in lines)


def nccl_address() -> str | None:
    """Where NCCL's ranks find each other if it is not told: InfiniBand, or else the first outward interface."""
    found = interfaces()
    names = [name for name in found if name.startswith("ib")]
    names += [name for name in found if not name.startswith(("docker", "lo", "virbr"))]
    return found[names[0]][0] if names else None
