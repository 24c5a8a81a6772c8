"""Finds the TCP segment in any packet: behind tags, options and tunnels, or in IP fragments."""

import struct

from conformance.network.capture.reassembly import Reassembly
from conformance.network.capture.segments import ETHERNET, LINKS, Segment

# EtherTypes.
_IP = (0x0800, 0x86DD)
_VLAN_TAGS = (0x8100, 0x88A8, 0x9100, 0x9200)
_MPLS, _PPPOE, _BRIDGED = 0x8847, 0x8864, 0x6558
# GRE's types for a switch's mirror port (ERSPAN), each with the size of the header that follows.
_MIRRORS = {0x88BE: 8, 0x22EB: 12}
# IP protocols.
_TCP, _UDP, _FRAGMENT, _GRE, _ESP, _AUTHENTICATION = 6, 17, 44, 47, 50, 51
_IP_IN_IP = (4, 41)
_IPV6_EXTENSIONS = (0, 43, 60)
# UDP ports.
_VXLAN = (4789, 8472)
_GENEVE = 6081
_ENCRYPTED = {4500: "IPsec", 51820: "WireGuard", 41641: "WireGuard", 1194: "OpenVPN"}

_TCP_HEADER = struct.Struct("!4sIIBB6x")
_MOST_DATAGRAMS = 256
_MOST_HELD_BYTES = 2**18
_MOST_IP_HEADERS = 8


class _Datagram:
    """An IP datagram whose fragments are being put together."""

    def __init__(self) -> None:
        self.stream = Reassembly(-1)
        self.pieces: list[bytes] = []
        self.size: int | None = None


class Layers:
    """Unwraps packets. It notes what it could not read, to explain why a capture gave no verdict.

    Each method takes one layer's `data`, and `cut`: how many bytes the capture cut off its end.
    """

    def __init__(self) -> None:
        self.unknown_link: int | None = None
        self.encrypted_tunnel: str | None = None
        self.has_cut_headers = False
        self._datagrams: dict[bytes, _Datagram] = {}
        self._depth = 0

    @property
    def lacks_fragments(self) -> bool:
        return bool(self._datagrams)

    def segment_in(self, link: int, data: bytes, cut: int) -> Segment | None:
        if link not in LINKS:
            self.unknown_link = link
            return None
        self._depth = 0
        try:
            return self._link(link, data, cut)
        except (struct.error, IndexError):
            # A short packet that the capture did not cut is malformed, so its receiver dropped it
            # too.
            self.has_cut_headers |= cut > 0
            return None

    def _link(self, link: int, data: bytes, cut: int) -> Segment | None:
        start, type_at = LINKS[link]
        if type_at is None:
            return self._ip(data[start:], cut)
        return self._typed(_short(data, type_at), data[start:], cut)

    def _typed(self, ether_type: int, data: bytes, cut: int) -> Segment | None:
        at = 0
        while ether_type in _VLAN_TAGS:
            ether_type, at = _short(data, at + 2), at + 4
        if ether_type == _MPLS:
            # This bit marks the last MPLS label.
            while not data[at + 2] & 1:
                at += 4
            at += 4
        elif ether_type == _PPPOE:
            at += 8
        elif ether_type not in _IP:
            return None
        return self._ip(data[at:], cut)

    def _ip(self, data: bytes, cut: int) -> Segment | None:
        self._depth += 1
        version = data[0] >> 4
        if version not in (4, 6) or self._depth > _MOST_IP_HEADERS:
            return None
        # Offloading and BIG TCP leave a length of 0, which means the whole packet.
        if length := _short(data, 2 if version == 4 else 4):
            if version == 6:
                # IPv6 does not count its fixed header.
                length += 40
            data, cut = data[:length], max(0, length - len(data))
        if version == 4:
            hosts, protocol, at = data[12:20], data[9], 4 * (data[0] & 0xF)
            identifier, bits = data[4:6], _short(data, 6)
            offset, has_more = 8 * (bits & 0x1FFF), bool(bits & 0x2000)
        else:
            hosts, protocol, at = data[8:40], data[6], 40
            identifier, offset, has_more = b"", 0, False
            while protocol in _IPV6_EXTENSIONS:
                protocol, at = data[at], at + 8 + 8 * data[at + 1]
            if protocol == _FRAGMENT:
                identifier, bits = data[at + 4 : at + 8], _short(data, at + 2)
                protocol, at, offset, has_more = data[at], at + 8, bits & 0xFFF8, bool(bits & 1)
        data = data[at:]
        # A first fragment that the capture cut is read like any other cut packet.
        if offset or (has_more and not cut):
            key = hosts + identifier + bytes([protocol])
            if cut or not (data := self._defragmented(key, offset, data, has_more)):
                return None
        return self._carried(protocol, hosts, data, cut)

    def _defragmented(self, key: bytes, offset: int, data: bytes, has_more: bool) -> bytes:
        """Add a fragment. Return the whole datagram, or b"" if a part is still missing."""
        datagram = self._datagrams.setdefault(key, _Datagram())
        datagram.pieces += datagram.stream.add(offset, data)
        if not has_more:
            datagram.size = offset + len(data)
        if datagram.stream.delivered == datagram.size:
            return b"".join(self._datagrams.pop(key).pieces)
        if datagram.stream.held > _MOST_HELD_BYTES:
            datagram.stream.drop_held()
        if len(self._datagrams) > _MOST_DATAGRAMS:
            del self._datagrams[next(iter(self._datagrams))]
        return b""

    def _carried(self, protocol: int, hosts: bytes, data: bytes, cut: int) -> Segment | None:
        """Return the segment in an IP packet's payload, which may be TCP itself or a tunnel."""
        if protocol == _AUTHENTICATION:
            protocol, data = data[0], data[8 + 4 * data[1] :]
        if protocol == _TCP:
            return self._tcp(hosts, data, cut)
        if protocol in _IP_IN_IP:
            return self._ip(data, cut)
        if protocol == _GRE:
            # A checksum, a key and a sequence number take a word each, if their bit is set.
            at, ether_type = 4 + 4 * (data[0] & 0xB0).bit_count(), _short(data, 2)
            return self._tunnelled(ether_type, data[at:], cut)
        if protocol == _UDP:
            port = _short(data, 2)
            if port in _VXLAN:
                return self._tunnelled(_BRIDGED, data[16:], cut)
            if port == _GENEVE:
                return self._tunnelled(_short(data, 10), data[16 + 4 * (data[8] & 0x3F) :], cut)
            self.encrypted_tunnel = _ENCRYPTED.get(port, self.encrypted_tunnel)
        elif protocol == _ESP:
            self.encrypted_tunnel = "IPsec"
        return None

    def _tunnelled(self, ether_type: int, data: bytes, cut: int) -> Segment | None:
        if ether_type == _BRIDGED or ether_type in _MIRRORS:
            return self._link(ETHERNET, data[_MIRRORS.get(ether_type, 0) :], cut)
        return self._typed(ether_type, data, cut)

    def _tcp(self, hosts: bytes, data: bytes, cut: int) -> Segment | None:
        if len(data) < _TCP_HEADER.size:
            self.has_cut_headers |= cut > 0
            return None
        ports, sequence, acknowledgement, words, flags = _TCP_HEADER.unpack_from(data)
        first = 4 * (words >> 4)
        if not _TCP_HEADER.size <= first <= len(data) + cut:
            return None
        missing = min(cut, len(data) + cut - first)
        return hosts + ports, sequence, acknowledgement, flags, data[first:], missing


def _short(data: bytes, at: int) -> int:
    """Return the big-endian 16-bit number at this offset."""
    return data[at] << 8 | data[at + 1]
