"""Tests what `decode` finds in the traffic of a capture."""

import gzip
import json
import subprocess
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest

from conformance.diagnosis.causes.mistakes import COUNTS, RANKS, VALUES
from conformance.network.capture.packets import MAX_CAPTURE_BYTES
from conformance.reports import capture as views
from conformance.reports.summary import tally_words
from conformance.spec.arrays import bits, noise
from conformance.spec.oracle import frame, u32
from conformance.tools.decode import world as worlds
from tests.command import COMMAND, refusal_of, run_command
from tests.suite.fixtures.captures import (
    ETHERNET,
    PORT,
    Wire,
    decoded,
    file_of,
    job,
    pcap_of,
    problems,
    shapes,
)
from tests.suite.test_reports_json import VALIDATOR

DISAGREE = "the ranks disagree on the length of a round"


def with_count(mistake, length):
    return COUNTS[mistake](length) + frame(noise(length, 5))[4:]


def assert_warns(wire, *expected, status=2):
    run = decoded(wire)
    assert problems(run) == list(expected)
    assert (run.exit_status, decoded(wire, strict=True).exit_status) == (status, 1)
    assert not status or expected[0][1] in run.error


def assert_fails(wire, *expected):
    run = decoded(wire)
    assert (problems(run), run.exit_status) == (list(expected), 1)


def test_the_port_is_found_among_other_protocols():
    wire = Wire()
    ssh, _ = wire.connect(port=22)
    del wire.packets[:]
    ssh.write(b"\x01\0\0\0")
    wire.connect(port=80)[0].write(b"GET / HTTP/1.1\r\n\r\n")
    wire.connect(port=5432)[0].write(bytes.fromhex("00000008 04d2162f"))
    wire.connect(port=27017)[0].write(u32(58) + u32(1) + bytes(50))
    wire.connect()[0].write(b"GET /health HTTP/1.1\r\n\r\n")
    wire.round(wire.world(3), 5)
    run = decoded(wire, strict=True)
    assert ([world.port for world in run.capture.worlds], run.exit_status) == ([PORT], 0)
    assert run.remarks == [
        "port 27017 is left out, since no frame followed what may be a rank;"
        " --port 27017 judges it",
        "connections that began before the capture are left out",
        f"1 of the connections to port {PORT} announced no rank, and are left out",
    ]


def test_every_world_is_judged_unless_a_port_is_given():
    wire = Wire()
    for length in (3, 4):
        world = wire.world(3)
        wire.round(world, length)
        world[0][0].close()
    wire.world(2, port=29501)[0][0].write(with_count("is big-endian", 7))
    assert decoded(wire).exit_status == 1
    run = decoded(wire, PORT)
    assert (shapes(run), run.exit_status) == ([[("all-reduce", 3)], [("all-reduce", 4)]], 0)


def test_a_client_port_may_be_used_again():
    wire = Wire()
    for length in (3, 4):
        world = [wire.connect(1, client_port=40000)]
        wire.round(world, length)
        world[0][0].reset()
    assert shapes(decoded(wire)) == [[("all-reduce", 3)], [("all-reduce", 4)]]


@pytest.mark.parametrize(("size", "late"), [(4, 0), (4, 1), (4, 2), (2, 0), (2, 1)])
def test_the_rank_that_keeps_the_others_waiting(size, late):
    wire = Wire()
    world = wire.world(size)
    for _ in range(3):
        wire.pause(0.1 if size > 2 or late == 0 else 0)
        for rank in sorted(range(1, size), key=lambda rank: rank == late):
            wire.pause(0.25 if rank == late else 0)
            world[rank - 1][0].write(frame(noise(4, rank)))
        wire.pause(0.25 if late == 0 else 0)
        for _, coordinator in world:
            coordinator.write(frame(noise(4, 0)))
    (shown,) = decoded(wire).capture.worlds
    assert [(round_.slowest, round(round_.wait, 2)) for round_ in shown.rounds] == [
        (late, 0.25)
    ] * 3
    assert views.waiting_words(shown).startswith(f"rank {late} kept the others waiting longest")


@pytest.mark.parametrize("length", [3, 97, 256, 65536])
@pytest.mark.parametrize("mistake", ["is big-endian", "is in bytes", "is written in 8 bytes"])
@pytest.mark.parametrize("is_answered", [False, True])
def test_a_wrong_count(mistake, length, is_answered):
    wire = Wire(segment=60_000)
    world = wire.world(3)
    wire.round(world, 0)
    world[0][0].write(frame(noise(length, 1)))
    for _ in range(2 if is_answered else 1):
        world[1][0].write(with_count(mistake, length))
        if is_answered:
            for _, coordinator in world:
                coordinator.write(frame(noise(length, 9)))
    assert_fails(wire, ("frame.count-little-endian", f"the count {mistake}", ["rank 2"]))


def test_two_programs_that_agree_on_a_wrong_count():
    wire = Wire()
    ((worker, coordinator),) = wire.world(2)
    for _ in range(50):
        worker.write(with_count("is in bytes", 97))
        coordinator.write(with_count("is in bytes", 97))
    assert_fails(wire, ("frame.count-little-endian", "the count is in bytes", ["rank 1"]))


def test_a_big_endian_count_that_was_refused_at_once():
    wire = Wire()
    ((worker, coordinator),) = wire.world(2)
    worker.write(with_count("is big-endian", 1_000_000)[:5000])
    coordinator.reset()
    assert_fails(wire, ("frame.count-little-endian", "the count is big-endian", ["rank 1"]))
    assert "byte 0 should be 40" in decoded(wire).results[0].events[1].remark


def test_a_capture_that_ends_at_a_quarter_of_a_frame_proves_nothing():
    wire = Wire()
    wire.world(2)[0][0].write(frame(noise(4096, 0))[: 4 + 4096])
    assert_warns(wire, ("frame.count-little-endian", "the count is in bytes", ["rank 1"]))


@pytest.mark.parametrize(("length", "piece"), [(6, 1), (1024, 1024)])
def test_right_traffic_never_fails_wherever_the_capture_ends(length, piece):
    """The coordinator answers each piece at once, as one that pipelines does."""
    wire = Wire()
    ((worker, coordinator),) = wire.world(2)
    data = frame(noise(length, 0))
    for _ in range(2):
        for start, end in pairwise([0, *range(4, len(data) + 1, piece)]):
            worker.write(data[start:end])
            coordinator.write(data[start:end])
    records = [(packet.time, packet.on(ETHERNET)) for packet in wire.packets]
    for count in range(3, len(records) + 1):
        run = decoded(pcap_of(records[:count]))
        assert run.exit_status != 1, (count, problems(run))
    assert (problems(run), run.exit_status) == ([], 0)


@pytest.mark.parametrize("length", [2892, 1446], ids=["a-quarter", "a-half"])
def test_a_capture_that_ends_after_a_full_segment_shows_no_wrong_encoding(length):
    wire = Wire(segment=1448)
    wire.world(2)[0][0].write(frame(noise(length, 0))[: 2 * 1448])
    run = decoded(wire)
    assert (problems(run), run.exit_status) == ([], 2)


def test_a_big_endian_count_that_reads_as_a_smaller_one():
    wire = Wire(segment=60_000)
    ((worker, coordinator),) = wire.world(2)
    worker.write(with_count("is big-endian", 2**16)[:50_000])
    coordinator.reset()
    assert_fails(wire, ("frame.count-little-endian", "the count is big-endian", ["rank 1"]))


@pytest.mark.parametrize(
    ("ranks", "kept", "awaited"),
    [
        ([2, 3], 100, "rank 1 to join"),
        ([1, 2], 100, "rank 0 to read, or ranks 1, 2 to write"),
        ([1, 2], None, "the answer of rank 0; rank 0 may be waiting for a higher rank to join"),
    ],
)
def test_what_a_hang_waits_for(ranks, kept, awaited):
    wire = Wire()
    for rank in ranks:
        wire.connect(rank)[0].write(frame(noise(500, 0))[:kept])
    assert f"which waits for {awaited}" in decoded(wire).error


@pytest.mark.parametrize(("size", "words"), [(1, "1 byte"), (2, "2 bytes")])
def test_a_rank_that_is_too_short(size, words):
    wire = Wire()
    worker, _ = wire.connect()
    worker.write(u32(1)[:size])
    worker.write(u32(10))
    assert_fails(wire, ("join.rank-little-endian", f"the rank is written in {words}", ["rank 1"]))


def test_wrong_values():
    rule = "frame.values-little-endian"
    wire = Wire()
    wire.world(2)[0][0].write(u32(9) + VALUES["are written as float64"](noise(9, 0)))
    assert_fails(wire, (rule, "the values are written as float64", ["rank 1"]))
    for values in (noise(40, 0), bits([1, 2, 3])):
        wire = Wire()
        ((worker, coordinator),) = wire.world(2)
        worker.write(frame(values))
        coordinator.write(frame(values.byteswap()))
        assert_warns(wire, (rule, "the values are big-endian", ["rank 0"]))


@pytest.mark.parametrize("scale", [0, 1e-42, 1e-20, 1, 1e30, np.nan])
def test_values_of_any_scale_raise_no_warning(scale):
    wire = Wire()
    for seed in range(30):
        values = bits(np.random.default_rng(seed).standard_normal(seed + 1) * scale)
        for end in wire.connect(1):
            end.write(frame(values))
    assert problems(decoded(wire)) == []


@pytest.mark.parametrize(
    "mistake", ["is big-endian", "is written as text", "is written as a float"]
)
def test_a_wrong_rank(mistake):
    wire = Wire()
    wire.connect()[0].write(RANKS[mistake](2))
    assert_fails(wire, ("join.rank-little-endian", f"the rank {mistake}", ["rank 2"]))


def test_rank_zero_and_a_rank_twice():
    wire = Wire()
    wire.connect(0)
    assert_fails(wire, ("join.worker-rank-positive", "a worker announces rank 0", []))
    wire = Wire()
    wire.connect(1)
    wire.connect(1)
    assert_warns(wire, ("join.duplicate-rank", "two workers announce the same rank", ["rank 1"]))


@pytest.mark.parametrize("answer", [b"\x01", b"OK", u32(2)])
def test_an_answer_to_the_rank(answer):
    wire = Wire()
    world = wire.world(2)
    world[0][1].write(answer)
    wire.round(world, 5)
    assert_fails(wire, ("join.no-answer", "the coordinator answers a worker's rank", ["rank 0"]))


def test_a_count_that_is_sent_early_is_no_answer():
    wire = Wire()
    ((worker, coordinator),) = wire.world(2)
    for _ in range(5):
        coordinator.write(u32(5))
        worker.write(frame(noise(5, 0)))
        coordinator.write(frame(noise(5, 1))[4:])
    coordinator.write(u32(5))
    assert problems(decoded(wire)) == []


@pytest.mark.parametrize("kept", [None, 1000])
def test_lengths_that_differ_are_a_warning_even_if_the_refusal_cuts_a_frame(kept):
    wire = Wire()
    world = wire.world(4)
    wire.round(world, 500)
    for (worker, _), length in zip(world, (500, 501, 500), strict=True):
        worker.write(frame(noise(length, 0))[: kept if length == 501 else None])
    for worker, coordinator in world:
        coordinator.close()
        worker.close()
    assert_warns(wire, ("mismatch.is-an-error", DISAGREE, ["rank 2"]))
    assert tally_words(decoded(wire)) == "3 pass, 1 warning"
    assert "rank 2 sent 501 (f5010000)" in decoded(wire).results[0].seen


def test_a_broadcast_needs_its_barrier():
    wire = Wire()
    world = wire.world(3)
    wire.round(world, 0, result=7)
    assert problems(decoded(wire)) == []
    wire.round(world, 0)
    assert (shapes(decoded(wire)), problems(decoded(wire))) == (
        [[("broadcast", 7), ("barrier", 0)]],
        [],
    )
    wire.round(world, 0, result=7)
    wire.round(world, 7)
    assert_warns(wire, ("mismatch.is-an-error", DISAGREE, ["rank 0"]), status=0)


def test_lengths_that_differ_were_messages_only_if_the_world_goes_on():
    wire = Wire()
    world = wire.world(3)
    wire.round(world, 5)
    wire.round(world, 5, result=6)
    assert_warns(wire, ("mismatch.is-an-error", DISAGREE, ["rank 0"]))
    wire.round(world, 5)
    assert_warns(wire, ("mismatch.is-an-error", DISAGREE, ["rank 0"]), status=0)


def test_results_that_differ_only_in_their_last_element():
    wire = Wire()
    world, values = wire.world(3), noise(5000, 0)
    for worker, _ in world:
        worker.write(frame(values))
    for _, coordinator in world:
        coordinator.write(frame(values))
        values[-1] += 1
    wire.round(world, 5)
    assert_warns(wire, ("allreduce.star", "the workers do not get the same result", ["rank 0"]))


def test_who_leaves_during_a_round():
    wire = Wire()
    (first, to_first), (second, _) = wire.world(3)
    first.write(frame(noise(5, 0)))
    assert problems(decoded(wire)) == []
    assert "during round 1 on port 29500, which waits for rank 2" in decoded(wire).error
    before = list(wire.packets)
    second.close()
    to_first.close()
    assert_warns(wire, ("allreduce.star", "a rank leaves during a round", ["rank 2"]))
    wire.packets, second.sequence = before, second.sequence - 1
    to_first.sequence -= 1
    second.write(frame(noise(5, 0)))
    to_first.close()
    assert_warns(wire, ("allreduce.star", "the coordinator gives up on a round", ["rank 0"]))


@pytest.mark.parametrize(
    ("last", "rule"),
    [
        (frame(noise(50, 0))[:-3], "failure.end-of-stream"),
        (b"\0", "failure.end-of-stream"),
        (b"goodbye\n", "frame.no-extra-bytes"),
    ],
    ids=["cut", "one-byte", "text"],
)
def test_a_stream_that_ends_with_no_whole_frame(last, rule):
    wire = Wire()
    world = wire.world(2)
    wire.round(world, 50)
    world[0][0].write(last)
    world[0][0].close()
    run = decoded(wire)
    assert ([(problem[0], problem[2]) for problem in problems(run)], run.exit_status) == (
        [(rule, ["rank 1"])],
        1,
    )


def test_messages_are_no_rounds_but_their_framing_is_still_judged():
    wire = Wire()
    ((worker, coordinator),) = wire.world(2)
    for _ in range(worlds.MOST_UNANSWERED + 10):
        worker.write(frame(noise(2, 0)))
    assert_warns(wire, ("allreduce.star", "the frames are not rounds", ["rank 1"]))
    coordinator.write(with_count("is big-endian", 9))
    assert decoded(wire).exit_status == 1


def test_a_long_capture_lists_its_first_and_last_rounds(monkeypatch):
    monkeypatch.setattr(worlds, "LISTED_ROUNDS", 3)
    wire = Wire()
    world = wire.world(2)
    for _ in range(40):
        wire.round(world, 1)
    (shown,) = decoded(wire).capture.worlds
    assert [round_.number for round_ in shown.rounds] == [1, 2, 3, *range(31, 41)]
    assert ["...", "27 more"] in [row[:2] for row in views.round_rows(shown)]
    assert sum(member.rounds_slowest for member in shown.members) == shown.round_count == 40


def test_the_command_and_its_four_reports(tmp_path):
    wire = Wire()
    world = wire.world(3)
    wire.round(world, 97)
    world[0][0].write(frame(noise(97, 0)))
    world[1][0].write(with_count("is big-endian", 97))
    (tmp_path / "<b>.pcap").write_bytes(file_of(wire.packets))
    flags = [f"--{name}={name}" for name in ("json", "junit", "markdown", "html")]
    finished = run_command(tmp_path, "decode", "<b>.pcap", *flags)
    assert finished.status == 1
    assert "byte 0 should be 61 (count 97)" in finished.output
    texts = {path.name: path.read_text() for path in tmp_path.iterdir() if path.suffix != ".pcap"}
    for text in [finished.output, *texts.values()]:
        assert "the count is big-endian" in text
    assert all("sum." in text for text in texts.values())
    report = json.loads(texts["json"])
    VALIDATOR.validate(report)
    assert (report["complete"], report["cases"][0]["at_fault"]) == (False, ["rank 2"])
    (shown,) = report["capture"]["worlds"]
    assert [member["rank"] for member in shown["ranks"]] == [0, 1, 2]
    assert [round_["kind"] for round_ in shown["rounds"]] == ["all-reduce", "unfinished"]
    assert ElementTree.fromstring(texts["junit"]).get("failures") == "1"
    assert texts["html"].count('<div class="lane">') == 3
    assert "<b>.pcap" not in texts["html"]


def test_the_command_reads_a_compressed_capture_from_a_pipe():
    data = gzip.compress(file_of(job().packets))
    finished = subprocess.run(
        [*COMMAND, "decode", "-"], input=data, capture_output=True, check=True
    )
    assert (b"3 ranks, 3 rounds" in finished.stdout, finished.stderr) == (True, b"")


def test_the_command_refuses_quickly_and_loses_nothing(tmp_path, monkeypatch):
    with (tmp_path / "huge.pcap").open("wb") as file:
        file.truncate(MAX_CAPTURE_BYTES + 1)
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    for name in ("a.pcap", "b.pcap"):
        (folder / name).write_bytes(file_of([]))
    for words, said in [
        (["../huge.pcap"], "larger than the limit of 16 GiB"),
        (["absent.pcap"], "cannot read absent.pcap: No such file"),
        (["."], "cannot read .: Is a directory"),
        (["a.pcap", "--html", "a.pcap"], "cannot write a.pcap"),
        (["--html", "b.pcap", "a.pcap"], "cannot write b.pcap"),
    ]:
        assert said in refusal_of("decode", *words)
