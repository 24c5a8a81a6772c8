"""Runs a call in a world of ranks: packs it, sends it to the keeper and judges the result."""

import math
import sys
from pickle import dumps, loads
from typing import Any

from conformance.testing import keeper_client, mocks, preferences, rank_coverage, startup, verdict
from conformance.testing.baseline import Survey, SurveyJob, loaded_modules
from conformance.testing.failure import RankFailure
from conformance.testing.messages import Order, WorldReport
from conformance.testing.parcel import pack_parcel
from conformance.testing.pickling import RankFunction
from conformance.testing.surroundings import RankJob, Surroundings

# These libraries are slow to import and known to survive a fork, so the fork servers preload them
# once the caller uses them. The user's own modules are never preloaded: each rank imports them, as
# it would under a launcher.
_PRELOADED_IF_USED = ("coverage", "hypothesis", *(["torch"] if sys.platform == "linux" else []))


def launch(call: RankFunction, world_size: int, timeout: float | None) -> list[Any]:
    """Return the value of each rank, or raise what `verdict.conclude` raises."""
    __tracebackhide__ = True
    modules = loaded_modules()
    surroundings = Surroundings()
    parcel, original_mocks = pack_parcel(
        call, world_size, modules, lambda job: _survey(job, surroundings)
    )
    job = RankJob(parcel, preferences.current, rank_coverage.current_settings())
    is_live = _is_live()
    world = _run("rank", world_size, (surroundings, job), float(timeout or math.inf), is_live)
    if is_live or not verdict.is_failure(world.ranks):
        keeper_client.echo(world.output)
    for rank in world.ranks:
        mocks.record_calls(original_mocks, rank.records.mock_calls)
    return verdict.conclude(world.ranks, world.allowed)


def _survey(job: SurveyJob, surroundings: Surroundings) -> list[Survey]:
    __tracebackhide__ = True
    world = _run("survey", 2, (surroundings, job), math.inf, False)
    if verdict.is_failure(world.ranks):
        first = verdict.in_order_of_blame(world.ranks)[:1]
        problem = "a new process could not import the test's modules"
        raise RankFailure(f"{problem}\n\n{verdict.sections(first)}", first[0].number)
    return [loads(rank.outcome.payload or b"") for rank in world.ranks]


def _run(module: str, size: int, job: object, timeout: float, is_live: bool) -> WorldReport:
    __tracebackhide__ = True
    order = Order(
        f"{__package__}.{module}",
        size,
        dumps(job),
        timeout,
        preferences.current.last_moment or math.inf,
        is_live,
        tuple(name for name in _PRELOADED_IF_USED if startup.imported(name)),
        startup.ENVIRON.get("PYTHONHASHSEED") or "random",
    )
    return keeper_client.carry_out(order)


def _is_live() -> bool:
    """True if the ranks' output should be echoed as it comes, because nothing captures it."""
    if preferences.current.captures_output is None:
        return "PYTEST_CURRENT_TEST" not in startup.ENVIRON
    return not preferences.current.captures_output
