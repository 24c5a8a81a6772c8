"""Checking that all ranks have the same gradients, since a round carries only their total length.

Rank 0 broadcasts its layout as text, one line for each gradient. Each worker answers with how its
own differs, and rank 0 sends them all the first such answer. An empty frame means no difference.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from tcpreduce import broadcast
from tcpreduce.connection import Connection
from tcpreduce.deadline import Deadline
from tcpreduce.errors import TransportError
from tcpreduce.wire import ELEMENT, ELEMENT_SIZE, MAX_COUNT, Floats, payload_of

_FIRST_LINE = "layout"
_MAX_LISTED_IN_MESSAGE = 3


def describe(gradients: Iterable[tuple[object, Floats]]) -> str:
    lines = [f"{_plain(key)!r} of shape {array.shape}" for key, array in gradients]
    return "\n".join([_FIRST_LINE, *lines])


def check_as_coordinator(workers: Sequence[Connection], layout: str, deadline: Deadline) -> None:
    broadcast.send_on_request(workers, _to_frame(layout), deadline)
    answers = [_read_text(worker, deadline) for worker in workers]
    difference = next(filter(None, answers), "")
    verdict = _to_frame(difference)
    for worker in workers:
        worker.send_frame(verdict, deadline)
    if difference:
        raise TransportError(difference)


def check_as_worker(coordinator: Connection, rank: int, layout: str, deadline: Deadline) -> None:
    broadcast.request(coordinator, deadline)
    theirs = _read_text(coordinator, deadline)
    if theirs.partition("\n")[0] != _FIRST_LINE:
        raise TransportError("rank 0 sent no layout; every rank must call check_layout together")
    answer = "" if layout == theirs else _difference(theirs, layout, rank)
    coordinator.send_frame(_to_frame(answer), deadline)
    if difference := _read_text(coordinator, deadline) or answer:
        raise TransportError(difference)


def _plain(key: object) -> object:
    """A numpy scalar equals Python's own, but has another repr."""
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    return key.item() if isinstance(key, np.generic) else key


def _difference(coordinators: str, workers: str, rank: int) -> str:
    clauses = []
    for owner, own, other in ((0, coordinators, workers), (rank, workers, coordinators)):
        shared = set(other.split("\n"))
        if extra := [line for line in own.split("\n") if line not in shared]:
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
