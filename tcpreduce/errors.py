"""The public errors. Each holds only its message, so all can be pickled."""


class TransportError(Exception):
    """The base of every failure to join, send, receive or reduce."""


class RankError(TransportError):
    """A rank or world size is out of range, or two workers claim one rank."""


class PeerIndexError(TransportError):
    """`send` or `recv` was given an index that names no peer."""


class LengthMismatchError(TransportError):
    """Two ranks passed arrays of different lengths to an all-reduce or a broadcast."""


class FrameTooLargeError(TransportError):
    """An array or an incoming frame has more than `max_elements` elements."""


class PeerClosedError(TransportError):
    """The connection to a peer ended or broke."""


class TransportTimeoutError(TransportError, TimeoutError):
    """A join or a call reached its deadline."""
