"""Finds this host's addresses."""

import os
import socket

import psutil

LOOPBACK = "127.0.0.1"


def address_towards(host: str) -> str:
    """The address at which `host` sees this one. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])


def interface_of(address: str) -> str:
    address = LOOPBACK if address.startswith("127.") else address
    return next(name for name, own in psutil.net_if_addrs().items() if any(each.address == address for each in own))


def reaches_other_hosts(address: str, nodes: int) -> bool:
    """Whether NCCL could be reached at this address. The ranks of one node stay on loopback unless told otherwise."""
    return not address.startswith("127.") and (nodes > 1 or "NCCL_SOCKET_IFNAME" in os.environ)


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as probe:
        return int(probe.getsockname()[1])
