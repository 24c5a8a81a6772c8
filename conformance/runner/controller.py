"""The pytest hooks of the one process that sees every report, with or without xdist."""

import os
from collections.abc import Iterable
from typing import Any

import pytest

from conformance.cases.registry import all_cases
from conformance.model.case import Case
from conformance.reports.escaping import printable
from conformance.reports.text import describe
from conformance.runner.background import BackgroundProcess, for_the_background
from conformance.runner.collection import SHARED, TRIAL_ATTRIBUTE, CaseItem, Shared
from conformance.runner.judge import Judge
from conformance.runner.planning import Plan
from conformance.runner.trial import Trial
from conformance.system.cores import useful_workers


class Controller:
    def __init__(self, plan: Plan, judge: Judge, config: pytest.Config) -> None:
        self._plan = plan
        self._judge = judge
        self._options = config.option
        self._shared = config.stash[SHARED] = Shared(plan.settings, judge.hang_budget)
        self._background: BackgroundProcess | None = None

    def start_background(self, cases: Iterable[Case]) -> None:
        """For those of the session's cases that belong there, unless it has been started."""
        settings, options = self._plan.settings, self._options
        if self._background or options.collectonly:
            return
        if cases := for_the_background(list(cases), settings, bool(options.maxfail)):
            # Workers may be on other hosts, and these cases all run on this one.
            workers = min(len(getattr(options, "tx", [])), useful_workers())
            trials = self._shared.background_trials
            self._background = BackgroundProcess(cases, settings, workers, trials)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """A local worker shares our builds; one on another host makes its own."""
        is_local, hangs = bool(node.gateway.spec.popen), node.gateway.newchannel()
        self._judge.hang_budget.share_over(hangs)
        node.workerinput.update(
            tcpreduce_settings=(self._plan.settings if is_local else self._plan.unbuilt).to_json(),
            tcpreduce_parent=os.getpid() if is_local else None,
            tcpreduce_hangs=hangs,
            tcpreduce_trials=node.gateway.newchannel(),
        )

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodeready(self, node: Any) -> None:
        """Not earlier: execnet drops what arrives on a channel that the worker has yet to get."""
        self._shared.background_trials.pass_on_over(node.workerinput["tcpreduce_trials"])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        parameters = {node_id.rpartition("[")[2].partition("]")[0] for node_id in ids}
        self.start_background(case for case in all_cases() if case.id in parameters)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.start_background(it.case for it in session.items if isinstance(it, CaseItem))

    def pytest_report_header(self) -> str:
        names = ", ".join(it.name for it in self._plan.settings.implementations)
        names = "nothing" if self._plan.settings.refusal else names
        return printable(f"tcpreduce: cases and the world fixture test {names}")

    def pytest_unconfigure(self) -> None:
        if self._background:
            self._background.stop()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Put the explanation in the report, before pytest shows it."""
        if text := getattr(report, TRIAL_ATTRIBUTE, None):
            trial = self._shared.background_trials.with_evidence(Trial.from_text(text))
            result = self._judge.conclude(trial)
            # Reports are kept until the session ends, and the evidence can be large.
            setattr(report, TRIAL_ATTRIBUTE, "")
            if report.failed:
                report.longrepr = "\n".join(describe(result))
            elif hasattr(report, "wasxfail"):
                report.wasxfail = printable(result.diagnosis or result.full_message)
