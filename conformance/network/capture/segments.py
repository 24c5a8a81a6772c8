"""Defines flows and TCP segments, and has the fast path that parses an ordinary packet."""

import ipaddress
import struct

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10

# A flow is one direction of a connection: the source address, destination address, source port and
# destination port, as on the wire.
Flow = bytes
# The flow, the sequence number, the acknowledgement number, the flags, the payload, and how many
# bytes the capture cut off the payload. A plain tuple is quickest, and there are millions.
Segment = tuple[Flow, int, int, int, bytes, int]

_IPV4 = struct.Struct("!BxH2xHxB2x12sIIBB6x")
_IPV6 = struct.Struct("!B3xHBx36sIIBB6x")
_PLAIN_IPV4 = 0x45
_FRAGMENT_BITS = 0x3FFF
_IPV4_HEADER, _IPV6_HEADER, _TCP_HEADER = 20, 40, 20
_TCP = 6
_ETHER_TYPES = (b"\x08\x00", b"\x86\xdd")

ETHERNET = 1
# Maps a link type's number to the size of its header, and to the offset of the EtherType in that
# header, if it has one.
LINKS: dict[int, tuple[int, int | None]] = {
    ETHERNET: (14, 12),
    # Linux cooked, versions 1 and 2.
    113: (16, 14),
    276: (20, 0),
    # BSD loopback.
    **dict.fromkeys((0, 108), (4, None)),
    # Raw IP.
    **dict.fromkeys((12, 14, 101, 228, 229), (0, None)),
}


def plain_segment(link: int, data: bytes) -> Segment | None:
    """Return the segment of an uncut packet with no tag, IP option or tunnel.

    Return None for any other packet, which `Layers` must then read.
    """
    if link not in LINKS:
        return None
    start, type_at = LINKS[link]
    size = len(data) - start
    if size < _IPV4.size or not (type_at is None or data[type_at : type_at + 2] in _ETHER_TYPES):
        return None
    if data[start] == _PLAIN_IPV4:
        _, length, fragment, protocol, flow, seq, ack, words, flags = _IPV4.unpack_from(data, start)
        header = _IPV4_HEADER
    elif data[start] >> 4 == 6 and size >= _IPV6.size:
        _, length, protocol, flow, seq, ack, words, flags = _IPV6.unpack_from(data, start)
        length, header, fragment = _IPV6_HEADER + length, _IPV6_HEADER, 0
    else:
        return None
    first = header + 4 * (words >> 4)
    if protocol != _TCP or fragment & _FRAGMENT_BITS or not header + _TCP_HEADER <= first <= length:
        return None
    if length > size:
        return None
    return flow, seq, ack, flags, data[start + first : start + length], 0


def reverse(flow: Flow) -> Flow:
    width = (len(flow) - 4) // 2
    return flow[width:-4] + flow[:width] + flow[-2:] + flow[-4:-2]


def ports_of(flow: Flow) -> tuple[int, int]:
    return int.from_bytes(flow[-4:-2], "big"), int.from_bytes(flow[-2:], "big")


def source_of(flow: Flow) -> str:
    host = ipaddress.ip_address(flow[: (len(flow) - 4) // 2])
    port = ports_of(flow)[0]
    return f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}"
