"""Waits and reads in one system call, which speeds up a small round on shared cores.

This calls libc's `recv`. Python's `recv` retries after every signal, which restarts the timeout.
"""

import contextlib
import ctypes
import errno
import os
import socket
import struct
import sys

from tcpreduce.buffers import FrameBuffer
from tcpreduce.deadline import TICK_MS

_recv = ctypes.CDLL(None, use_errno=True).recv
_recv.restype = ctypes.c_ssize_t


def allow(sock: socket.socket) -> None:
    """Make `sock` blocking, with a read timeout of one tick.

    From then on, a system call on `sock` that must not wait needs MSG_DONTWAIT.
    """
    # On macOS the socket stays non-blocking, because a write there ignores MSG_DONTWAIT.
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            tick = struct.pack("ll", 0, TICK_MS * 1000)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, tick)
            os.set_blocking(sock.fileno(), True)


def read_into(sock: socket.socket, frame: FrameBuffer) -> int:
    """Read into `frame`, and return the size: 0 after a tick, a signal or the stream's end."""
    size: int = _recv(sock.fileno(), frame.c_address, frame.c_size, 0)
    if size >= 0:
        return size
    if (code := ctypes.get_errno()) in (errno.EAGAIN, errno.EINTR):
        return 0
    raise OSError(code, os.strerror(code))
