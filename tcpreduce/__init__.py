"""A float32 all-reduce over TCP. The protocol has no authentication and no encryption.

PYTEST_DONT_REWRITE: pytest would warn if a program had imported this before starting a session.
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
