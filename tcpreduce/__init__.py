"""A float32 all-reduce over TCP. The protocol has no authentication and no encryption.

Processes that sum together form a world, and each has a rank. Rank 0, the coordinator, listens, and
the other ranks, the workers, connect to it. An array travels as one frame: its length, then its
values. One all-reduce is a round. Start with `TcpTransport`.

PYTEST_DONT_REWRITE: without this marker, pytest warns if a program imports this package before it
starts a session.
"""

from tcpreduce.aggregator import TcpAllReduceAggregator
from tcpreduce.errors import (
    FrameTooLargeError,
    LengthMismatchError,
    PeerClosedError,
    PeerIndexError,
    RankError,
    TransportError,
    TransportTimeoutError,
)
from tcpreduce.transport import NodeRole, TcpTransport, loopback_pair

__all__ = [
    "FrameTooLargeError",
    "LengthMismatchError",
    "NodeRole",
    "PeerClosedError",
    "PeerIndexError",
    "RankError",
    "TcpAllReduceAggregator",
    "TcpTransport",
    "TransportError",
    "TransportTimeoutError",
    "loopback_pair",
]
