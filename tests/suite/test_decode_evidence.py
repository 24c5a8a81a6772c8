"""Tests when `decode` has enough evidence for a verdict, and what it says otherwise."""

import struct
from dataclasses import replace

import pytest

from conformance.spec.arrays import bits, noise
from conformance.spec.oracle import frame, u32
from tests.suite.fixtures.captures import (
    PORT,
    SHAPE,
    Wire,
    assert_clean,
    close,
    decoded,
    file_of,
    job,
    problems,
    refusal,
    shapes,
)

OTHER_PORT = 7000
QUESTION = struct.pack("!6H", 0, 0, 1, 0, 0, 0) + b"\x07example\x03org\0\0\1\0\1"
TEXT = b"some words of a request."
# For each protocol: the pieces that the client writes, and the server's reply.
PROTOCOLS = {
    "dns": ([struct.pack("!H", len(QUESTION)) + QUESTION], b"\0\x1d" + QUESTION),
    "big-endian length": ([struct.pack(">I", len(TEXT)), TEXT], b"\0\0\0\4done"),
    "big-endian length, no reply": ([struct.pack(">I", len(TEXT)), TEXT], b""),
    "little-endian length": ([u32(len(TEXT)), TEXT], u32(8) + b"all done"),
    "little-endian length, no reply": ([u32(len(TEXT)), TEXT], b""),
    "length of 8 bytes": ([struct.pack("<Q", len(TEXT)), TEXT], struct.pack("<Q", 4) + b"done"),
    "length that counts itself": ([u32(36) + u32(1) + bytes(28)], u32(20) + bytes(16)),
    "version": ([u32(1), TEXT], b"welcome, friend"),
    "zeros": ([u32(0), TEXT], b"welcome, friend"),
    "line": ([b"12\n"], b"144\n"),
}
BIG_ENDIAN_FRAME = struct.pack(">I", 9) + frame(noise(9, 0))[4:]


def speak(wire, name):
    pieces, reply = PROTOCOLS[name]
    client, server = wire.connect(port=OTHER_PORT)
    for piece in pieces:
        client.write(piece)
    server.write(reply)
    close([(client, server)])


@pytest.mark.parametrize("name", PROTOCOLS)
def test_another_protocol_neither_passes_nor_fails_nor_spoils_a_world(name):
    alone, beside = Wire(), job()
    speak(alone, name)
    speak(beside, name)
    assert "--port" in refusal(alone)
    assert decoded(alone, OTHER_PORT).exit_status != 0
    assert_clean(beside)


def joins(wire, port):
    close(wire.world(3, port))


def hangs(wire, port):
    world = wire.world(3, port)
    wire.round(world, 5)
    world[0][0].write(frame(noise(5, 0)))


def hangs_in_a_count(wire, port):
    world = wire.world(2, port)
    wire.round(world, 5)
    world[0][0].write(u32(5)[:2])


def lacks_a_barrier(wire, port):
    world = wire.world(2, port)
    wire.round(world, 5)
    wire.round(world, 0, result=5)


def resets(wire, port):
    world = wire.world(3, port)
    wire.round(world, 5)
    world[1][0].reset()


def is_reset_in_a_frame(wire, port):
    world = wire.world(2, port)
    wire.round(world, 50)
    world[0][0].write(frame(noise(50, 0))[:30])
    world[0][0].reset()


def loses_a_rank(wire, port):
    world = wire.world(3, port)
    wire.round(world, 5)
    world[0][0].write(frame(noise(5, 0)))
    close(world[::-1])


def loses_a_rank_that_is_not_seen(wire, port):
    worker, coordinator = wire.connect(2, port)
    worker.write(frame(noise(50, 0)))
    coordinator.write(frame(noise(50, 1))[:30])
    coordinator.close()


def disagrees(wire, port):
    world = wire.world(3, port)
    wire.round(world, 5)
    for length, (worker, _) in enumerate(world, 5):
        worker.write(frame(noise(length, 0)))
    close(world)


def does_not_wait(wire, port):
    for pair in wire.world(3, port):
        wire.round([pair], 0)


def lacks_a_packet(wire, port):
    world = wire.world(2, port)
    world[0][0].write(frame(noise(5, 0)))
    world[0][1].sequence += 24
    wire.round(world, 5)


def lacks_its_announcement(wire, port):
    world = wire.world(2, port)
    wire.packets.pop()
    wire.round(world, 5)


def checks_a_layout(wire, port, answers=(b"ok\0\0",)):
    ((worker, coordinator),) = world = wire.world(2, port)
    wire.round(world, 5)
    worker.write(u32(0))
    coordinator.write(u32(2) + b"layout\na")
    for answer in answers:
        worker.write(u32(len(answer) // 4) + answer)
        coordinator.write(u32(len(answer) // 4) + answer)
    close(world)


def fails_a_layout(wire, port):
    checks_a_layout(wire, port, [b"they differ."])


def leaves_a_layout(wire, port):
    checks_a_layout(wire, port, [])


def swaps_bytes_after_zeros(wire, port):
    world = wire.world(2, port)
    for number in range(16):
        values = noise(40, 0).byteswap() if number > 8 else bits([0] * 40)
        for end in world[0]:
            end.write(frame(values))


def began_earlier(wire, port):
    world = wire.world(2, port)
    del wire.packets[-3:]
    wire.round(world, 5)


TROUBLES = {
    joins: "joined, and finished no round",
    hangs: "ends during round 2 on port 7000, which waits for rank 2",
    hangs_in_a_count: "ends during round 2",
    lacks_a_barrier: "ends during round 3",
    resets: "rank 2 on port 7000 reset its connection",
    is_reset_in_a_frame: "a stream ends inside a frame",
    loses_a_rank: "a rank leaves during a round",
    loses_a_rank_that_is_not_seen: "a stream ends inside a frame",
    disagrees: "the ranks disagree on the length",
    does_not_wait: "was answered before rank 2 sent its frame",
    lacks_a_packet: "it lacks packets",
    lacks_its_announcement: "it lacks packets",
    fails_a_layout: "check_layout failed in round 3",
    leaves_a_layout: "ends during round 3",
    swaps_bytes_after_zeros: "the values are big-endian",
    began_earlier: "it starts in mid-stream",
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_trouble_gives_no_verdict_alone_or_beside_a_good_world(trouble):
    alone = Wire()
    trouble(alone, OTHER_PORT)
    for port in (None, OTHER_PORT):
        run = decoded(alone, port)
        assert (run.exit_status, TROUBLES[trouble] in run.error) == (2, True), run.error
        assert ("allreduce.star", "pass") not in [
            (result.case.rule.id, result.outcome) for result in run.results
        ]
    for port in (PORT, OTHER_PORT):
        wire = job()
        trouble(wire, port)
        assert decoded(wire).exit_status == 2
    assert decoded(wire, PORT).exit_status == 0


@pytest.mark.parametrize("port", [PORT, OTHER_PORT])
@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_certain_fault_stands_whatever_else_is_in_doubt(trouble, port):
    wire = Wire()
    ((worker, coordinator),) = wire.world(2)
    worker.write(BIG_ENDIAN_FRAME)
    coordinator.reset()
    trouble(wire, port)
    run = decoded(wire)
    assert (run.exit_status, problems(run)[0][1]) == (1, "the count is big-endian")


@pytest.mark.parametrize("written", [BIG_ENDIAN_FRAME, b"goodbye\n"], ids=["count", "text"])
def test_a_fault_stands_if_another_worker_cannot_be_read(written):
    wire = Wire()
    world = wire.world(3)
    wire.round(world, 9)
    world[0][0].sequence += 40
    world[1][0].write(written)
    close(world)
    run = decoded(wire)
    assert (run.exit_status, [ranks for _, _, ranks in problems(run)]) == (1, [["rank 2"]])
    assert "it lacks packets" in run.remarks[-1]


def test_a_wrong_rank_beside_a_good_world():
    wire = job()
    worker, _ = wire.connect(port=OTHER_PORT)
    worker.write(struct.pack(">I", 1))
    assert f"--port {OTHER_PORT} judges that port" in refusal(wire)
    assert decoded(wire, OTHER_PORT).exit_status == 1
    worker.write(frame(noise(5, 0)))
    run = decoded(wire)
    assert (run.exit_status, problems(run)[0][1]) == (1, "the rank is big-endian")


def test_a_frame_after_a_huge_rank_is_not_taken_for_a_health_check():
    wire = job()
    wire.connect(2**32 - 1)[0].write(frame(noise(5, 0)))
    assert "far out of range" in decoded(wire).error


@pytest.mark.parametrize("answer", [b"ok\0\0", b""])
def test_a_layout_on_which_the_ranks_agree(answer):
    wire = Wire()
    checks_a_layout(wire, PORT, [answer])
    assert decoded(wire, strict=True).exit_status == 0


def test_a_mismatch_where_the_file_is_cut_does_not_pass():
    wire = Wire()
    disagrees(wire, PORT)
    assert "disagree on the length" in decoded(file_of(wire.packets[:-3])[:-9]).error


@pytest.mark.parametrize("has_left", [False, True])
def test_rank_zero_is_surely_at_fault_only_if_no_worker_has_walked_out(has_left):
    """With two clocks, a worker's close may seem to come after the failure that it caused."""
    wire = Wire()
    world = wire.world(3)
    for worker, _ in world:
        worker.write(frame(noise(50, 0)))
    world[0][1].write(frame(noise(50, 1))[:30])
    world[0][1].close()
    worker, coordinator = world[1]
    leaver = worker if has_left else coordinator
    leaver.close()
    assert decoded(wire).exit_status == (2 if has_left else 1)


def test_a_reset_after_a_close_is_no_trouble():
    wire = Wire()
    world = wire.world(2)
    wire.round(world, 5)
    world[0][0].close()
    world[0][1].reset()
    assert decoded(wire, strict=True).exit_status == 0


def of_rank(packets, rank):
    client = next(packet.source for packet in packets if packet.payload == u32(rank))
    return [packet for packet in packets if client in (packet.source, packet.destination)]


def merged(packets, skew):
    """Return the merged captures of two workers' machines, whose clocks differ by `skew`."""
    shifted = [replace(packet, time=packet.time + skew) for packet in of_rank(packets, 2)]
    return file_of(sorted(of_rank(packets, 1) + shifted, key=lambda packet: packet.time))


@pytest.mark.parametrize("skew", [-3600, -2e-3, -1e-4, 1e-4, 2e-3, 3600])
@pytest.mark.parametrize("start_up", [0, 0.1])
def test_two_clocks_are_named_and_no_rank_is_blamed(skew, start_up):
    """Rank 2 leaves, so rank 0 stops inside its answer to rank 1."""
    wire = Wire()
    world = wire.world(3)
    wire.pause(start_up)
    wire.round(world, 5)
    for worker, _ in world:
        worker.write(frame(noise(50, 0)))
    world[1][0].close()
    world[0][1].write(frame(noise(50, 1))[:30])
    world[0][1].close()
    said = refusal(merged(wire.packets, skew))
    assert "two clocks" in said
    assert "editcap -t" in said


def test_one_file_after_the_other():
    wire = job()
    packets = [replace(packet, time=100 * packet.time) for packet in wire.packets]
    for first, second in [(1, 2), (2, 1)]:
        assert "reordercap" in refusal(file_of(of_rank(packets, first) + of_rank(packets, second)))


def translated(packet, old, new):
    def change(address):
        return new if address == old else address

    return replace(packet, source=change(packet.source), destination=change(packet.destination))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (("10.0.0.1", PORT), ("172.17.0.2", PORT)),
        (("10.0.0.1", PORT), ("172.17.0.2", 80)),
        (("10.0.0.1", PORT), ("10.0.0.1", 80)),
        (("10.0.0.1", 40000), ("192.0.2.1", 61000)),
        (None, None),
    ],
    ids=["address", "address-and-port", "port", "worker", "bridge"],
)
def test_a_packet_that_is_seen_twice_counts_once(old, new):
    pairs = [(packet, translated(packet, old, new)) for packet in job().packets]
    # The coordinator's packets pass the two capture points in the opposite order.
    ordered = [pair[::-1] if pair[0].source[1] == PORT else pair for pair in pairs]
    assert assert_clean(file_of([packet for pair in ordered for packet in pair])).remarks == []


def test_copies_from_both_sides_of_nat_may_be_far_apart():
    packets = job(first_sequence=2**31).packets
    worker = of_rank(packets, 1)
    late = [translated(packet, worker[0].source, ("192.0.2.1", 61000)) for packet in worker]
    assert_clean(file_of(packets + [replace(packet, time=packet.time + 1) for packet in late]))


def test_equal_sequence_numbers_alone_make_no_copy():
    packets = job().packets
    again = [translated(packet, ("10.0.0.1", PORT), ("10.0.0.2", PORT)) for packet in packets]
    again = [replace(packet, time=packet.time + 1) for packet in again]
    assert shapes(decoded(file_of(packets + again))) == SHAPE * 2


@pytest.mark.parametrize("host", ["127.0.0.1", "10.0.9.1"])
def test_workers_may_reach_the_coordinator_at_different_addresses(host):
    wire = Wire()
    for _ in range(2):
        wire.host = "10.0.0.1"
        first = wire.connect(1)
        wire.host = host
        wire.round([first, wire.connect(2)], 3)
    run = decoded(wire)
    assert ([len(world.members) for world in run.capture.worlds], run.exit_status) == ([3, 3], 0)


def test_a_worker_that_reaches_the_coordinator_at_another_port():
    wire = Wire()
    wire.round([wire.connect(1), wire.connect(2, OTHER_PORT)], 3)
    assert "NAT" in refusal(wire)


@pytest.mark.parametrize("order", ["a1 a2 b1 b2", "a1 b1 b2 a2", "a1 b2 a2 b1", "a1 b2 b1 a2"])
def test_two_machines_may_use_the_same_port(order):
    wire, worlds = Wire(), {"a": [], "b": []}
    for name, rank in order.split():
        wire.host = f"fd00::{name}"
        worlds[name].append(wire.connect(int(rank)))
    wire.round(worlds["a"], 3)
    wire.round(worlds["b"], 4)
    run = decoded(wire, strict=True)
    assert (sorted(shapes(run)), run.exit_status) == ([[("all-reduce", 3)], [("all-reduce", 4)]], 0)
