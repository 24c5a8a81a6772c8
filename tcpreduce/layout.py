"""Checks that all ranks have the same gradients, since a round carries only their total length.

A layout is the labels and shapes of a rank's gradients. Rank 0 broadcasts its layout as text, one
line for each gradient. Each worker answers `ok`, or says how its own layout differs. Rank 0 then
sends every worker the first difference, or `ok`.

These frames cannot be mistaken for those of another call. A worker's first frame is empty, so it
adds nothing to a sum. Its second frame is not empty, whereas in a broadcast it would be.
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
# The second line names a version for the sake of release 0.2.0. That release mistakes the line for
# an unknown gradient and quotes it in its error, and so tells the user to upgrade.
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
    """Runs layout checks, and remembers the latest agreed layout for each total length.

    Every rank remembers the same layouts. So if two ranks both skip the check, either their layouts
    are equal, or their lengths differ and the round fails.
    """

    def __init__(self, peers: Sequence[Connection], rank: int, world_size: int | None) -> None:
        self._peers = peers
        self._rank = rank
        self._world_size = world_size
        self._by_count: dict[int, Layout] = {}
        # True once a check has passed. From then on, a round with a new layout repeats the check.
        self.has_begun = False

    def check(self, layout: Layout, deadline: Deadline) -> None:
        """Raise on every rank unless all ranks have the same layout and world size."""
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
        answers = [_read_text(peer, deadline) or _not_checking(peer.rank) for peer in self._peers]
        verdict = next((answer for answer in answers if answer != _SAME), _SAME)
        for worker in self._peers:
            worker.send_frame(_to_frame(verdict), deadline)
        return verdict

    def _as_worker(self, lines: list[str], deadline: Deadline) -> str:
        coordinator = self._peers[0]
        broadcast.request(coordinator, deadline)
        first, *their_lines = _read_text(coordinator, deadline).split("\n")
        if first != _FIRST_LINE:
            raise TransportError(_not_checking(0))
        answer = self._answer(their_lines, lines)
        coordinator.send_frame(_to_frame(answer), deadline)
        verdict = _read_text(coordinator, deadline) or _not_checking(0)
        return answer if verdict == _SAME else verdict

    def _answer(self, their_lines: list[str], own: list[str]) -> str:
        """Return `ok`, or how this worker's layout differs from the coordinator's."""
        if not their_lines or not their_lines[0].startswith(_WORLD_SIZE):
            return f"rank {self._rank} needs tcpreduce 0.3 or later at rank 0 to check a layout"
        size = their_lines[0].removeprefix(_WORLD_SIZE)
        if self._world_size is not None and size != str(self._world_size):
            return (
                f"ranks 0 and {self._rank} disagree on the world size: it is {size}, "
                f"but rank {self._rank} was told {self._world_size}"
            )
        # Compare whole texts, since the repr of a key may have several lines.
        own_text = "\n".join(own)
        coordinator_text = "\n".join(their_lines[1:])
        return (
            _SAME
            if own_text == coordinator_text
            else _difference(coordinator_text, own_text, self._rank)
        )


def _not_checking(rank: int) -> str:
    return (
        f"rank {rank} is not checking a layout; every rank must call check_layout together, "
        "and change its gradients at the same step"
    )


def _plain(key: object) -> object:
    """Convert the numpy scalars in a key to Python's, which are equal but have another repr."""
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    return key.item() if isinstance(key, np.generic) else key


def _difference(coordinator_text: str, worker_text: str, rank: int) -> str:
    clauses = []
    for owner, own, other in (
        (0, coordinator_text, worker_text),
        (rank, worker_text, coordinator_text),
    ):
        shared = set(other.split("\n"))
        if extra := [line for line in own.split("\n") if line and line not in shared]:
            listed = ", ".join(extra[:_MAX_LISTED_IN_MESSAGE])
            if len(extra) > _MAX_LISTED_IN_MESSAGE:
                listed += f" and {len(extra) - _MAX_LISTED_IN_MESSAGE} more"
            clauses.append(f"only rank {owner} has {listed}")
    details = "; ".join(clauses) or "they are in another order"
    return f"ranks 0 and {rank} disagree on their gradients: {details}"


def _to_frame(text: str) -> Floats:
    data = text.encode()
    return np.frombuffer(data + bytes(-len(data) % ELEMENT_SIZE), ELEMENT)


def _read_text(peer: Connection, deadline: Deadline) -> str:
    # `max_elements` does not apply, since the gradients' names may be longer than their values.
    values = peer.recv_frame(MAX_COUNT, deadline).astype(ELEMENT, copy=False)
    return bytes(payload_of(values)).rstrip(b"\0").decode(errors="replace")
