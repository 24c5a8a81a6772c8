"""Tests a rank's process: what the operating system can do to it, and how it ends."""

from dataclasses import replace

from conformance.cases.deadlines import DISTANT_MILLISECONDS
from conformance.cases.registry import rule, uses_up_process_if, variants
from conformance.cases.samples import READING_VERBS, start_reading
from conformance.harness.expect import expect_frame, setup
from conformance.harness.process_world import ProcessWorld
from conformance.harness.rank import AdapterCall, Rank
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR, WORLD
from conformance.model.violation import CannotRunHere
from conformance.network.buffers import BEYOND_SMALL_BUFFERS
from conformance.spec.oracle import frame, u32
from conformance.system.limits import SPARE_DESCRIPTORS, descriptor_limit

# A port may wait in another way once it has a deadline.
DEADLINES = {"": False, "with-deadline": True}
_OPEN_DESCRIPTORS = 1_100


@rule("process.stop-and-continue", BOTH)
@variants(verb=READING_VERBS, has_deadline=DEADLINES)
@uses_up_process_if("has_deadline")
def test_stopped_while_it_reads(world: World, verb: str, has_deadline: bool) -> None:
    scripted = ScriptedWorld.join(world, 3, rank=_spawn(world, has_deadline))
    inputs = scripted.inputs(5)
    data, peer = frame(scripted.due(inputs)[-1]), scripted.peers[-1]
    reduction = scripted.start_allreduce(inputs) if verb == "allreduce" else None
    call = reduction.call if reduction else scripted.rank.recv(len(scripted.peers) - 1)
    if reduction:
        reduction.deliver_except(len(scripted.peers) - 1)
    for piece in (data[:2], data[2:10], data[10:]):
        _interrupt(call, "for the rest of the frame")
        peer.write(piece, "a piece of the frame")
    if reduction:
        reduction.expect_sum()
    else:
        call.expect_values(scripted.due(inputs)[-1])
    scripted.rank.stop_and_continue()
    scripted.check_usable()


@rule("process.stop-and-continue", BOTH, "send")
@variants(has_deadline=DEADLINES)
@uses_up_process_if("has_deadline")
def test_stopped_while_it_writes(world: World, has_deadline: bool) -> None:
    world.keep_buffers_small()
    scripted = ScriptedWorld.join(world, rank=_spawn(world, has_deadline))
    reader, values = scripted.peers[0], scripted.fresh(BEYOND_SMALL_BUFFERS)
    reader.stop_reading()
    sending = scripted.rank.send(0, values)
    reader.stall(sending.has_replied)
    # The first stop cuts a write short. The second interrupts a write that has sent nothing.
    for _ in range(2):
        scripted.rank.stop_and_continue()
        world.loop.await_idle()
    reader.resume_reading()
    expect_frame(reader, values, during=sending)
    sending.expect_ok()


@rule("process.stop-and-continue", COORDINATOR, "join")
@variants(has_deadline=DEADLINES)
@uses_up_process_if("has_deadline")
def test_stopped_while_it_joins(world: World, has_deadline: bool) -> None:
    joining = world.start_coordinator(3, _spawn(world, has_deadline))
    first = world.scripted_worker(1)
    _interrupt(joining, "for rank 2")
    second = world.connect("scripted 2")
    for piece in (u32(2)[:1], u32(2)[1:]):
        _interrupt(joining, "for rank 2")
        second.write(piece, "a piece of rank 2")
    joining.expect_ok()
    ScriptedWorld(world, joining.rank, [first, second]).check_usable()


@rule("process.many-descriptors", BOTH, "1100")
@variants(has_deadline=DEADLINES)
@uses_up_process_if("has_deadline")
def test_sockets_beyond_the_reach_of_select(world: World, has_deadline: bool) -> None:
    if descriptor_limit() < _OPEN_DESCRIPTORS + SPARE_DESCRIPTORS:
        raise CannotRunHere(f"this host allows only {descriptor_limit()} open files (ulimit -n)")
    world.implementation = replace(world.implementation, open_descriptors=_OPEN_DESCRIPTORS)
    world.keep_buffers_small()
    scripted = ScriptedWorld.check_join(world, 3, rank=_spawn(world, has_deadline))
    receiving, values = start_reading(scripted, "recv", 3)
    scripted.peers[-1].send_frame(values)
    receiving.expect_values(values)
    scripted.check_usable()
    scripted.check_round(BEYOND_SMALL_BUFFERS)


@rule("process.no-checker-report", WORLD, "every-process")
@rule("process.clean-exit", WORLD, "every-process")
def test_an_ordinary_life(world: World) -> None:
    """The runner judges these rules on every process, so this test need only run some."""
    with setup():
        processes = ProcessWorld.of(world, 2)
        processes.check_round(67)
        for upward in (True, False):
            processes.check_transfer(1, world.fresh(3), upward=upward)


def _spawn(world: World, has_deadline: bool) -> Rank:
    rank = world.spawn("rank 0" if world.role == "coordinator" else "the worker")
    if has_deadline:
        rank.offer_deadline(DISTANT_MILLISECONDS)
    return rank


def _interrupt(call: AdapterCall, why: str) -> None:
    call.expect_waiting(why)
    call.rank.stop_and_continue()
    call.expect_waiting(why)
