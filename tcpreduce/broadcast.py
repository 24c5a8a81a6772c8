"""Sends one frame from the coordinator to every worker.

Each worker first requests the frame by sending an empty one. So if some rank has called an
all-reduce by mistake, the result is a length mismatch, and no rank takes the broadcast for a sum.
"""

from collections.abc import Sequence

import numpy as np

from tcpreduce.connection import FRAME_START, Connection, write_to_all
from tcpreduce.deadline import Deadline
from tcpreduce.errors import LengthMismatchError
from tcpreduce.watch import Watch
from tcpreduce.wire import ELEMENT, WORD_SIZE, Floats, encode_word, payload_of

_REQUEST = encode_word(0)


def send_on_request(workers: Sequence[Connection], values: Floats, deadline: Deadline) -> None:
    """Wait until every worker has asked, and then send them all the values."""
    Watch(workers).start_round(0, values.size, deadline)
    for worker in workers:
        worker.read_matching(memoryview(bytearray(WORD_SIZE)), _REQUEST, deadline)
    write_to_all(workers, memoryview(encode_word(values.size)), FRAME_START, deadline)
    write_to_all(workers, payload_of(np.ascontiguousarray(values, ELEMENT).ravel()), 0, deadline)
    deadline.on_tick = None


def request(coordinator: Connection, deadline: Deadline) -> None:
    coordinator.write(_REQUEST, deadline)


def receive_into(coordinator: Connection, values: Floats, deadline: Deadline) -> None:
    """Read the requested frame into `values`, which must be contiguous and little-endian."""
    count = coordinator.read_count(deadline)
    if count != values.size:
        raise LengthMismatchError(
            f"broadcast length mismatch: expected {values.size}, got {count} from {coordinator}"
        )
    coordinator.read(payload_of(values.ravel()), deadline)
