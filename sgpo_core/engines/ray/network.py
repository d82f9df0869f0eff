"""Finds this host's addresses, and whether another host still answers."""

import os
import socket
from time import monotonic

import psutil

LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS, _SILENCE_SECONDS = 4, 25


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


def silence_at(place: str) -> OSError | None:
    """Why nothing takes a connection at HOST:PORT, if nothing does."""
    host, _, port = place.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        return error
    return None


class Watch:
    """Notices within half a minute that a host is gone. A pulled wire closes no connection, and Ray waits longer."""

    def __init__(self, place: str) -> None:
        self._place, self._heard = place, monotonic()

    def loss(self, patient: bool = True) -> str | None:
        cause = silence_at(self._place)
        if cause is None:
            self._heard = monotonic()
        elif isinstance(cause, ConnectionRefusedError):
            return "its processes have ended"
        elif not patient or monotonic() - self._heard > _SILENCE_SECONDS:
            return "it has gone silent"
        return None
