"""Parses `HOST:PORT` strings, and resolves them to socket addresses."""

import socket
import time
from typing import Any, NamedTuple

from tcpreduce.deadline import Deadline, log

_LOOKUP_PAUSE = 0.2


class Endpoint(NamedTuple):
    family: socket.AddressFamily
    sockaddr: tuple[Any, ...]


def parse_address(address: str) -> tuple[str, int]:
    """Split `HOST:PORT` or `[IPV6]:PORT`. Raise ValueError for anything else."""
    if not isinstance(address, str):
        raise TypeError(f"an address is a string such as '127.0.0.1:29500', got {address!r}")
    host, colon, port = address.rpartition(":")
    if not colon or address.endswith("]"):
        raise ValueError("the address has no port; write HOST:PORT")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        raise ValueError(f"the port must be a number up to 65535, got {port!r}")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
    elif ":" in host:
        raise ValueError("write HOST:PORT, with an IPv6 host in brackets: [::1]:29500")
    if not host:
        # The socket API would take an empty host to mean every interface.
        raise ValueError("the address has no host; write HOST:PORT")
    if not host.isprintable() or any(character in " []/" for character in host):
        raise ValueError(f"{host!r} is not a host name or an IP address")
    return host, int(port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(address: str) -> list[Endpoint]:
    """Return every endpoint that an address names. Raise ValueError or OSError if none."""
    host, port = parse_address(address)
    if port == 0:
        raise ValueError("port 0 would be a random port, which the other ranks cannot know")
    if host.lower() == "localhost":
        # Hosts files map localhost to either family, so the peer may be using either.
        return [
            Endpoint(socket.AF_INET, ("127.0.0.1", port)),
            Endpoint(socket.AF_INET6, ("::1", port)),
        ]
    # Given text, getaddrinfo first imports the IDNA codec, which takes longer than a join.
    name = host.encode() if host.isascii() else host
    found = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(Endpoint(family, sockaddr) for family, *_, sockaddr in found))


def resolve_in_time(address: str, deadline: Deadline) -> list[Endpoint]:
    """Resolve an address, and retry an unknown host name until the deadline.

    A cluster may publish a name only after its jobs have started.
    """
    has_warned = False
    while True:
        try:
            return resolve(address)
        except socket.gaierror as error:
            host, _ = parse_address(address)
            if ":" in host or host.replace(".", "").isdigit():
                raise  # Waiting cannot fix a mistyped IP address.
            if not has_warned:
                log.warning("cannot resolve %s (%s); retrying", host, error)
                has_warned = True
            time.sleep(max(0, min(_LOOKUP_PAUSE, deadline.remaining())))
            deadline.check(f"the name {host} to resolve ({error})")
