"""A pytest plugin that makes each case an item. The controller and every xdist worker load it.

PYTEST_DONT_REWRITE: without this marker, pytest warns that `conformance.plugin` has already
imported this module.
"""

import gc
import os
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest

from conformance.cases.order import running_order
from conformance.cases.registry import cases_of_test, is_hold
from conformance.cases.test_files import play_file
from conformance.config.settings import Settings
from conformance.implementations.builtin import prepare
from conformance.model.case import Case
from conformance.model.ending import ProcessEnding
from conformance.model.results import CaseResult
from conformance.reports.escaping import printable, say
from conformance.runner.background import BackgroundTrials, background_cases
from conformance.runner.channels import packed, tell
from conformance.runner.hang_budget import HangBudget
from conformance.runner.interop import rounds
from conformance.runner.interop.pairings import interop_cases
from conformance.runner.trial import Trial, try_case
from conformance.runner.worlds import world_for
from conformance.system.exits import await_exits
from conformance.system.processes import exit_with_parent
from conformance.system.spares import Spares

# A pytest report carries its case's trial in this attribute.
TRIAL_ATTRIBUTE = "tcpreduce_trial"
# pytest-timeout ends a case after this many timeouts. Every wait has its own deadline, so only a
# bug in the harness gets that far.
_BACKSTOP_TIMEOUTS = 400


@dataclass
class Shared:
    """The state that all the items in one pytest process share."""

    settings: Settings
    hang_budget: HangBudget
    on_bad_end: Callable[[ProcessEnding], None]
    background_trials: BackgroundTrials = field(default_factory=BackgroundTrials)
    spares: Spares = field(default_factory=Spares)

    def end_processes(self) -> None:
        self.spares.close()
        await_exits()

    def built_settings(self, session: pytest.Session) -> Settings:
        """Return the settings with every adapter built, or fail the test if there is no port.

        Only a worker on another host still has anything to build.
        """
        if self.settings.refusal:
            session.shouldstop = "tcpreduce has no implementation to test"
            pytest.fail(self.settings.refusal, pytrace=False)
        built = [
            prepare(port, self.settings.rust_source, say) for port in self.settings.implementations
        ]
        self.settings = replace(self.settings, implementations=built)
        return self.settings


SHARED = pytest.StashKey[Shared]()


class CaseItem(pytest.Item):
    """The item of one case. It has no fixtures, so the case runs the same in the background."""

    def __init__(self, *, case: Case, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.case = case
        # A deferred item is a background case that comes after every item that starts adapters.
        self.is_deferred = False
        self.trial: Trial | None = None

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        """Show only the message of a failed case, since pytest is slow to format a traceback."""
        if isinstance(excinfo.value, pytest.fail.Exception) and self.trial:
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def runtest(self) -> None:
        shared = self.config.stash[SHARED]
        settings = shared.built_settings(self.session)
        if not shared.hang_budget.allows(self.case):
            pytest.skip("not run: too many cases have hung")
        if self.case.id in shared.background_trials.case_ids:
            if self.is_deferred:
                shared.end_processes()
            self.trial = shared.background_trials.wait_for(self.case)
        else:
            with world_for(self.case, settings, shared.spares, shared.on_bad_end) as world:
                self.trial = try_case(self.case, world, settings)
            shared.hang_budget.charge(self.trial.result)
        result = self.trial.result
        message = printable(result.full_message)
        if result.exit_status(strict=settings.strict):
            pytest.fail(message, pytrace=False)
        if result.outcome == "skipped":
            pytest.skip(message)
        if result.outcome != "pass":
            pytest.xfail(message)


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if worker_input := getattr(config, "workerinput", None):
        settings = Settings.from_json(worker_input["tcpreduce_settings"])
        shared = config.stash[SHARED] = Shared(
            settings,
            HangBudget(settings),
            lambda ending: tell([worker_input["tcpreduce_endings"]], packed(ending)),
        )
        shared.hang_budget.share_over(worker_input["tcpreduce_hangs"])
        shared.background_trials.receive_over(worker_input["tcpreduce_trials"])
        if worker_input["tcpreduce_parent"] == os.getppid():
            # Otherwise a local worker would run on for seconds after its controller is killed.
            exit_with_parent()


def pytest_sessionfinish(session: pytest.Session) -> None:
    """End the last adapters, so that a worker sends their endings before it counts as finished."""
    if shared := session.config.stash.get(SHARED, None):
        shared.end_processes()


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> list[CaseItem] | None:
    settings = collector.config.stash[SHARED].settings
    if settings.interop and obj is rounds.play:
        cases = interop_cases([port.name for port in settings.implementations])
    elif obj is play_file:
        cases = settings.file_cases
    elif not (cases := cases_of_test(obj)):
        return None
    backstop = _BACKSTOP_TIMEOUTS * max(settings.timeout, 5) * (10 if settings.thorough else 1)
    timeout = pytest.mark.timeout(0 if settings.debug else backstop)
    items = [
        CaseItem.from_parent(collector, name=f"{name}[{case.id}]", case=case)
        for case in filter(settings.selects, cases)
    ]
    for item in items:
        item.add_marker(timeout)
    return items


# This hook runs last, so that it sees only the items that `-k` and other filters have left.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    shared, stops_early = config.stash[SHARED], bool(config.option.maxfail)
    case_items = [item for item in items if isinstance(item, CaseItem)]
    other_items = [item for item in items if not isinstance(item, CaseItem)]
    cases = [item.case for item in case_items]
    in_background = set(background_cases(cases, shared.settings, stops_early))

    for item in case_items:
        # Background cases go last, so that no worker waits while there is work. A run that stops
        # early keeps the usual order, because that decides which failure is reported.
        item.is_deferred = item.case in in_background and not stops_early

    def place(item: CaseItem) -> tuple[bool, tuple[int, ...]]:
        return item.is_deferred, running_order(item.case, is_hold(item.case))

    items[:] = [
        *other_items,
        *(case_items if shared.settings.interop else sorted(case_items, key=place)),
    ]
    if hasattr(config, "workerinput") and not other_items:
        # Everything loaded so far lives as long as this worker, so garbage collection can skip it.
        gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Attach the trial, which xdist carries to the controller with the report."""
    report = yield
    if not isinstance(item, CaseItem):
        return report
    if item.trial:
        setattr(report, TRIAL_ATTRIBUTE, packed(item.trial))
        item.trial = None
    elif report.failed and not item.config.stash[SHARED].settings.refusal:
        message, log = "the suite itself failed", report.longreprtext
        result = CaseResult(item.case, "error", message=message, log=log)
        setattr(report, TRIAL_ATTRIBUTE, packed(Trial(result)))
    return report
