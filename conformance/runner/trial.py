"""Runs one case and settles its outcome. The judge only explains that outcome afterwards."""

import inspect
import os
import time
import traceback
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from conformance.cases.registry import body_of
from conformance.cases.test_files import play_file
from conformance.config.settings import Settings
from conformance.harness.search import Search
from conformance.harness.world import World
from conformance.model.case import FILE_ROLE, Case
from conformance.model.ending import WHOLE_RUN_CASES
from conformance.model.results import CaseResult, failure_of
from conformance.model.violation import CannotRunHere, Violation
from conformance.reports.summary import count_of_cases
from conformance.runner.interop.rounds import play
from conformance.system.limits import HostLimitError, limit_that_caused, task_shortage

ONLY_WHEN_REUSED = "it fails only in a reused process, and passes in a fresh one"
# A correct port can fail in these ways if the host does not let it start a thread.
_SHORTAGE_SYMPTOMS = ("error", "crash", "hang")


@dataclass(frozen=True)
class Trial:
    """One run of a case: its result, and the violation if the judge has yet to explain it."""

    result: CaseResult
    violation: Violation | None = None


def try_case(case: Case, world: World, settings: Settings) -> Trial:
    if settings.interop:
        return run_trial(case, world, partial(play, world, case, settings), settings)
    if case.role == FILE_ROLE:
        return run_trial(
            case, world, partial(play_file, world, *settings.scenarios[case.variant]), settings
        )
    seed = settings.seed << 32 | zlib.crc32(os.fsencode(case.id))
    search = Search(world, seed, 0 if settings.is_known_failure(case) else settings.shrink_seconds)
    body, offered = body_of(case), {"world": world, "search": search}
    wanted = {name: offered[name] for name in offered.keys() & inspect.signature(body).parameters}
    return run_trial(case, world, partial(body, **wanted), settings)


def run_trial(case: Case, world: World, body: Callable[[], object], settings: Settings) -> Trial:
    def whole_case() -> None:
        body()
        world.finish()

    start = time.monotonic()
    violation, earlier_cases = None, 0
    try:
        violation = world.attempt(whole_case)
        # A failure in a reused process is tried again in a fresh one. A checker's report needs
        # no second attempt, because it is a fault in any process.
        may_need_reuse = violation and violation.kind != "unsupported" and not violation.report
        if may_need_reuse and world.pool.earlier_cases:
            world.pool.spares = None
            when_fresh = world.attempt(whole_case)
            earlier_cases = 0 if when_fresh else world.pool.earlier_cases
            violation = when_fresh or violation
        result = (
            failure_of(case, violation) if violation else CaseResult(case, "pass", note=world.note)
        )
        if violation and violation.kind in _SHORTAGE_SYMPTOMS and (limit := task_shortage()):
            raise HostLimitError(limit)
    except CannotRunHere as reason:
        result = CaseResult(case, "skipped", message=str(reason))
    except Exception as error:
        violation, result = None, _no_verdict(case, error)
    result = replace(result, seconds=time.monotonic() - start, pairs=frozenset(world.pairs))
    report = violation.report if violation else None
    if result.outcome == "pass" and settings.is_known_failure(case) and case not in WHOLE_RUN_CASES:
        result = passed_though_listed(result, settings)
    elif violation and (
        settings.is_known_failure(case) or (report and settings.is_known_failure(report.case))
    ):
        result = replace(result, outcome="known-failure")
    if violation and earlier_cases:
        trigger, rerun = f"after {count_of_cases(earlier_cases)}", settings.rerun_with_reuse()
        result = replace(
            result, is_only_when_reused=True, needs_reuse=True, diagnosis=ONLY_WHEN_REUSED
        )
        # The judge gets no violation, because its experiments would pass in fresh processes.
        return Trial(replace(result, trigger=trigger, rerun=rerun))
    if result.outcome != "pass":
        result = replace(result, rerun=settings.rerun_command(result))
    # A checker's report needs no explaining: it says more than the judge's experiments could.
    return Trial(result, None if report else violation)


def passed_though_listed(result: CaseResult, settings: Settings) -> CaseResult:
    message = f"it is listed as a known failure, but passed: {settings.advice_on_stale_list()}"
    return replace(result, outcome="unexpected-pass", message=message)


def _no_verdict(case: Case, error: Exception) -> CaseResult:
    if limit := limit_that_caused(error):
        return CaseResult(case, "error", message=f"{limit} for this case", diagnosis=limit)
    message = f"the suite itself failed: {error!r}"
    return CaseResult(case, "error", message=message, log=traceback.format_exc())
