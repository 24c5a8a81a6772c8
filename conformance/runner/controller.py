"""The pytest hooks of the controller: the one process that sees every report.

The controller starts the background process, connects xdist's workers if there are any, and
passes each trial to the judge.
"""

import os
from collections.abc import Generator, Iterable
from typing import Any

import pytest

from conformance.model.case import Case
from conformance.reports.escaping import printable
from conformance.reports.text import describe
from conformance.runner.background import BackgroundProcess, background_cases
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
        self._shared = config.stash[SHARED] = Shared(
            plan.settings, judge.hang_budget, judge.endings.add
        )
        self._background: BackgroundProcess | None = None
        self._config = config

    def start_background(self, cases: Iterable[Case]) -> None:
        """Start the background process, if it is not yet running and any of these cases need it."""
        settings, options = self._plan.settings, self._config.option
        if self._background or options.collectonly:
            return
        if cases := background_cases(list(cases), settings, bool(options.maxfail)):
            # Some workers may be on other hosts, but all background cases run on this host.
            workers = min(len(getattr(options, "tx", [])), useful_workers())
            trials = self._shared.background_trials
            self._background = BackgroundProcess(
                cases, settings, workers, trials, self._judge.endings.add
            )

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Give a worker its settings and channels. A remote worker must make its own builds."""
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
        """Start sending trials. execnet would drop any sent before the worker has the channel."""
        self._shared.background_trials.send_over(node.workerinput["tcpreduce_trials"])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        parameters = {node_id.rpartition("[")[2].partition("]")[0] for node_id in ids}
        self.start_background(
            case for case in cases_of(self._plan.settings) if case.id in parameters
        )

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.start_background(item.case for item in session.items if isinstance(item, CaseItem))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Call `finish` after the last test, unless the user has interrupted the run."""
        try:
            outcome = yield
        except BaseException as stop:
            # pytest and xdist raise subclasses of KeyboardInterrupt to stop a session early.
            if type(stop) is not KeyboardInterrupt:
                self.finish(session)
            raise
        self.finish(session)
        return outcome

    def finish(self, session: pytest.Session) -> None:
        """Wait until every adapter has ended, so that the judge has all the endings."""
        self._shared.end_processes()
        if self._background:
            self._background.finish()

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
        """Pass the trial to the judge, and put its explanation in the report for pytest to show."""
        if text := getattr(report, TRIAL_ATTRIBUTE, None):
            trial = self._shared.background_trials.with_evidence(unpacked(text))
            result = self._judge.conclude(trial)
            if self._config.option.maxfail == 1 and self._judge.endings.has_failed:
                self._stop_at_bad_ending()
            # Reports are kept until the session ends, and the evidence can be large.
            setattr(report, TRIAL_ATTRIBUTE, "")
            if report.failed:
                report.longrepr = "\n".join(describe(result))
            elif hasattr(report, "wasxfail"):
                report.wasxfail = printable(result.diagnosis or result.full_message)
