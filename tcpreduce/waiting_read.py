"""Waiting and reading in one system call, which speeds up a small round on shared cores.

The call is libc's. Python's own `recv` starts again after every signal, and so would its timeout.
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
    """Let a read wait for one tick. A call that must not wait then needs MSG_DONTWAIT."""
    if sys.platform == "linux":  # macOS ignores that flag in a write
        with contextlib.suppress(OSError):
            tick = struct.pack("ll", 0, TICK_MS * 1000)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, tick)
            os.set_blocking(sock.fileno(), True)


def read_into(sock: socket.socket, frame: FrameBuffer) -> int:
    """Return the size read: 0 after a tick, after a signal, or at the end of the stream."""
    size: int = _recv(sock.fileno(), frame.c_address, frame.c_size, 0)
    if size >= 0:
        return size
    if (code := ctypes.get_errno()) in (errno.EAGAIN, errno.EINTR):
        return 0
    raise OSError(code, os.strerror(code))
