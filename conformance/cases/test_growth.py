"""Looks for leaks by measuring a port's descriptors, threads and memory from outside.

Growth alone is no leak, since pools fill and heaps settle. So a case measures after each *stretch*
of work, and each stretch is as long as all the work before it. Only a resource that grows in every
stretch is leaking. A *life* is one transport, from its join to its close.
"""

from collections.abc import Callable
from dataclasses import dataclass

from conformance.cases.pasts import failed_a_join, lost_a_peer_inside_a_frame, met_a_mismatch
from conformance.cases.registry import holds, measures_growth, rule, variants
from conformance.cases.samples import STRAYS
from conformance.harness.expect import setup
from conformance.harness.rank import Rank
from conformance.harness.scripted_world import ScriptedWorld
from conformance.harness.world import World
from conformance.model.case import BOTH, COORDINATOR
from conformance.model.violation import CannotRunHere, Check, fail

_CHECKS = {"descriptors": Check.DESCRIPTORS, "threads": Check.THREADS, "memory": Check.MEMORY}
# The case stops after this much growth, which could otherwise harm the host.
_MOST_MEMORY = 2**31
_LARGE_GROWTH = 2**26
_STEADY_RATE_RATIO = 1.5
_MEMORY_LENGTH = 2**14
_BRIEF_MILLISECONDS = 10


@dataclass(frozen=True)
class GrowthCheck:
    """How often to repeat a step, and how much growth counts. Messages call the steps `unit`."""

    unit: str
    # These are the numbers of steps in the first stretch and in the longest. A warm-up of
    # `shortest` steps comes before the first.
    shortest: int
    longest: int
    # This is the least growth per step that counts, for each resource.
    rates: dict[str, float]


@rule("growth.over-calls", BOTH, "descriptors-and-threads")
@measures_growth
def test_short_rounds_leave_nothing(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3 if world.thorough else 2)

    def step(number: int) -> None:
        scripted.check_round(number % 9)
        if number % 32 == 0:
            scripted.check_usable()
        scripted.forget_calls()

    shortest, longest = (8_192, 32_768) if world.thorough else (512, 4_096)
    rates = dict.fromkeys(("descriptors", "threads"), 1 / 512)
    _expect_steady(scripted.rank, step, GrowthCheck("rounds", shortest, longest, rates))


@rule("growth.over-calls", BOTH, "memory")
@measures_growth
def test_long_frames_leave_nothing(world: World) -> None:
    scripted = ScriptedWorld.join(world)

    def step(number: int) -> None:
        # Each length is new and far from the last, to expose a cache of buffers keyed by length.
        length = 1_024 + number * 20_251 % (2 * _MEMORY_LENGTH)
        scripted.check_both_ways(length)
        scripted.check_round(length)
        scripted.forget_calls()

    shortest = 1_024 if world.thorough else 32
    _expect_steady(
        scripted.rank, step, GrowthCheck("sets of calls", shortest, 2_048, {"memory": 2_048})
    )


def _was_used(world: World) -> None:
    scripted = ScriptedWorld.join(world, 3)
    scripted.check_usable()
    scripted.check_round(4 * _MEMORY_LENGTH)


def _met_strays(world: World) -> None:
    """Play a join among strays. Some hang up, and some are still connected at the end."""
    joining = world.start_coordinator(2)
    for words, closes in STRAYS.values():
        if stray := world.try_to_connect("scripted stray"):
            stray.write(words, "no rank")
            if closes:
                stray.close()
            world.loop.await_idle(until=joining.has_replied)
    world.late_worker(1)
    joining.wait()


def _timed_out(world: World) -> None:
    """Play a join that fails under a deadline, and then a call that times out."""
    rank = world.spawn("the adapter")
    if not rank.offer_deadline(_BRIEF_MILLISECONDS):
        raise CannotRunHere("the adapter takes no deadline, so nothing times out")
    if world.role == "worker":
        world.start_worker(1, 2, rank).expect_error()
        world.listen()
        joining = world.start_worker(1, 2, rank)
    else:
        joining = world.start_coordinator(3, rank)
        world.late_worker(1)
        joining.expect_error()
        world.move_to_new_port()
        joining = world.start_coordinator(2, rank)
        world.late_worker(1)
    if joining.succeeds():
        rank.allreduce(world.fresh(3)).expect_error()


@rule("growth.over-joins", BOTH, "used")
@measures_growth
def test_closed_transports_leave_nothing(world: World) -> None:
    _expect_steady_over_lives(world, _was_used, {"memory": 2**16})


@rule("growth.over-joins", COORDINATOR)
@variants(life={"failed-join": failed_a_join, "strays": _met_strays})
@rule("growth.over-joins", BOTH)
@variants(life={"mismatch": met_a_mismatch, "lost-peer": lost_a_peer_inside_a_frame})
@measures_growth
def test_troubled_transports_leave_nothing(world: World, life: Callable[[World], None]) -> None:
    _expect_steady_over_lives(world, life, {})


@rule("growth.over-joins", BOTH, "timeout")
@holds
@measures_growth
def test_timeouts_leave_nothing(world: World) -> None:
    _expect_steady_over_lives(world, _timed_out, {})


def _expect_steady_over_lives(
    world: World, life: Callable[[World], None], more_rates: dict[str, float]
) -> None:
    """Check that descriptors, threads and the resources in `more_rates` level off over many lives.

    Memory can be judged only if each life makes enough garbage for a collector to run.
    """

    def step(_: int) -> None:
        life(world)
        world.finish()

    rank = world.spawn("the adapter")
    world.finish()
    rates = {"descriptors": 0.25, "threads": 0.25, **more_rates}
    longest = 1_024 if more_rates else 256
    _expect_steady(rank, step, GrowthCheck("joins", 64 if world.thorough else 8, longest, rates))


def _expect_steady(rank: Rank, step: Callable[[int], None], check: GrowthCheck) -> None:
    def holdings_after(first: int, last: int) -> dict[str, int]:
        with setup():
            for number in range(first, last):
                step(number)
        rank.loop.await_idle()
        return rank.process.holdings()

    done = check.shortest
    samples = [holdings_after(0, done)]
    # For each resource that has grown in every stretch, this lists its growth per step in each.
    rates: dict[str, list[float]] = {name: [] for name in check.rates}
    while (
        rates
        and done <= check.longest
        and samples[-1]["memory"] - samples[0]["memory"] < _MOST_MEMORY
    ):
        samples.append(holdings_after(done, 2 * done))
        for name in list(rates):
            rates[name].append((samples[-1][name] - samples[-2][name]) / done)
            if rates[name][-1] < check.rates[name]:
                del rates[name]
        done *= 2
    for name, history in rates.items():
        if name != "memory" or _is_memory_leak(history, done // 2):
            what = "bytes of memory" if name == "memory" else name
            seen = (
                f"it had {samples[0][name]:,} {what} after {check.shortest:,} {check.unit},"
                f" and {samples[-1][name]:,} after {done:,}"
            )
            fail(_CHECKS[name], "wrong", f"the adapter's {name} to level off", seen)


def _is_memory_leak(rates: list[float], last_stretch: int) -> bool:
    """Return True if memory grew at a steady rate, or by a lot in the last stretch.

    A garbage-collected heap grows in bursts, and more and more slowly.
    """
    is_large = rates[-1] * last_stretch > _LARGE_GROWTH and 4 * rates[-1] > max(rates[-3:])
    return is_large or max(rates[-4:]) < _STEADY_RATE_RATIO * min(rates[-4:])
