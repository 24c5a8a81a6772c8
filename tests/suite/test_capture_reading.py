"""Tests the reading of captures: formats, links, reassembly, and missing packets."""

import gzip
import lzma
import random
import struct
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import dpkt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.network.capture.layers import Layers
from conformance.network.capture.reassembly import Reassembly
from conformance.network.capture.segments import plain_segment
from conformance.reports.formats import RENDERERS
from conformance.tools.decode import connections
from tests.suite.fixtures import captures
from tests.suite.fixtures.captures import (
    PORT,
    SHAPE,
    Wire,
    assert_clean,
    decoded,
    disturbed,
    file_of,
    job,
    problems,
    refusal,
    shapes,
)

LINKS = [captures.ETHERNET, captures.COOKED, captures.COOKED_2, captures.BSD_LOOPBACK, captures.RAW]
SEEDED = settings(database=None, deadline=None, derandomize=True)


@pytest.mark.parametrize("kind", ["pcap", "nanoseconds", "pcapng"])
@pytest.mark.parametrize("host", ["10.0.0.1", "fd00::1"])
@pytest.mark.parametrize("link", LINKS)
def test_every_format_gives_the_same_rounds(link, host, kind):
    wire = job(host=host)
    run = decoded(file_of(wire.packets, link, kind))
    assert (shapes(run), run.exit_status) == (SHAPE, 0)
    (world,) = run.capture.worlds
    assert world.members[0].address == (f"[{host}]:{PORT}" if ":" in host else f"{host}:{PORT}")
    assert world.members[1].joined == pytest.approx(2e-5, abs=2e-6)
    for packet in wire.packets:
        assert plain_segment(link, packet.on(link)) == Layers().segment_in(link, packet.on(link), 0)


def test_a_big_endian_pcap():
    data = struct.pack(">IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 2**18, 1)
    for packet in job().packets:
        raw = packet.on(captures.ETHERNET)
        data += struct.pack(">4I", 0, int(packet.time * 1e6), len(raw), len(raw)) + raw
    assert shapes(decoded(data)) == SHAPE


def test_gzip_is_read_even_in_several_parts_or_cut_short():
    data = file_of(job().packets)
    assert_clean(gzip.compress(data[:5000]) + gzip.compress(data[5000:]))
    assert_clean(gzip.compress(file_of(job().packets, kind="pcapng")))
    packed = gzip.compress(data)
    assert_clean(packed[:-12])
    assert "its compression is damaged" in refusal(packed[:-8] + bytes(8))


@SEEDED
@given(st.binary(min_size=1, max_size=200), st.sampled_from([0, 2**31, 2**32 - 9]), st.randoms())
def test_reassembly_gives_each_byte_once_in_order(stream, initial, chance):
    cuts = sorted({0, len(stream), *(chance.randrange(len(stream)) for _ in range(8))})
    spans = list(pairwise(cuts))
    spans += [sorted(chance.sample(range(len(stream) + 1), 2)) for _ in range(6)]
    chance.shuffle(spans)
    reassembly, seen = Reassembly(initial), b""
    for start, end in spans:
        seen += b"".join(reassembly.add((initial + 1 + start) % 2**32, stream[start:end]))
        assert stream.startswith(seen)
    assert (seen, reassembly.held, reassembly.has_lost_bytes) == (stream, 0, False)


@pytest.mark.parametrize("seed", range(20))
def test_repeated_and_overtaken_segments_change_nothing(seed):
    wire = job(segment=[7, 500, 1400][seed % 3], first_sequence=2**32 - 2000)
    run = decoded(file_of(disturbed(wire.packets, random.Random(seed))))
    assert (shapes(run), problems(run)) == (SHAPE, [])


@pytest.mark.parametrize("port", [None, PORT])
@pytest.mark.parametrize("snap", [40, 56, 96, 1000])
def test_a_short_snap_length(snap, port):
    said = refusal(file_of(job().packets, snap=snap), port)
    assert "the snap length is too short" in said
    assert "-s 0" in said


@pytest.mark.parametrize("port", [None, PORT])
@pytest.mark.parametrize("missed", [2, 3, 12])
def test_a_start_in_mid_stream(missed, port):
    said = refusal(file_of(job().packets[missed:]), port)
    assert "starts in mid-stream" in said
    assert "start the capture before the programs" in said
    assert "mergecap" in said


def test_no_lost_packet_goes_unnoticed():
    packets = job().packets
    for lost in (packet for packet in packets if packet.payload):
        kept = [packet for packet in packets if packet is not lost]
        assert "it lacks packets" in refusal(file_of(kept))


@pytest.mark.parametrize("kept", ["source", "destination"])
def test_one_direction_only(kept):
    packets = [packet for packet in job().packets if getattr(packet, kept)[1] == PORT]
    assert "without src or dst" in refusal(file_of(packets))


@pytest.mark.parametrize("kind", ["pcap", "pcapng"])
def test_a_file_may_end_anywhere(kind):
    data = file_of(job().packets, kind=kind)
    for size in range(900, len(data), 211):
        run = decoded(data[:size])
        assert problems(run) == []
    assert "ends inside a packet" in assert_clean(data[:-9]).remarks[0]
    in_last_round = decoded(data[:-3000])
    assert (in_last_round.exit_status, "during round 3" in in_last_round.remarks[1]) == (0, True)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "it is empty"),
        (b"12:00:00.1 IP 10.0.0.1.40000 > 10.0.0.1.29500: Flags [S]\n", "not the text"),
        (lzma.compress(file_of([])), "xz -dc CAPTURE | tcpreduce-conformance decode -"),
        (file_of(job().packets) * 2, "with mergecap, not cat"),
        (file_of(job().packets) + struct.pack("<4I", 0, 0, 9999, 60), "damaged at byte"),
        (file_of([]), "no packets"),
        (file_of([]) + b"\xff" * 40, "damaged at byte 24"),
        (file_of([], kind="pcapng") + b"\6\0\0\0" + bytes(40), "damaged at byte 48"),
        (file_of([], link=105) + struct.pack("<4I", 0, 0, 1, 1) + b"x", "link type, 105"),
    ],
    ids=["empty", "text", "xz", "cat", "size", "no-packets", "huge-record", "empty-block", "wifi"],
)
def test_a_file_that_cannot_be_judged(data, words):
    assert words in refusal(data)


def test_refused_connects_are_no_connections(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 3)
    packets = []
    for number in range(10):
        syn = replace(job().packets[0], source=("10.0.0.1", 50000 + number))
        ends = {"source": syn.destination, "destination": syn.source}
        packets += [syn, replace(syn, flags=dpkt.tcp.TH_RST | dpkt.tcp.TH_ACK, **ends)]
    assert f"every connection to port {PORT} was refused" in refusal(file_of(packets))
    assert shapes(decoded(file_of(packets + job().packets))) == SHAPE


def test_the_limit_on_connections(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 5)
    wire = job()
    for _ in range(4):
        wire.connect(port=80)
    assert "limit of 5 TCP connections" in refusal(wire)
    assert shapes(decoded(wire, PORT)) == SHAPE


def test_segments_behind_a_gap_are_not_held_without_end(monkeypatch):
    monkeypatch.setattr(connections, "MAX_HELD_BYTES", 10_000)
    wire = Wire()
    ((worker, _),) = wire.world(2)
    worker.sequence += 1
    worker.write(bytes(20_000))
    assert "it lacks packets from 10.0.0.1:40000, after 4 bytes" in refusal(wire)


def test_memory_does_not_grow_with_a_frame():
    wire = Wire(segment=60_000)
    wire.round(wire.world(2), 2**21)
    data = file_of(wire.packets)
    tracemalloc.start()
    try:
        run = decoded(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert shapes(run) == [[("all-reduce", 2**21)]]
    assert peak < 2**20


@pytest.mark.parametrize("kind", ["pcap", "pcapng"])
def test_a_damaged_file_gets_a_verdict_or_a_refusal(kind):
    wire = Wire(segment=40)
    world = wire.world(3)
    wire.round(world, 12)
    wire.round(world, 0)
    for worker, coordinator in world:
        worker.close()
        coordinator.close()
    good, chance, verdicts = file_of(wire.packets, kind=kind), random.Random(0), []
    for _ in range(600):
        data = bytearray(good)
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice([0, 1, 255, chance.randrange(256)])
        run = decoded(bytes(data))
        verdicts.append(run.verdict)
        assert RENDERERS["json"](run)
    assert {"pass", "fail", "error"} == set(verdicts)
