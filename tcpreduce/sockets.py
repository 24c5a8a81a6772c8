"""Socket options and queries, with their differences between Linux and macOS."""

import contextlib
import fcntl
import os
import select
import socket
import struct
import sys
import termios
import weakref

# Python ignores SIGPIPE, but a program may have restored it.
SEND_FLAGS = int(socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0))
# macOS refuses a read or write of 2 GiB or more.
MAX_TRANSFER = 2**30
_DARWIN_SO_NOSIGPIPE = 0x1022
_DARWIN_SO_NWRITE = 0x1024
# Linux flags the end of a stream with POLLRDHUP, macOS with POLLHUP.
ENDED = getattr(select, "POLLRDHUP", 0) | select.POLLHUP | select.POLLERR

_closed_on_fork: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_from_children(sock: socket.socket) -> socket.socket:
    """Have forked children close their copy of `sock`, and return `sock`.

    An open copy would hide this process's death from its peers.
    """
    _closed_on_fork.add(sock)
    return sock


def _close_inherited() -> None:
    for sock in list(_closed_on_fork):
        sock.close()


os.register_at_fork(after_in_child=_close_inherited)


def open_socket(family: socket.AddressFamily) -> socket.socket:
    return keep_from_children(socket.socket(family, socket.SOCK_STREAM))


def configure_stream(sock: socket.socket) -> None:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "darwin":
        sock.setsockopt(socket.SOL_SOCKET, _DARWIN_SO_NOSIGPIPE, 1)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            # Within one host there is no congestion, and a default of BBR would only add delay.
            if sock.getpeername()[0] == sock.getsockname()[0]:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def reset_on_close(sock: socket.socket, enabled: bool) -> None:
    """Choose whether closing, or dying, drops unsent bytes and resets the connection."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", enabled, 0))


def poller_for(sock: socket.socket, events: int) -> "select.poll":
    # Unlike select, poll takes descriptors above 1023. Unlike epoll, it needs none of its own.
    poller = select.poll()
    poller.register(sock, events)
    return poller


def has_ended(sock: socket.socket) -> bool:
    """True if the peer will send no more, even if some of what it sent is still unread."""
    return any(events & ENDED for _, events in poller_for(sock, select.POLLIN | ENDED).poll(0))


def unread_bytes(sock: socket.socket) -> int:
    return int.from_bytes(fcntl.ioctl(sock, termios.FIONREAD, bytes(4)), sys.byteorder)


def has_undelivered_bytes(sock: socket.socket) -> bool:
    if sys.platform == "darwin":
        return sock.getsockopt(socket.SOL_SOCKET, _DARWIN_SO_NWRITE) > 0
    # Linux counts the end of the stream as one byte.
    return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder) > 1


def raise_pending_error(sock: socket.socket) -> None:
    if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))
