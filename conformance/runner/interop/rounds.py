"""The steps of the interop cases, with one function for each rule."""

from collections.abc import Callable, Sequence

from conformance.config.settings import Settings
from conformance.harness.process_world import ProcessWorld
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import Case
from conformance.model.implementation import Implementation
from conformance.spec.arrays import INFINITY, LARGEST, SIGN, Bits, patterns

# The members are in rank order, so the first is the coordinator.
Members = Sequence[Implementation]

PAIR_ONLY_RULE = "frame.values-little-endian"
_SPECIAL_VALUES = patterns([SIGN, 1, 0x807FFFFF, LARGEST, INFINITY, 0x7FC12345])


def against_scripted_peers(world: World, members: Members) -> None:
    """Test each side against a scripted peer, which catches a mistake that both sides share."""
    coordinator, worker = world.spawn_all([("rank 0", members[0]), ("rank 1", members[1])])
    as_coordinator = ScriptedWorld.join(world, rank=coordinator, role="coordinator")
    world.move_to_new_port()
    as_worker = ScriptedWorld.join(world, rank=worker, role="worker")
    for sender, receiver in ((as_worker, as_coordinator), (as_coordinator, as_worker)):
        for length in (258, 0, 3):
            values = world.fresh(length)
            sender.check_send(values)
            receiver.check_recv(values)
        # The round is empty, so that only the framing is tested and not the arithmetic.
        sender.check_round(0)


def transfer(world: World, members: Members) -> None:
    processes = ProcessWorld(world, members).join(range(len(members) - 1, 0, -1))
    arrays: list[Bits] = [processes.fresh(length) for length in (3, 0, 258, 70_001)]
    for worker in range(1, len(members)):
        for values in (*arrays, _SPECIAL_VALUES):
            processes.check_transfer(worker, values, upward=True)
            processes.check_transfer(worker, values, upward=False)


def allreduce(world: World, members: Members) -> None:
    # A second worker of the same kind makes the order and the precision of the sum matter.
    processes = ProcessWorld(world, [*members, members[-1]] if len(members) == 2 else members)
    processes.join(range(len(processes.ranks) - 1, 0, -1))
    for length in (67, 0, 300_001, 1):
        processes.check_round(length)
    processes.check_allreduce([_SPECIAL_VALUES] * len(processes.ranks))


def mismatch(world: World, members: Members) -> None:
    for odd_length in (3, 5):
        processes = ProcessWorld(world.again(), members).join()
        processes.check_round(4)
        processes.check_mismatch([4] * (len(members) - 1) + [odd_length])


def bad_rank(world: World, members: Members) -> None:
    size = len(members)
    processes = ProcessWorld(world, members)
    joining = world.start_coordinator(size, processes.ranks[0])
    for number in range(1, size - 1):
        processes.join_worker(joining, processes.ranks[number], number, size).expect_ok()
    # The last worker announces a rank that is out of range. Its own join may succeed or fail.
    processes.join_worker(joining, processes.ranks[-1], size, size + 1)
    joining.expect_error()
    ProcessWorld(world.again(), members).join()


STEPS_BY_RULE: dict[str, Callable[[World, Members], None]] = {
    PAIR_ONLY_RULE: against_scripted_peers,
    "frame.any-length": transfer,
    "allreduce.real-processes": allreduce,
    "mismatch.is-an-error": mismatch,
    "join.rank-in-range": bad_rank,
}


def members_of(case: Case, settings: Settings) -> Members:
    everyone = {port.name: port for port in settings.implementations}
    coordinator, worker = case.variant.split("+")
    return [
        everyone[coordinator],
        *([everyone[worker]] if case.role == "pair" else everyone.values()),
    ]


def play(world: World, case: Case, settings: Settings) -> None:
    STEPS_BY_RULE[case.rule.id](world, members_of(case, settings))
