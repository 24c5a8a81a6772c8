"""The pytest plugin, loaded with `-p conformance.plugin`.

It runs the suite's cases in a user's own pytest session, and provides the `world` fixture and the
`--tcpreduce-*` options. It does not affect other tests.
"""

import shlex
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import pytest

from conformance.config import options
from conformance.config.file import from_class, from_command, load_config
from conformance.config.settings import Settings
from conformance.harness.world import World
from conformance.implementations.builtin import REFERENCE
from conformance.model.ending import ProcessEnding
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult
from conformance.reports.escaping import printable, say
from conformance.reports.text import describe
from conformance.runner.collection import SHARED, CaseItem
from conformance.runner.controller import Controller
from conformance.runner.judge import Judge
from conformance.runner.planning import Plan, make_plan, settings_from, with_scenarios
from conformance.testing import world as world_fixture
from conformance.testing.checkers import CheckerWatch

pytest_plugins = ["pytest_tcpreduce", "conformance.runner.collection"]

_PREFIX = "tcpreduce-"
_OPTIONS = {
    "implementation": {
        "metavar": "NAME",
        "help": "test this built-in or configured implementation",
    },
    "command": {"metavar": "COMMAND", "help": "test the adapter that this command starts"},
    **options.PYTHON,
    **options.CHOOSING,
    **options.JUDGING,
}
# A test that uses the `world` fixture keeps its World and its CheckerWatch under these keys.
_WORLD = pytest.StashKey[World]()
_CHECKERS = pytest.StashKey[CheckerWatch]()


class _PluginController(Controller):
    """Adds the header and the whole-run results to pytest's output. The command prints its own."""

    def pytest_report_header(self) -> str:
        names = ", ".join(port.name for port in self._plan.settings.implementations)
        names = "nothing" if self._plan.settings.refusal else names
        return printable(f"tcpreduce: cases and the world fixture test {names}")

    def finish(self, session: pytest.Session) -> None:
        """Add a test report for each checker's finding, and one for all unclean exits."""
        super().finish(session)
        for result in self._judge.whole_run_results():
            if result.outcome != "pass":
                session.ihook.pytest_runtest_logreport(report=self._report_of(result))

    def _report_of(self, result: CaseResult) -> pytest.TestReport:
        name, gates = result.case.id, result.exit_status(strict=self._plan.settings.strict)
        extras: dict[str, Any] = {}
        if not gates:
            extras["wasxfail"] = printable(result.diagnosis or result.full_message)
        outcome: Any = "failed" if gates else "skipped"
        text, place = "\n".join(describe(result)), ("tcpreduce", None, name)
        return pytest.TestReport(f"tcpreduce::{name}", place, {}, outcome, text, "call", **extras)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(
        parser.getgroup("tcpreduce", "tcpreduce conformance").addoption, _OPTIONS, _PREFIX
    )


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if hasattr(config, "workerinput"):
        return
    try:
        plan = _plan_from_options(config)
    except NoVerdictError as error:
        if _has_options(config):
            pytest.exit(printable(str(error)), returncode=2)
        # The session may have no tests that need a port. Only such tests get the error.
        refused = Settings(refusal=printable(str(error)))
        plan = Plan(refused, refused, {})
    config.pluginmanager.register(_PluginController(plan, Judge(plan.settings), config))


@pytest.fixture
def world(request: pytest.FixtureRequest) -> Iterator[world_fixture.WorldFixture]:
    """Starts an adapter and scripted peers for one test, and ends them afterwards."""
    with world_fixture.PATCHES.lifted():
        shared = request.config.stash[SHARED]
        settings = shared.built_settings(request.session)
        started = World(settings.implementations[0], "world", settings.timeout)
    rerun = shlex.join(["pytest", *request.config.invocation_params.args])

    def report_ending(ending: ProcessEnding) -> None:
        shared.on_bad_end(replace(ending, origin=request.node.nodeid, rerun=rerun))

    checkers = CheckerWatch(started, report_ending)
    request.node.stash[_WORLD], request.node.stash[_CHECKERS] = started, checkers
    yield world_fixture.WorldFixture(started)
    with world_fixture.PATCHES.lifted():
        started.close()
        checkers.end_test()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    # A session fixture of an earlier test may have left patches that would disturb a case.
    with world_fixture.PATCHES.lifted() if isinstance(item, CaseItem) else nullcontext():
        yield
    if started := item.stash.get(_WORLD, None):
        world_fixture.finish(started)
        with world_fixture.PATCHES.lifted():
            failure = item.stash[_CHECKERS].failure()
        if failure:
            pytest.fail(failure, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and call.when == "call" and (started := item.stash.get(_WORLD, None)):
        title = printable(f"transcript of {started.implementation.name}")
        report.sections.append((title, world_fixture.evidence(started)))
    return report


def _has_options(config: pytest.Config) -> bool:
    """True if any `--tcpreduce-*` option differs from its default, even by being empty."""
    given = options.without_prefix(config.option, _OPTIONS, _PREFIX)
    return any(value not in (None, False, 0, []) for value in vars(given).values())


def _plan_from_options(config: pytest.Config) -> Plan:
    given = options.without_prefix(config.option, _OPTIONS, _PREFIX)
    choices = [
        choice
        for choice in (given.command, given.implementation, given.python)
        if choice is not None
    ]
    flags = "--tcpreduce-command, --tcpreduce-implementation and --tcpreduce-python"
    # An unset CI variable gives an empty value, which must not fall back on the reference.
    if not all(choice.strip() for choice in choices):
        raise NoVerdictError(f"{flags} cannot be empty")
    if len(choices) > 1:
        raise NoVerdictError(f"give only one of {flags}")
    try:
        command = shlex.split(given.command or "")
    except ValueError as error:
        raise NoVerdictError(f"--tcpreduce-command: {error}") from None
    names = [given.implementation] if given.implementation else []
    if command:
        implementation = from_command(command)
    elif given.python:
        implementation, names = from_class(given.python), ["--python", given.python]
    else:
        known = load_config(given.config)
        # As in `pytest port/tests`, pytest may have been started outside the project.
        known = known if known.path else load_config(start=config.rootpath)
        implementation = known.find(*names) if names else known.default()
        names = [implementation.name]
    wanted = settings_from(given, [implementation], names, command)
    wanted = replace(with_scenarios(wanted, []), shows_log=config.option.capture == "no")
    if implementation is REFERENCE and not (given.case or given.known_failures):
        # The reference needs no build or preflight, and the session may never use it.
        return Plan(wanted, wanted, {})
    return make_plan(wanted, given.known_failures, say)
