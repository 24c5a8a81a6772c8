"""Runs the command's own pytest session, isolated from the user's pytest set-up and plugins."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import pytest

from conformance.model.errors import NoVerdictError
from conformance.runner.collection import TRIAL_ATTRIBUTE
from conformance.runner.controller import Controller
from conformance.runner.judge import Judge
from conformance.runner.planning import Plan, selected_cases
from conformance.system.environment import changed_environment
from conformance.system.measuring import coverage_variables
from conformance.system.processes import reaper

_FLAGS = [
    *("--disable-plugin-autoload", "-p", "conformance.system.lean_numpy"),
    *("-p", "conformance.runner.collection", "-p", "xdist", "-p", "timeout"),
    *("-p", "no:cacheprovider", "-p", "no:faulthandler", "-p", "no:logging"),
    *("-p", "no:threadexception", "-p", "no:unittest", "-p", "no:doctest", "-p", "no:subtests"),
    # This plugin would slow the end of a session with full garbage collections.
    *("-p", "no:unraisableexception"),
    *("-W", "ignore::pytest.PytestAssertRewriteWarning"),
    *("--noconftest", "--assert=plain", "--capture=no", "--tb=short", "--max-worker-restart=0"),
]
_USERS_VARIABLES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_TIMEOUT", "PYTEST_XDIST_WORKER")
_SHOWN_LINES = 40


class _Listener:
    """A plugin that registers the controller, and records what goes wrong in pytest itself."""

    def __init__(self, plan: Plan, judge: Judge) -> None:
        self._plan = plan
        self._judge = judge
        self.was_interrupted = False
        self.trouble: list[str] = []
        self.refusal: NoVerdictError | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        controller = Controller(self._plan, self._judge, session.config)
        session.config.pluginmanager.register(controller)
        # Only the settings select cases here, so the background need not wait for collection.
        controller.start_background(selected_cases(self._plan.settings))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and not hasattr(report, TRIAL_ATTRIBUTE):
            self.trouble.append(report.longreprtext)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.trouble.append(report.longreprtext)

    def pytest_internalerror(self, excinfo: Any) -> None:
        # Showing a result can fail, as it does when standard output is full.
        if isinstance(excinfo.value, NoVerdictError):
            self.refusal = excinfo.value

    def pytest_keyboard_interrupt(self, excinfo: Any) -> None:
        # pytest and xdist raise subclasses of KeyboardInterrupt to stop a session early.
        self.was_interrupted = excinfo.type is KeyboardInterrupt


def run_session(plan: Plan, judge: Judge, flags: list[str]) -> None:
    listener, output = _Listener(plan, judge), io.StringIO()
    cases = "conformance.runner.interop.rounds" if plan.settings.interop else "conformance.cases"
    measuring = coverage_variables()
    with (
        tempfile.TemporaryDirectory(prefix="tcpreduce-") as folder,
        # xdist's workers put their working folder on sys.path, so it must not be the user's.
        contextlib.chdir(folder),
        changed_environment(dict.fromkeys(_USERS_VARIABLES) | measuring),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        reaper().watch_folder(folder)
        Path("pytest.ini").touch()
        arguments = [*_FLAGS, *flags, f"--basetemp={folder}/temporary", "--pyargs", cases]
        status = pytest.main(arguments, plugins=[listener])
    if listener.was_interrupted:
        raise KeyboardInterrupt
    if listener.refusal:
        raise listener.refusal
    if listener.trouble or status not in (0, 1, 2):
        lines = ("\n".join(listener.trouble) or output.getvalue()).strip().splitlines()
        raise NoVerdictError("pytest could not run the cases", "", "\n".join(lines[-_SHOWN_LINES:]))
