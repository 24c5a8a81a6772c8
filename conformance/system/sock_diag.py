"""Asks Linux about another process's loopback socket, without touching that socket.

A case can then wait until the port under test listens, or has read some bytes, instead of pausing
for a fixed time. On other systems there is no answer, and callers fall back to a pause.
"""

import functools
import socket
import struct
import sys

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_ANY = 0xFFFFFFFF
_STATE_OFFSET = 17
_RECEIVE_QUEUE_OFFSET = 72
_LISTEN = 10

Endpoint = tuple[str, int]


def unread_bytes(connection: socket.socket) -> int | None:
    """Return the bytes in the other end's receive queue, or None if that cannot be seen."""
    if connection.family != socket.AF_INET:
        return None
    try:
        found = _look_up(connection.getpeername(), connection.getsockname())
    except OSError:
        return None
    return found[1] if found and found[0] != _LISTEN else None


def is_listening(port: int) -> bool:
    """True if a connect to this port on 127.0.0.1 is known to find a listener."""
    return _look_up(("127.0.0.1", port), ("0.0.0.0", 0)) is not None


@functools.cache
def can_see_listeners() -> bool:
    """True if `is_listening` works here. Without the kernel module, it always returns False."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return is_listening(listener.getsockname()[1])


def _look_up(local: Endpoint, remote: Endpoint) -> tuple[int, int] | None:
    """Return the state and the receive queue's size of one TCP socket, from sock_diag(7)."""
    if sys.platform != "linux":
        return None
    addresses = socket.inet_aton(local[0]), socket.inet_aton(remote[0])
    query = (
        struct.pack("=BBxxI", socket.AF_INET, socket.IPPROTO_TCP, _ANY)
        + struct.pack("!HH16s16s", local[1], remote[1], *addresses)
        + struct.pack("=III", 0, _ANY, _ANY)
    )
    header = struct.pack("=IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, 1, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as netlink:
            netlink.send(header + query)
            answer = netlink.recv(4096, socket.MSG_DONTWAIT)
    except OSError:
        return None
    if struct.unpack_from("=H", answer, 4)[0] != _SOCK_DIAG_BY_FAMILY:
        return None
    return answer[_STATE_OFFSET], struct.unpack_from("=I", answer, _RECEIVE_QUEUE_OFFSET)[0]
