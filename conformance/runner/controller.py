"""The pytest hooks of the one process that sees every report, with or without xdist."""

import os
from collections.abc import Generator, Iterable
from typing import Any

import pytest

from conformance.model.case import Case
from conformance.model.results import CaseResult
from conformance.reports.escaping import printable
from conformance.reports.text import describe
from conformance.runner.background import BackgroundProcess, for_the_background
from conformance.runner.channels import unpacked
from conformance.runner.collection import SHARED, TRIAL_ATTRIBUTE, CaseItem, Shared
from conformance.runner.judge import Judge
from conformance.runner.planning import Plan, cases_of
from conformance.system.cores import useful_workers

_STOPPING = "stopping after a process that ended badly"


class Controller:
    def __init__(self, plan: Plan, judge: Judge, config: pytest.Config) -> None:
        self._plan = plan
        self._judge = judge
        self._options = config.option
        self._shared = config.stash[SHARED] = Shared(
            plan.settings, judge.hang_budget, judge.endings.add
        )
        self._background: BackgroundProcess | None = None
        self._config = config

    def start_background(self, cases: Iterable[Case]) -> None:
        """For those of the session's cases that belong there, unless it has been started."""
        settings, options = self._plan.settings, self._options
        if self._background or options.collectonly:
            return
        if cases := for_the_background(list(cases), settings, bool(options.maxfail)):
            # Workers may be on other hosts, and these cases all run on this one.
            workers = min(len(getattr(options, "tx", [])), useful_workers())
            trials = self._shared.background_trials
            self._background = BackgroundProcess(
                cases, settings, workers, trials, self._judge.endings.add
            )

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """A local worker shares our builds; one on another host makes its own."""
        is_local, hangs = bool(node.gateway.spec.popen), node.gateway.newchannel()
        self._judge.hang_budget.share_over(hangs)
        endings = node.gateway.newchannel()
        endings.setcallback(lambda text: self._judge.endings.add(unpacked(text)))
        node.workerinput.update(
            tcpreduce_endings=endings,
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
        self.start_background(
            case for case in cases_of(self._plan.settings) if case.id in parameters
        )

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.start_background(it.case for it in session.items if isinstance(it, CaseItem))

    def pytest_report_header(self) -> str:
        names = ", ".join(it.name for it in self._plan.settings.implementations)
        names = "nothing" if self._plan.settings.refusal else names
        return printable(f"tcpreduce: cases and the world fixture test {names}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Afterwards, wait for the last processes, and report on all as on one more test."""
        try:
            outcome = yield
        except BaseException as stop:
            # pytest and xdist stop at a failure by raising their own subclasses.
            if type(stop) is not KeyboardInterrupt:
                self._report_endings(session)
            raise
        self._report_endings(session)
        return outcome

    def _report_endings(self, session: pytest.Session) -> None:
        self._shared.end_processes()
        if self._background:
            self._background.finish()
        for result in self._judge.whole_run_results():
            if result.outcome != "pass":
                session.ihook.pytest_runtest_logreport(report=self._report_of(result))

    def _report_of(self, result: CaseResult) -> pytest.TestReport:
        name, gates = result.case.id, result.exit_status(strict=self._plan.settings.strict)
        extras: dict[str, Any] = {TRIAL_ATTRIBUTE: ""}
        if not gates:
            extras["wasxfail"] = printable(result.diagnosis or result.full_message)
        outcome: Any = "failed" if gates else "skipped"
        text, place = "\n".join(describe(result)), ("tcpreduce", None, name)
        return pytest.TestReport(f"tcpreduce::{name}", place, {}, outcome, text, "call", **extras)

    def _stop_at_bad_ending(self) -> None:
        plugins = self._config.pluginmanager
        if distributed := plugins.get_plugin("dsession"):
            distributed.shouldstop = distributed.shouldstop or _STOPPING
        elif session := plugins.get_plugin("session"):
            session.shouldfail = _STOPPING

    def pytest_unconfigure(self) -> None:
        if self._background:
            self._background.stop()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Put the explanation in the report, before pytest shows it."""
        if text := getattr(report, TRIAL_ATTRIBUTE, None):
            trial = self._shared.background_trials.with_evidence(unpacked(text))
            result = self._judge.conclude(trial)
            if self._options.maxfail == 1 and self._judge.endings.has_failed:
                self._stop_at_bad_ending()
            # Reports are kept until the session ends, and the evidence can be large.
            setattr(report, TRIAL_ATTRIBUTE, "")
            if report.failed:
                report.longrepr = "\n".join(describe(result))
            elif hasattr(report, "wasxfail"):
                report.wasxfail = printable(result.diagnosis or result.full_message)
