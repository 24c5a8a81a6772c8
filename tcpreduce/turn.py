"""Keeps the frames of different threads from interleaving."""

import threading

from tcpreduce.deadline import TICK, Deadline
from tcpreduce.errors import TransportError


class Turn:
    """A lock on one direction of a connection."""

    def __init__(self, peer: str) -> None:
        self._peer = peer
        # The lock is reentrant, so that a thread that would wait for itself gets an error at once.
        self._lock = threading.RLock()
        self._is_taken = False

    def take(self, deadline: Deadline) -> None:
        while not self._lock.acquire(True, TICK):
            deadline.check(self._peer)
        if self._is_taken:
            raise TransportError(f"this thread has interrupted its own call on {self._peer}")
        self._is_taken = True

    def give_up(self) -> None:
        self._is_taken = False
        self._lock.release()
