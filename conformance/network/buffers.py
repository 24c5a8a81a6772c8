"""Shrinks a connection's buffers, so that a shorter frame is enough to block the port's write."""

import socket
from contextlib import suppress

_ETHERNET_SEGMENT = 1460
_RECEIVE_BUFFER = 2**15
# A frame of this many elements overfills the small buffers. Linux lets a send buffer grow to as
# many as 900 segments, depending on what it has learnt of the route.
BEYOND_SMALL_BUFFERS = 540_001


def keep_buffers_small(unconnected: socket.socket) -> None:
    unconnected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER)
    # The other side's send buffer follows the segment size, which is 64 KiB on loopback.
    with suppress(OSError):
        unconnected.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _ETHERNET_SEGMENT)
