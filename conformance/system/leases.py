"""Leases TCP ports that no other test, xdist worker or run is using.

In this module, a port is always a TCP port, and never an implementation.
"""

import errno
import functools
import random
import socket
from collections.abc import Sequence
from pathlib import Path

from conformance.system import sock_diag
from conformance.system.processes import starting

_RANGE = range(10_000, 65_536)
_EPHEMERAL_SETTING = Path("/proc/sys/net/ipv4/ip_local_port_range")
# This range covers the defaults of both Linux and macOS.
_USUAL_EPHEMERAL = range(32_768, 65_536)
_FEWEST_PORTS = 1_000
_ATTEMPTS = 2_000
# Hypothesis reseeds the global generator, which would give every process the same ports.
_RANDOM = random.SystemRandom()


@functools.cache
def _ephemeral() -> range:
    """Return the ports that the kernel gives to outgoing connections."""
    try:
        first, last = map(int, _EPHEMERAL_SETTING.read_text().split())
    except (OSError, ValueError):
        return _USUAL_EPHEMERAL
    return range(first, last + 1)


@functools.cache
def _candidates() -> Sequence[int]:
    """Return the ports to lease: those outside the ephemeral range, if there are enough."""
    safe = sorted(set(_RANGE).difference(_ephemeral()))
    return safe if len(safe) >= _FEWEST_PORTS else _RANGE


class Lease:
    """A free TCP port, reserved by binding the UDP port of the same number.

    The kernel thus arbitrates between all processes and users, and frees the port however this
    process dies.
    """

    def __init__(self) -> None:
        for _ in range(_ATTEMPTS):
            self.port = _RANDOM.choice(_candidates())
            self._token = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
            try:
                self._token.bind(("127.0.0.1", self.port))
            except OSError as error:
                self.release()
                if error.errno != errno.EADDRINUSE:
                    raise
                continue
            # An implementation need not set SO_REUSEADDR, so TIME_WAIT counts as taken too.
            if not self._in_use(reuse=False):
                return
            self.release()
        raise OSError(f"found no free port from {_RANGE.start} to {_RANGE.stop - 1}")

    def has_listener(self) -> bool:
        # Prefer sock_diag to a trial bind. On Linux, a bind also fails on the TIME_WAIT of a socket
        # that did not set SO_REUSEADDR.
        if sock_diag.can_see_listeners():
            return sock_diag.is_listening(self.port)
        return self._in_use(reuse=True)

    def may_have_clashed(self) -> bool:
        """True if a socket other than a listener may have kept a coordinator from binding."""
        return self.port in _ephemeral() or self._in_use(reuse=False)

    def release(self) -> None:
        self._token.close()

    def _in_use(self, *, reuse: bool) -> bool:
        return any(
            _bind_error(host, self.port, reuse=reuse) == errno.EADDRINUSE
            for host in ("127.0.0.1", "::1")
        )


class Ports:
    """The TCP ports that one world has leased, and whether another program has used them."""

    def __init__(self) -> None:
        self.was_stolen = self.may_have_clashed = False
        self._leases: list[Lease] = []

    @property
    def current(self) -> int:
        if not self._leases:
            self.lease_another()
        return self._leases[-1].port

    def lease_another(self) -> None:
        self._leases.append(Lease())

    def have_listener(self) -> bool:
        return any(lease.has_listener() for lease in self._leases)

    def check_for_stolen_ports(self, *, join_failed: bool) -> None:
        """Record whether another program has taken a leased port.

        Call this only after the world's own processes and sockets have stopped listening.
        """
        self.was_stolen |= self.have_listener()
        if join_failed and self._leases:
            self.may_have_clashed |= self._leases[-1].may_have_clashed()

    def release(self) -> None:
        while self._leases:
            self._leases.pop().release()


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def is_local(host: str) -> bool:
    """True if `host` is an address of this machine."""
    return _bind_error(host, 0, reuse=False) is None


def is_listened_on(host: str, port: int) -> bool:
    return _bind_error(host, port, reuse=True) == errno.EADDRINUSE


def _bind_error(host: str, port: int, *, reuse: bool) -> int | None:
    """Try to bind the address. Return the errno, or None on success."""
    try:
        # The lock keeps a starting child from inheriting the probe, and so holding the port.
        with starting, socket.socket(family_of(host)) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
            probe.bind((host, port))
    except OSError as error:
        return error.errno
    return None
