"""Reads the packets of a pcap or pcapng file.

dpkt is not used, since its readers trust every length in the file and know only the first interface
of a pcapng file.
"""

import heapq
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from conformance.model.errors import NoVerdictError

MAX_CAPTURE_BYTES = 16 * 2**30
# Packets from several interfaces are buffered and sorted by time, in at most this much memory.
MAX_SORTED_BYTES = 2**25
# A packet's time in seconds since 1970 (None if the file has none), its link type, its bytes, and
# its size before the capture cut it.
Packet = tuple[float | None, int, bytes, int]

_LONGEST_RECORD = 2**24
_MOST_INTERFACES = 2**12
_LINK_TYPE_BITS = 0xFFFF
# Maps a pcap file's magic number to the layout of a record's header, and to its unit of time.
_PCAP_LAYOUTS = {0xA1B2C3D4: ("4I", 1e-6), 0xA1B23C4D: ("4I", 1e-9), 0xA1B2CD34: ("4I8x", 1e-6)}
_PCAP_HEADER = 24
_SECTION_START = b"\n\r\r\n"
_BYTE_ORDERS = {struct.pack(f"{order}I", 0x1A2B3C4D): order for order in "<>"}
# The size of a pcapng block's start: its type, its size, and the first word of its body.
_BLOCK_START = 12
_PACKET_BLOCK_HEADER = 16
_INTERFACE_BLOCK, _OBSOLETE_BLOCK, _SIMPLE_BLOCK, _ENHANCED_BLOCK = 1, 2, 3, 6
_TIMED_BLOCKS = (_ENHANCED_BLOCK, _OBSOLETE_BLOCK)
# The codes of an interface's options.
_TIME_RESOLUTION, _TIME_OFFSET = 9, 14
# Python's memory for one buffered packet, apart from the packet's bytes.
_OVERHEAD = 256
_HOW_TO_CAPTURE = (
    "give the file that `tcpdump -w FILE` or Wireshark has saved, not the text that they print;"
    " `editcap CAPTURE new.pcapng` converts other formats"
)


def require_within_limit(size: int) -> None:
    if size > MAX_CAPTURE_BYTES:
        cause = f"it is larger than the limit of {MAX_CAPTURE_BYTES // 2**30} GiB"
        raise NoVerdictError(cause, "keep its start: editcap -r CAPTURE start.pcap 1-200000")


@dataclass(slots=True)
class _Interface:
    link: int
    snap_length: int
    ticks_per_second: int
    first_second: int
    # The latest time of this interface's packets so far.
    latest: float = 0.0


class CaptureFile:
    """Iterates over a capture's packets. It never seeks, so the file may be a pipe."""

    def __init__(self, file: BinaryIO) -> None:
        self.position = 0
        # Whether the file ends inside a packet, as when tcpdump is killed.
        self.is_cut_short = False
        self._file = file
        self._interface_count = 0

    def __iter__(self) -> Iterator[Packet]:
        start = self._file.read(_BLOCK_START)
        if len(start) == _BLOCK_START:
            if start[:4] == _SECTION_START and start[8:] in _BYTE_ORDERS:
                return self._in_order(self._blocks(start))
            for order in "<>":
                if layout := _PCAP_LAYOUTS.get(struct.unpack_from(order + "I", start)[0]):
                    return self._records(start, order, *layout)
        cause = "it is not a pcap or pcapng capture" if start else "it is empty"
        raise NoVerdictError(cause, _HOW_TO_CAPTURE)

    def _records(self, start: bytes, order: str, layout: str, tick: float) -> Iterator[Packet]:
        """Yield the packets of a pcap file, whose first bytes `start` are already read."""
        header = struct.Struct(order + layout)
        start += self._file.read(_PCAP_HEADER - len(start))
        self.position = len(start)
        if len(start) < _PCAP_HEADER:
            return
        link = struct.unpack(order + "I", start[-4:])[0] & _LINK_TYPE_BITS
        read, header_size = self._file.read, header.size
        while len(start := read(header_size)) == header_size:
            fields = header.unpack(start)
            if (size := fields[2]) > _LONGEST_RECORD:
                raise self._damaged()
            if len(data := read(size)) < size:
                # A size above the packet's original size is damage, not a file that was cut short.
                # Ignoring it would hide the rest of the file.
                if size > fields[3]:
                    raise self._damaged()
                break
            self.position += header_size + size
            yield fields[0] + fields[1] * tick, link, data, fields[3]
        self.is_cut_short = bool(start)

    def _blocks(self, start: bytes) -> Iterator[tuple[_Interface, Packet]]:
        """Yield the packets of a pcapng file, each after its interface."""
        order, read = "<", self._file.read
        interfaces: list[_Interface] = []
        while len(start) == _BLOCK_START:
            if start[:4] == _SECTION_START:
                order, interfaces = _BYTE_ORDERS.get(start[8:], order), []
                block_start = struct.Struct(order + "3I")
                packet_header = struct.Struct(order + "4I")
            kind, size, first_word = block_start.unpack(start)
            if not _BLOCK_START <= size <= _LONGEST_RECORD or size % 4:
                raise self._damaged()
            if len(rest := read(size - _BLOCK_START)) < size - _BLOCK_START:
                break
            # Each block ends with its size again.
            if (rest or start)[-4:] != start[4:8]:
                raise self._damaged()
            try:
                if kind in _TIMED_BLOCKS:
                    if kind == _OBSOLETE_BLOCK:
                        (first_word,) = struct.unpack_from(order + "H", start, 8)
                    source = interfaces[first_word]
                    high, low, kept, whole = packet_header.unpack_from(rest)
                    time = source.first_second + (high << 32 | low) / source.ticks_per_second
                    data = rest[_PACKET_BLOCK_HEADER : _PACKET_BLOCK_HEADER + kept]
                    yield source, (time, source.link, data, whole)
                elif kind == _SIMPLE_BLOCK:
                    source = interfaces[0]
                    kept = min(first_word, source.snap_length or first_word)
                    yield source, (None, source.link, rest[:-4][:kept], first_word)
                elif kind == _INTERFACE_BLOCK and len(interfaces) < _MOST_INTERFACES:
                    interfaces.append(_interface(start[8:] + rest[:-4], order))
                    self._interface_count += 1
            except (struct.error, IndexError):
                raise self._damaged() from None
            self.position += size
            start = read(_BLOCK_START)
        self.is_cut_short = bool(start)

    def _in_order(self, packets: Iterator[tuple[_Interface, Packet]]) -> Iterator[Packet]:
        """Merge the interfaces' packets by time, since dumpcap writes a batch from each in turn.

        The packets of one interface keep their order, even if its clock is set back.
        """
        waiting: list[tuple[float, int, Packet]] = []
        held, time = 0, 0.0
        for source, packet in packets:
            if self._interface_count == 1:
                yield packet
                continue
            time = source.latest = max(source.latest, packet[0] or time)
            heapq.heappush(waiting, (time, self.position, packet))
            held += len(packet[2]) + _OVERHEAD
            while held > MAX_SORTED_BYTES:
                earliest = heapq.heappop(waiting)[2]
                held -= len(earliest[2]) + _OVERHEAD
                yield earliest
        yield from (packet for _, _, packet in sorted(waiting))

    def _damaged(self) -> NoVerdictError:
        hint = (
            "copy it again, as a binary file, and join files with mergecap, not cat;"
            " `editcap CAPTURE new.pcapng` keeps the good part"
        )
        return NoVerdictError(f"it is damaged at byte {self.position:,}", hint)


def _interface(body: bytes, order: str) -> _Interface:
    """Parse an interface block. Of its options, only the two about time are needed."""
    link, snap_length = struct.unpack_from(order + "H2xI", body)
    options, at = {}, 8
    while at < len(body):
        code, size = struct.unpack_from(order + "HH", body, at)
        options[code] = body[at + 4 : at + 4 + size]
        at += 4 + size + -size % 4
    resolution = options.get(_TIME_RESOLUTION, b"\x06")[0]
    (offset,) = struct.unpack(order + "q", options.get(_TIME_OFFSET, bytes(8)))
    base = 2 if resolution & 0x80 else 10
    return _Interface(link, snap_length, base ** (resolution & 0x7F), offset)
