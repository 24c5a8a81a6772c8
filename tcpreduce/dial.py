"""A worker's side of joining: connect, retrying until the coordinator listens, and announce."""

import errno
import socket
import time

from tcpreduce import sockets
from tcpreduce.address import Endpoint, resolve_in_time
from tcpreduce.connection import Connection
from tcpreduce.deadline import Deadline
from tcpreduce.errors import TransportError, TransportTimeoutError
from tcpreduce.wire import encode_word

_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.25
# An endpoint that drops packets must leave time for the name's other endpoints.
_LONGEST_ATTEMPT = 5.0
_NOT_UP_YET = {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH}


def reach_coordinator(address: str, rank: int, deadline: Deadline) -> Connection:
    failure = f"worker rank {rank} failed to connect to {address}"
    try:
        return Connection(_keep_trying(address, rank, deadline), rank=0)
    except TransportTimeoutError as error:
        raise TransportTimeoutError(f"{failure}: {error}") from None
    except (OSError, ValueError) as error:
        raise TransportError(f"{failure}: {error}") from error


def _keep_trying(address: str, rank: int, deadline: Deadline) -> socket.socket:
    pause = _FIRST_PAUSE
    while True:
        # Resolve the name each time, since it may still point to an earlier coordinator.
        endpoints = resolve_in_time(address, deadline)
        errors = []
        for endpoint in endpoints:
            patience = min(deadline.remaining() / len(endpoints), _LONGEST_ATTEMPT)
            try:
                return _announce(endpoint, rank, max(patience, _FIRST_PAUSE))
            except OSError as error:
                errors.append(error)
        cause = next(filter(_is_temporary, errors), None)
        if cause is None:
            raise errors[0]
        time.sleep(max(0, min(pause, deadline.remaining())))
        deadline.check(f"rank 0 to listen on {address} ({cause})")
        pause = min(pause * 1.5, _LONGEST_PAUSE)


def _is_temporary(error: OSError) -> bool:
    return isinstance(error, ConnectionError | TimeoutError) or error.errno in _NOT_UP_YET


def _announce(endpoint: Endpoint, rank: int, timeout: float) -> socket.socket:
    sock = sockets.open_socket(endpoint.family)
    try:
        sock.settimeout(timeout)
        sock.connect(endpoint.sockaddr)
        if _is_own_peer(sock):
            # With nobody listening, the kernel may pick the target port as the source too.
            # A reset frees that port for the coordinator at once.
            sockets.reset_on_close(sock, True)
            raise ConnectionRefusedError("the socket connected to itself")
        sockets.configure_stream(sock)
        sock.sendall(encode_word(rank), sockets.SEND_FLAGS)
    except BaseException:
        sock.close()
        raise
    return sock


def _is_own_peer(sock: socket.socket) -> bool:
    try:
        return bool(sock.getsockname() == sock.getpeername())
    except OSError:
        return False  # The connection was reset, which the first write will report.
