"""Reassembles one direction of a TCP connection from segments that repeat or are out of order."""

import heapq

_SPAN = 2**32
# Python's memory for one held segment. Counting it bounds a flood of tiny segments too.
_OVERHEAD = 128


class Reassembly:
    def __init__(self, initial_sequence: int) -> None:
        self.initial_sequence = initial_sequence
        self.delivered = 0
        # The bytes of memory taken by segments that wait for an earlier one.
        self.held = 0
        # The other side's last acknowledgement number.
        self.acknowledged: int | None = None
        self._early: list[tuple[int, bytes]] = []
        self._end: int | None = None

    def add(self, sequence: int, payload: bytes) -> list[bytes]:
        """Add a segment, and return the pieces of the stream that are now available, in order."""
        offset = self._offset(sequence)
        if offset == self.delivered and not self._early:
            self.delivered += len(payload)
            return [payload]
        heapq.heappush(self._early, (offset, payload))
        self.held += len(payload) + _OVERHEAD
        pieces = []
        while self._early and self._early[0][0] <= self.delivered:
            offset, payload = heapq.heappop(self._early)
            self.held -= len(payload) + _OVERHEAD
            if new := payload[self.delivered - offset :]:
                pieces.append(new)
                self.delivered += len(new)
        return pieces

    def end_at(self, sequence: int) -> None:
        """Note a FIN, which may overtake the last bytes."""
        self._end = self._offset(sequence)

    def has_reached(self, sequence: int) -> bool:
        return self._offset(sequence) <= self.delivered

    def drop_held(self) -> None:
        self._early, self.held = [], 0

    @property
    def has_lost_bytes(self) -> bool:
        """True if a FIN or an acknowledgement shows that bytes were sent which the capture lacks.

        A gap that nobody has acknowledged may only be waiting for a retransmission.
        """
        if self._end is not None and self._end > self.delivered:
            return True
        # A FIN takes one sequence number, and may be all that the capture lacks.
        slack = 0 if self._early else 1
        acknowledged = 0 if self.acknowledged is None else self._offset(self.acknowledged)
        return acknowledged > self.delivered + slack

    def _offset(self, sequence: int) -> int:
        """Return a sequence number's offset in the stream. Numbers wrap, so take the nearest."""
        ahead = sequence - self.initial_sequence - 1 - self.delivered
        return self.delivered + (ahead + _SPAN // 2) % _SPAN - _SPAN // 2
