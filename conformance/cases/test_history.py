"""Tests what piles up over time: calls, bytes, joins, and frames that nobody has read."""

from collections import deque
from itertools import cycle, product

from conformance.cases.registry import holds, rule, variants
from conformance.cases.samples import Amount, check_sends_to_a_stalled_reader
from conformance.harness.expect import example
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR
from conformance.network.buffers import BEYOND_SMALL_BUFFERS
from conformance.spec.arrays import Bits
from conformance.spec.oracle import frame

# Each amount is just past a likely size of a table or a counter.
_ROUNDS = Amount(2_100, 66_000)
_JOINS = Amount(140, 1_100)
_LONG_FRAMES = Amount(8, 4_400)
_BAD_CALLS = Amount(300, 66_000)
_LATE_ROUNDS = Amount(140, 1_100)
_BACKLOG = Amount(4_300, 67_000)
_BACKLOG_OF_ROUNDS = Amount(300, 17_000)
_BACKLOG_OF_LONG_FRAMES = Amount(140, 4_400)
_BACKLOG_FOR_EACH_OF_MANY = Amount(135, 1_100)
_LONG_BACKLOG_FOR_EACH = Amount(21, 130)
_LONG = 2**14 + 1
_LONGEST_ROUND = 4_200
_BATCHES = 200
_LATE_SECONDS = 0.055
# A backlog is the length of its frames, and their number.
Backlog = tuple[int, Amount]


@rule("history.long-life", BOTH, "many-calls")
def test_many_calls_and_bytes_on_one_connection(world: World) -> None:
    """Over 2^24 bytes move each way, or 2^32 in a thorough run.

    The rounds take every length in turn, so they hit the boundary of any small chunk size.
    """
    scripted = ScriptedWorld.join(world)
    rounds, long_lengths = _ROUNDS.of(world), cycle([20_011, 270_001, 66_013, 140_009])
    for number in range(rounds):
        length = number % _LONGEST_ROUND
        scripted.check_round(length)
        if number % (rounds // _LONG_FRAMES.of(world)) == 0:
            length = next(long_lengths)
            scripted.check_round(length)
        if length > _LONGEST_ROUND or world.thorough or number % 8 == 0:
            scripted.check_both_ways(length)
        scripted.forget_calls()


@rule("history.long-life", BOTH, "many-joins")
def test_many_transports_in_one_process(world: World) -> None:
    for life in range(_JOINS.of(world)):
        with example(f"transport {life + 1:,} of one process"):
            scripted = ScriptedWorld.check_join(world.again(), 2 + life % 2)
            scripted.check_allreduce(scripted.inputs(life % 7, exact=True))


@rule("history.long-life", BOTH, "many-bad-calls")
def test_many_calls_with_a_bad_index(world: World) -> None:
    scripted = ScriptedWorld.join(world)
    for number in range(_BAD_CALLS.of(world)):
        call = scripted.rank.recv(1) if number % 2 else scripted.rank.send(1, scripted.fresh(2))
        call.expect_error()
        scripted.forget_calls()
    scripted.check_usable()


@rule("history.long-life", BOTH, "always-late")
@holds
def test_a_peer_that_is_late_in_every_round(world: World) -> None:
    """A port that adapts to a straggler must still add in rank order."""
    scripted = ScriptedWorld.join(world, 4)
    late, rounds = scripted.peers[0], _LATE_ROUNDS.of(world)
    # In the first half of the rounds the whole frame is late, and then only its end.
    for cut in [0] * (rounds // 2) + [2, 6] * (rounds // 4):
        reduction = scripted.start_allreduce(scripted.inputs(67))
        reduction.deliver_except(0)
        data = frame(reduction.due[0])
        late.write(data[:cut], "the start of a frame")
        world.loop.await_idle(until=reduction.call.has_replied)
        world.loop.pause(_LATE_SECONDS)
        late.write(data[cut:], "the rest" if cut else None)
        reduction.expect_sum()
        scripted.forget_calls()


@rule("history.backlog", BOTH)
@variants(shape={"short-frames": (5, _BACKLOG), "long-frames": (_LONG, _BACKLOG_OF_LONG_FRAMES)})
def test_a_deep_backlog_on_one_peer(world: World, shape: Backlog) -> None:
    length, depth = shape
    scripted = ScriptedWorld.join(world, 3)
    frames = [scripted.fresh(length - number % 3) for number in range(depth.of(world))]
    _check_backlogs(scripted, {0: frames})


@rule("history.backlog", COORDINATOR, "across-peers")
@variants(
    size_and_shape={
        "short": (34, (250, _BACKLOG_FOR_EACH_OF_MANY)),
        "long": (16, (4 * _LONG, _LONG_BACKLOG_FOR_EACH)),
    }
)
def test_backlogs_that_are_deep_only_together(
    world: World, size_and_shape: tuple[int, Backlog]
) -> None:
    size, (length, depth) = size_and_shape
    scripted = ScriptedWorld.join(world, size)
    lengths = [length - number * 37 % 200 for number in range(depth.of(world))]
    indices = reversed(range(len(scripted.peers) - 1))
    _check_backlogs(scripted, {index: [*map(scripted.fresh, lengths)] for index in indices})


@rule("history.backlog", BOTH, "repeats")
def test_equal_frames_that_wait_together(world: World) -> None:
    """Equal frames may share a buffer, which must not be reused while any of them is unread."""
    scripted = ScriptedWorld.join(world)
    peer = scripted.peers[0]
    for length in (0, 3, 300, 5_000, _LONG):
        unread = deque([scripted.fresh(length)] * 3)
        for values in unread:
            peer.send_frame(values)
        for turn in range(8):
            peer.await_effect(0)
            scripted.rank.recv(0).expect_values(unread.popleft())
            if turn < 5:
                unread.append(unread[-1] if turn == 2 else scripted.fresh(length))
                peer.send_frame(unread[-1])


@rule("history.backlog", COORDINATOR, "rounds")
def test_a_worker_that_is_many_rounds_ahead(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    rounds = [scripted.inputs(1 + number % 9) for number in range(_BACKLOG_OF_ROUNDS.of(world))]
    for inputs in rounds:
        scripted.peers[1].send_frame(inputs[2])
    scripted.peers[1].await_effect(0.01)
    for inputs in rounds:
        reduction = scripted.start_allreduce(inputs)
        reduction.deliver_except(1)
        reduction.expect_sum()


@rule("history.backlog", COORDINATOR, "equal-rounds")
def test_frames_of_one_length_that_wait_while_a_round_does(world: World) -> None:
    scripted = ScriptedWorld.join(world, 4)
    for length, late in product((3, 300, 5_000, 2 * _LONG), (0, 2)):
        rounds = [scripted.inputs(length) for _ in range(3)]
        for inputs, index in product(rounds, {0, 1, 2} - {late}):
            scripted.peers[index].send_frame(inputs[index + 1])
        for inputs in rounds:
            reduction = scripted.start_allreduce(inputs)
            reduction.call.expect_waiting(f"for rank {late + 1}", seconds=0)
            scripted.peers[late].send_frame(inputs[late + 1])
            reduction.expect_sum()


@rule("history.backlog", BOTH, "outgoing")
@variants(shape={"short": (60, _BACKLOG), "long": (4 * _LONG, _BACKLOG_OF_LONG_FRAMES)})
def test_sends_that_pile_up_behind_a_stalled_reader(world: World, shape: Backlog) -> None:
    """A port that queues its writes must block when its queue is full, and drop nothing."""
    length, depth = shape
    world.keep_buffers_small()
    filling = [_LONG] * (BEYOND_SMALL_BUFFERS // _LONG + 1)
    lengths = filling + [length] * depth.of(world)
    check_sends_to_a_stalled_reader(ScriptedWorld.join(world), lengths)


def _check_backlogs(scripted: ScriptedWorld, backlogs: dict[int, list[Bits]]) -> None:
    """Let peers write their backlogs, which are keyed by peer index. Then `recv` every frame.

    Most frames arrive while a coordinator waits for its last peer. A port's queue may go wrong only
    once its head has moved, so a first batch is read before that. A last batch arrives while the
    queue is being emptied.
    """
    last = len(scripted.peers) - 1
    turns = [
        dict(zip(backlogs, turn, strict=True)) for turn in zip(*backlogs.values(), strict=True)
    ]
    batch = 1 + len(turns) // _BATCHES

    def write(chosen: list[dict[int, Bits]]) -> None:
        for turn in chosen:
            for index, values in turn.items():
                scripted.peers[index].send_frame(values)
        scripted.world.loop.await_idle(0.005)

    def read(chosen: list[dict[int, Bits]]) -> None:
        for turn in chosen:
            for index, values in turn.items():
                scripted.rank.recv(index).expect_values(values)

    write(turns[: 2 * batch])
    read(turns[:batch])
    receiving = scripted.rank.recv(last) if last else None
    write(turns[2 * batch : -batch])
    if receiving:
        values = scripted.fresh(3)
        scripted.peers[last].send_frame(values)
        receiving.expect_values(values)
        for _ in range(2):
            scripted.check_recv(scripted.fresh(3), last)
            scripted.check_send(scripted.fresh(3), last)
    read(turns[batch : 3 * batch])
    write(turns[-batch:])
    read(turns[3 * batch :])
    scripted.check_usable()
