"""Checking that all ranks have the same gradients, since a round carries only their total length.

Rank 0 broadcasts its layout as text, one line for each gradient. Each worker answers `ok` or how
its own differs, and rank 0 sends them all the first difference, or `ok`.

No other call fits these frames. A worker starts with an empty one, so nothing is added to a sum;
and it goes on with one that is not empty, where a broadcast has its barrier.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from tcpreduce import broadcast
from tcpreduce.connection import Connection
from tcpreduce.deadline import Deadline
from tcpreduce.errors import TransportError
from tcpreduce.wire import ELEMENT, ELEMENT_SIZE, MAX_COUNT, Floats, payload_of

_FIRST_LINE = "layout"
# To release 0.2.0 the second line is a gradient that it lacks, so its error quotes these words.
_WORLD_SIZE = "tcpreduce 0.3 or later, and a world of "
_SAME = "ok"
_MAX_LISTED_IN_MESSAGE = 3
_MAX_REMEMBERED = 64


class Layout(NamedTuple):
    labels: tuple[object, ...]
    shapes: list[tuple[int, ...]]

    @classmethod
    def of(cls, labels: Sequence[object], arrays: Sequence[Floats]) -> Self:
        return cls(tuple(labels), [array.shape for array in arrays])

    def lines(self) -> list[str]:
        pairs = zip(self.labels, self.shapes, strict=True)
        return [f"{_plain(label)!r} of shape {shape}" for label, shape in pairs]


class Agreement:
    """The layouts on which all ranks have agreed: the latest one for each total length.

    Every rank has the same record. So two ranks that both find their layouts in it either have
    the same one, or meet a length mismatch.
    """

    def __init__(self, peers: Sequence[Connection], rank: int, world_size: int | None) -> None:
        self._peers = peers
        self._rank = rank
        self._world_size = world_size
        self._by_count: dict[int, Layout] = {}
        self.has_begun = False

    def check(self, layout: Layout, deadline: Deadline) -> None:
        """Raise on every rank unless all bring the same layout and world size."""
        exchange = self._as_worker if self._rank else self._as_coordinator
        verdict = exchange(layout.lines(), deadline)
        if verdict != _SAME:
            raise TransportError(verdict)
        if len(self._by_count) >= _MAX_REMEMBERED:
            self._by_count.clear()
        self._by_count[sum(map(math.prod, layout.shapes))] = layout
        self.has_begun = True

    def check_if_new(self, layout: Layout, deadline: Deadline) -> None:
        if layout not in self._by_count.values():
            self.check(layout, deadline)

    def _as_coordinator(self, lines: list[str], deadline: Deadline) -> str:
        text = "\n".join([_FIRST_LINE, f"{_WORLD_SIZE}{self._world_size}", *lines])
        broadcast.send_on_request(self._peers, _to_frame(text), deadline)
        answers = [_read_text(peer, deadline) or _absent(peer.rank) for peer in self._peers]
        verdict = next((answer for answer in answers if answer != _SAME), _SAME)
        for worker in self._peers:
            worker.send_frame(_to_frame(verdict), deadline)
        return verdict

    def _as_worker(self, lines: list[str], deadline: Deadline) -> str:
        coordinator = self._peers[0]
        broadcast.request(coordinator, deadline)
        first, *theirs = _read_text(coordinator, deadline).split("\n")
        if first != _FIRST_LINE:
            raise TransportError(_absent(0))
        answer = self._answer(theirs, lines)
        coordinator.send_frame(_to_frame(answer), deadline)
        verdict = _read_text(coordinator, deadline) or _absent(0)
        return answer if verdict == _SAME else verdict

    def _answer(self, theirs: list[str], own: list[str]) -> str:
        if not theirs or not theirs[0].startswith(_WORLD_SIZE):
            return f"rank {self._rank} needs tcpreduce 0.3 or later at rank 0 to check a layout"
        size = theirs[0].removeprefix(_WORLD_SIZE)
        if self._world_size is not None and size != str(self._world_size):
            return (
                f"ranks 0 and {self._rank} disagree on the world size: it is {size}, "
                f"but rank {self._rank} was told {self._world_size}"
            )
        # Compared as text, since the repr of a key may have several lines.
        ours = "\n".join(own)
        coordinators = "\n".join(theirs[1:])
        return _SAME if ours == coordinators else _difference(coordinators, ours, self._rank)


def _absent(rank: int) -> str:
    return (
        f"rank {rank} is not checking a layout; every rank must call check_layout together, "
        "and change its gradients at the same step"
    )


def _plain(key: object) -> object:
    """A numpy scalar equals Python's own, but has another repr."""
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    return key.item() if isinstance(key, np.generic) else key


def _difference(coordinators: str, workers: str, rank: int) -> str:
    clauses = []
    for owner, own, other in ((0, coordinators, workers), (rank, workers, coordinators)):
        shared = set(other.split("\n"))
        if extra := [line for line in own.split("\n") if line and line not in shared]:
            listed = ", ".join(extra[:_MAX_LISTED_IN_MESSAGE])
            more = len(extra) - _MAX_LISTED_IN_MESSAGE
            clauses.append(f"only rank {owner} has {listed}" + f" and {more} more" * (more > 0))
    details = "; ".join(clauses) or "they are in another order"
    return f"ranks 0 and {rank} disagree on their gradients: {details}"


def _to_frame(text: str) -> Floats:
    data = text.encode()
    return np.frombuffer(data + bytes(-len(data) % ELEMENT_SIZE), ELEMENT)


def _read_text(peer: Connection, deadline: Deadline) -> str:
    # `max_elements` is sized for the gradients, whose names may take more room than they do.
    values = peer.recv_frame(MAX_COUNT, deadline).astype(ELEMENT, copy=False)
    return bytes(payload_of(values)).rstrip(b"\0").decode(errors="replace")
