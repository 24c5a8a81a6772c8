"""Tests the blocks of pcapng, and the layers that may surround a TCP segment."""

import io
import struct
import tracemalloc
from dataclasses import replace
from functools import partial

import dpkt
import pytest

from conformance.network.capture import packets
from conformance.spec.arrays import noise
from conformance.spec.oracle import frame
from tests.suite.fixtures.captures import (
    BSD_LOOPBACK,
    COOKED,
    COOKED_2,
    ETHERNET,
    RAW,
    Wire,
    assert_clean,
    decoded,
    job,
    on_link,
    pcap_of,
    problems,
    refusal,
)

PACKETS = {host: job(host=host).packets for host in ("10.0.0.1", "fd00::1")}
JOB = PACKETS["10.0.0.1"]
USB = 189
IPV4, IPV6 = b"\x08\x00", b"\x86\xdd"


def padded(data):
    return data + bytes(-len(data) % 4)


class Section:
    """A section of a pcapng file."""

    def __init__(self, order):
        self.order, self.data, self.interfaces = order, b"", []
        self.block(0x0A0D0D0A, "IHHq", 0x1A2B3C4D, 1, 0, -1, rest=self.options({1: b"a comment"}))

    def block(self, kind, layout="", *fields, rest=b""):
        body = struct.pack(self.order + layout, *fields) + padded(rest)
        size = struct.pack(self.order + "I", len(body) + 12)
        self.data += struct.pack(self.order + "I", kind) + size + body + size

    def options(self, values):
        return b"".join(
            struct.pack(self.order + "HH", code, len(value)) + padded(value)
            for code, value in {**values, 0: b""}.items()
        )

    def interface(self, link, snap=0, resolution=6, offset=0):
        seconds = struct.pack(self.order + "q", offset)
        values = {1: b"caf\xe9", 2988: b"custom", 9: bytes([resolution]), 14: seconds}
        self.block(1, "HHI", link, 0, snap, rest=self.options(values))
        ticks = 2 ** (resolution - 0x80) if resolution > 0x80 else 10**resolution
        self.interfaces.append((link, snap or None, ticks, offset))

    def packet(self, packet, index=0, kind="enhanced"):
        link, snap, ticks, offset = self.interfaces[index]
        whole = packet.on(link)
        data, time = whole[:snap], divmod(round((100 + packet.time - offset) * ticks), 2**32)
        if kind == "simple":
            self.block(3, "I", len(whole), rest=data)
            return
        start = (6, "5I", index) if kind == "enhanced" else (2, "HH4I", index, 7)
        rest = padded(data) + self.options({1: b"a comment"})
        self.block(*start, *time, len(data), len(whole), rest=rest)

    def other_blocks(self):
        self.block(4, "HH", 1, 6, rest=b"\x0a\0\0\1a\0\0\0" + bytes(4))
        self.block(5, "3I", 0, 0, 0, rest=self.options({5: bytes(8)}))
        self.block(10, "II", 0x544C534B, 3, rest=b"key")
        for custom in (0xBAD, 0x40000BAD):
            self.block(custom, "I", 32473, rest=b"anything")
        self.block(0x80001234)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("kinds", ["enhanced", "obsolete", "simple", "simple enhanced obsolete"])
def test_each_kind_of_packet_block_among_other_blocks(order, kinds):
    section, kinds = Section(order), kinds.split()
    section.interface(ETHERNET)
    for number, packet in enumerate(JOB):
        section.other_blocks()
        section.packet(packet, kind=kinds[number % len(kinds)])
    run = assert_clean(section.data)
    assert ["no time" in remark for remark in run.remarks] == ([True] if "simple" in kinds else [])
    assert run.capture.worlds[0].rounds[-1].end < 1


def test_sections_and_late_interfaces_each_have_their_own_link_and_clock():
    data = Section("<").data
    for order, part in zip("><>", (JOB[:9], JOB[9:20], JOB[20:]), strict=True):
        section = Section(order)
        section.interface(ETHERNET, snap=2000)
        section.packet(part[0])
        section.interface(COOKED, resolution=9, offset=50)
        section.interface(BSD_LOOPBACK, resolution=0x80 + 30, offset=-50)
        for number, packet in enumerate(part[1:]):
            section.packet(packet, number % 3)
        data += section.data
    times = [time - 100 for time, *_ in packets.CaptureFile(io.BytesIO(data))]
    assert times == pytest.approx([packet.time for packet in JOB], abs=1e-7)
    assert_clean(data)


def test_an_interface_that_cannot_be_read_gets_a_note():
    section = Section("<")
    section.interface(ETHERNET)
    section.interface(USB)
    section.block(6, "5I", 1, 0, 0, 3, 3, rest=b"usb")
    for packet in JOB:
        section.packet(packet)
    assert f"link type {USB}" in assert_clean(section.data).remarks[0]


@pytest.mark.parametrize("order", "<>")
def test_a_file_with_no_packets(order):
    section = Section(order)
    assert "it holds no packets" in refusal(section.data)
    section.interface(ETHERNET)
    section.other_blocks()
    assert "it holds no packets" in refusal(section.data)


@pytest.mark.parametrize("kind", ["enhanced", "obsolete", "simple"])
def test_padding_is_no_part_of_a_cut_packet(kind):
    section = Section("<")
    section.interface(ETHERNET, snap=1453)
    for packet in JOB:
        section.packet(packet, kind=kind)
    assert "1,399 of the 1,400 bytes" in refusal(section.data)


def test_without_times_the_first_to_stop_is_still_known():
    wire, section = Wire(), Section("<")
    world = wire.world(3)
    for worker, _ in world:
        worker.write(frame(noise(50, 0))[:30])
    world[1][0].close()
    world[0][0].close()
    section.interface(ETHERNET)
    for packet in wire.packets:
        section.packet(packet, kind="simple")
    assert [ranks for _, _, ranks in problems(decoded(section.data))] == [["rank 2"]]


def test_batches_from_two_interfaces_are_sorted_in_bounded_memory(monkeypatch):
    section = Section("<")
    section.interface(ETHERNET)
    section.interface(RAW)
    first = JOB[0].source
    for packet in sorted(JOB, key=lambda packet: first in (packet.source, packet.destination)):
        is_first = first in (packet.source, packet.destination)
        section.packet(replace(packet, time=100 * packet.time), 1 if is_first else 0)
    assert_clean(section.data)
    monkeypatch.setattr(packets, "MAX_SORTED_BYTES", 1000)
    assert "reordercap" in refusal(section.data)
    file = io.BytesIO(section.data * 100)
    tracemalloc.start()
    try:
        assert sum(1 for _ in packets.CaptureFile(file)) == 100 * len(JOB)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(section.data)
    finally:
        tracemalloc.stop()


def saved(wrap, host="10.0.0.1", link=ETHERNET, snap=None):
    """Return a pcap file of the job, with each packet passed through `wrap`.

    `wrap` takes an EtherType and an IP packet, and returns a list of such pairs.
    """
    records = [
        (packet.time, on_link(link, *pair))
        for packet in PACKETS[host]
        for pair in wrap(packet.ether_type, packet.as_ip())
    ]
    return pcap_of(records, link, snap)


@pytest.mark.parametrize("link", [ETHERNET, COOKED, COOKED_2])
@pytest.mark.parametrize("tags", ["8100", "88a8 8100", "9100 8100", "88a8 88a8 8100"])
def test_vlan_tags(link, tags):
    def tagged(ether_type, data):
        for tag in reversed(tags.split()):
            ether_type, data = bytes.fromhex(tag), b"\0\5" + ether_type + data
        return [(ether_type, data)]

    assert_clean(saved(tagged, link=link))


def in_ip(protocol, body):
    header = struct.pack("!BxH4xBB2x4s4s", 0x45, 20 + len(body), 64, protocol, b"near", b"away")
    return [(IPV4, header + body)]


def in_udp(port, body):
    return in_ip(17, struct.pack("!4H", 50000, port, 8 + len(body), 0) + body)


def with_options(ether_type, data):
    if ether_type == IPV4:
        return [
            (IPV4, struct.pack("!BxH", 0x46, len(data) + 4) + data[4:20] + b"\1" * 4 + data[20:])
        ]
    start = data[:4] + struct.pack("!HB", len(data) - 32, 0) + data[7:40]
    return [(IPV6, start + b"\6\0\1\4" + bytes(4) + data[40:])]


def without_length(ether_type, data):
    at = 2 if ether_type == IPV4 else 4
    return [(ether_type, data[:at] + bytes(2) + data[at + 2 :])]


def fragments(ether_type, data, step=600):
    start, name = 20 if ether_type == IPV4 else 40, dpkt.in_cksum(data)
    pairs = []
    for offset in range(0, len(data) - start, step):
        piece, has_more = data[start + offset :][:step], start + offset + step < len(data)
        if ether_type == IPV4:
            fields = struct.pack("!3H", 20 + len(piece), name, has_more << 13 | offset // 8)
            header = data[:2] + fields + data[8:20]
        else:
            header = data[:4] + struct.pack("!HB", 8 + len(piece), 44) + data[7:40]
            header += struct.pack("!BxHI", 6, offset | has_more, name)
        pairs.append((ether_type, header + piece))
    return pairs


def in_vxlan(ether_type, data):
    return in_udp(4789, b"\x08" + bytes(7) + on_link(ETHERNET, ether_type, data))


bridged = partial(on_link, ETHERNET)
LAYERS = {
    "options": with_options,
    "mpls": lambda kind, data: [(b"\x88\x47", b"\0\1\0\x40\0\2\1\x40" + data)],
    "pppoe": lambda kind, data: [(b"\x88\x64", b"\x11" + bytes(7) + data)],
    "vxlan": in_vxlan,
    "geneve": lambda *pair: in_udp(6081, b"\1\0\x65\x58" + bytes(8) + bridged(*pair)),
    "gre": lambda kind, data: in_ip(47, b"\x20\0" + kind + bytes(4) + data),
    "bridged gre": lambda *pair: in_ip(47, b"\0\0\x65\x58" + bridged(*pair)),
    "erspan": lambda *pair: in_ip(47, b"\x10\0\x88\xbe" + bytes(12) + bridged(*pair)),
    "ip in ip": lambda kind, data: in_ip(4 if kind == IPV4 else 41, data),
    "inside and outside a tunnel": lambda *pair: [pair, *in_vxlan(*pair)],
    "fragments": fragments,
    "fragments, reversed and twice": lambda *pair: fragments(*pair)[::-1] * 2,
    "fragments of a tunnel": lambda *pair: fragments(*in_vxlan(*pair)[0]),
}


@pytest.mark.parametrize("host", PACKETS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_changes_nothing(name, host):
    assert assert_clean(saved(LAYERS[name], host)).remarks == []
    assert "snap length is too short" in refusal(saved(LAYERS[name], host, snap=300))


def test_fragments_that_a_filter_on_ports_has_dropped():
    assert "filter with `host ADDRESS`" in refusal(saved(lambda *pair: fragments(*pair)[:1]))


@pytest.mark.parametrize("hide", [partial(in_ip, 50), partial(in_udp, 51820)])
def test_an_encrypted_tunnel_is_named(hide):
    assert "an encrypted tunnel" in refusal(saved(lambda _, data: hide(data[::-1])))


@pytest.mark.parametrize("host", PACKETS)
def test_big_tcp_has_no_length_of_its_own(host):
    wire = Wire(host=host, segment=60_000)
    wire.round(wire.world(2), 15_000 - 1)
    records = []
    for packet in wire.packets:
        ether_type, data = packet.ether_type, packet.as_ip()
        if len(packet.payload) > 4:
            # Doubling the frame makes the packet too long for an IP header's length field.
            ((_, header),) = without_length(ether_type, data[: -len(packet.payload)])
            data = header + frame(noise(30_000, 0))
        records.append((packet.time, on_link(ETHERNET, ether_type, data)))
    assert decoded(pcap_of(records)).capture.worlds[0].rounds[0].length == 30_000
    assert "of the 120,004 bytes of a segment of BIG TCP" in refusal(pcap_of(records, snap=2**16))


def test_a_cut_copy_of_a_whole_packet_does_no_harm():
    whole = [(packet.time, packet.on(ETHERNET)) for packet in JOB]
    assert_clean(pcap_of(whole) + pcap_of(whole, snap=96)[24:])
