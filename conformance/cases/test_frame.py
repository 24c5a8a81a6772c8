"""Tests the bytes of a frame."""

from collections.abc import Sequence

from conformance.cases.registry import draws, labelled, rule, uses_up_process, variants
from conformance.cases.samples import (
    DIRECTIONS,
    LENGTHS,
    ODD_LENGTH,
    SPREADS,
    Transfer,
    spread,
    start_bad_round,
    start_reading,
)
from conformance.harness.expect import expect_no_whole_frame, expect_silence, setup
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.search import Search
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR
from conformance.spec.arrays import bits, patterns, spell
from conformance.spec.oracle import u32
from conformance.spec.special_values import SIGNALLING_NANS, SPECIAL_BITS


@rule("frame.count-little-endian", BOTH)
@variants(transfer=DIRECTIONS, count=labelled(3, 258, 66051, 0x81, 0x8102))
def test_each_byte_of_the_count(world: World, transfer: Transfer, count: int) -> None:
    scripted = ScriptedWorld.join(world)
    transfer(scripted, scripted.fresh(count))


@rule("frame.values-little-endian", BOTH)
@variants(transfer=DIRECTIONS)
def test_golden_values(world: World, transfer: Transfer) -> None:
    scripted = ScriptedWorld.join(world)
    transfer(scripted, bits([1, 2.5, -3]))
    transfer(scripted, patterns([0x41020304, 0xC5060708, 0x3D0A0B0C]))


@rule("frame.empty", BOTH)
@variants(transfer=DIRECTIONS)
def test_empty_frames_among_others(world: World, transfer: Transfer) -> None:
    scripted = ScriptedWorld.join(world)
    transfer(scripted, patterns([]))
    for length in (2, 0, 0, 1):
        transfer(scripted, scripted.fresh(length))


@rule("frame.empty", BOTH, "recv-waits")
def test_an_empty_frame_is_not_invented(world: World) -> None:
    scripted = ScriptedWorld.join(world)
    receiving, nothing = start_reading(scripted, "recv", 0)
    scripted.peers[0].send_frame(nothing)
    receiving.expect_values(nothing)


@rule("frame.bits-preserved", BOTH)
@variants(transfer=DIRECTIONS, words=SPECIAL_BITS)
def test_special_values(world: World, transfer: Transfer, words: list[int]) -> None:
    scripted = ScriptedWorld.join(world)
    for length in SPREADS.values():
        transfer(scripted, spread(words, length))
    for word in words:
        transfer(scripted, spread([word], ODD_LENGTH))


@rule("frame.bits-preserved", BOTH, "generated")
@draws
def test_any_bit_patterns(world: World, search: Search) -> None:
    def check() -> None:
        direction = search.draw.choice(list(DIRECTIONS))
        values = search.draw.array_of_up_to(20)
        search.note(f"{direction} {spell(values)}")
        DIRECTIONS[direction](ScriptedWorld.join(world), values)

    search.run(check, examples=20)


@rule("frame.signalling-nan", BOTH)
@variants(transfer=DIRECTIONS)
def test_signalling_nans(world: World, transfer: Transfer) -> None:
    scripted = ScriptedWorld.join(world)
    for length in SPREADS.values():
        transfer(scripted, spread(SIGNALLING_NANS, length))


@rule("frame.any-length", BOTH)
@variants(lengths=LENGTHS)
def test_lengths_at_the_edges(world: World, lengths: Sequence[int]) -> None:
    scripted = ScriptedWorld.join(world)
    for length in lengths:
        scripted.check_both_ways(length)


@rule("frame.any-length", BOTH, "shrinking")
@variants(transfer=DIRECTIONS)
def test_a_short_frame_after_a_long_one(world: World, transfer: Transfer) -> None:
    scripted = ScriptedWorld.join(world)
    for length in (5000, 40, 7, 1, 0, 9, 6000, 2):
        transfer(scripted, scripted.fresh(length))


@rule("frame.any-length", BOTH, "content")
@variants(transfer=DIRECTIONS)
def test_content_means_nothing(world: World, transfer: Transfer) -> None:
    """No value ends a frame, and neither zeros nor a repeated frame may be left out."""
    scripted = ScriptedWorld.join(world)
    every_byte = [0x3F000000 | byte * 0x010101 for byte in range(256)]
    repeated = scripted.fresh(4)
    for values in ([0] * 9, [1, 0, 0], [0x0A0D0A0D, 0, 0xFFFFFFFF, 2], every_byte):
        transfer(scripted, patterns(values))
    for _ in range(3):
        transfer(scripted, repeated)


@rule("frame.no-extra-bytes", BOTH, "close")
@variants(is_used={"unused": False, "used": True})
@uses_up_process
def test_nothing_is_written_at_close(world: World, is_used: bool) -> None:
    for size in (2, 5):
        scripted = ScriptedWorld.join(world.again(), size)
        if is_used:
            with setup():
                scripted.check_usable()
        scripted.shut_down()
        scripted.expect_silence()


@rule("frame.no-extra-bytes", COORDINATOR, "after", size=4, index=1)
@variants(other={"lost-worker": None, "anothers-mismatch": 4})
@rule("frame.no-extra-bytes", BOTH, "after-mismatch", size=2, index=0, other=2)
@uses_up_process
def test_an_error_is_not_sent_to_any_peer(
    world: World, size: int, index: int, other: int | None
) -> None:
    """After a failed round, a peer has received at most the start of a result."""
    scripted, length = ScriptedWorld.join(world, size), 3
    reducing = start_bad_round(scripted, length, other, index)
    with setup():
        reducing.expect_error()
    scripted.shut_down()
    for peer in scripted.peers:
        if not (scripted.is_coordinator and u32(length).startswith(peer.inbox[:4])):
            expect_silence(peer)
        expect_no_whole_frame(peer)


@rule("frame.no-extra-bytes", BOTH, "after-end-of-stream")
@uses_up_process
def test_a_peer_that_fell_silent_gets_no_answer(world: World) -> None:
    scripted = ScriptedWorld.join(world)
    receiving, _ = start_reading(scripted, "recv", 3)
    scripted.peers[0].half_close()
    with setup():
        receiving.expect_error()
    scripted.shut_down()
    scripted.expect_silence()


@rule("frame.no-extra-bytes", COORDINATOR, "after-bad-rank")
@uses_up_process
def test_a_bad_rank_gets_no_answer(world: World) -> None:
    joining = world.start_coordinator(2)
    worker = world.scripted_worker(2)
    with setup():
        joining.expect_error()
    ScriptedWorld(world, joining.rank, [worker]).shut_down()
    expect_silence(worker)
