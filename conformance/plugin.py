"""The pytest plugin, loaded with `-p conformance.plugin`. It leaves other tests alone."""

import shlex
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace

import pytest

from conformance.config import options
from conformance.config.file import from_class, from_command, load_config
from conformance.config.settings import Settings
from conformance.harness.world import World
from conformance.implementations.builtin import REFERENCE
from conformance.model.ending import ProcessEnding
from conformance.model.errors import NoVerdictError
from conformance.reports.escaping import printable, say
from conformance.runner.collection import SHARED, CaseItem
from conformance.runner.controller import Controller
from conformance.runner.judge import Judge
from conformance.runner.planning import Plan, make_plan, settings_from, with_scenarios
from conformance.testing import world as own_world
from conformance.testing.checkers import CheckerWatch

pytest_plugins = ["pytest_tcpreduce", "conformance.runner.collection"]

_PREFIX = "tcpreduce-"
_OPTIONS = {
    "implementation": {"metavar": "NAME", "help": "a built-in or configured name"},
    "command": {"metavar": "COMMAND", "help": "an adapter's command line"},
    **options.PYTHON,
    **options.CHOOSING,
    **options.JUDGING,
}
# The world behind a test that is a user's own case.
_OWN = pytest.StashKey[World]()
_CHECKERS = pytest.StashKey[CheckerWatch]()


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
        # The session may have none of our tests, so only those are stopped.
        refused = Settings(refusal=printable(str(error)))
        plan = Plan(refused, refused, {})
    config.pluginmanager.register(Controller(plan, Judge(plan.settings), config))


@pytest.fixture
def world(request: pytest.FixtureRequest) -> Iterator[own_world.WorldFixture]:
    """Starts an adapter and scripted peers for one test, and ends them afterwards."""
    with own_world.PATCHES.lifted():
        shared = request.config.stash[SHARED]
        settings = shared.built_settings(request.session)
        started = World(settings.implementations[0], "world", settings.timeout)
    rerun = shlex.join(["pytest", *request.config.invocation_params.args])

    def to_session(ending: ProcessEnding) -> None:
        shared.on_bad_end(replace(ending, origin=request.node.nodeid, rerun=rerun))

    checkers = CheckerWatch(started, to_session)
    request.node.stash[_OWN], request.node.stash[_CHECKERS] = started, checkers
    yield own_world.WorldFixture(started)
    with own_world.PATCHES.lifted():
        started.close()
        checkers.end_test()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    # A patch of an earlier test's session fixture may still be in force.
    with own_world.PATCHES.lifted() if isinstance(item, CaseItem) else nullcontext():
        yield
    if own := item.stash.get(_OWN, None):
        own_world.finish(own)
        with own_world.PATCHES.lifted():
            failure = item.stash[_CHECKERS].failure()
        if failure:
            pytest.fail(failure, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and call.when == "call" and (own := item.stash.get(_OWN, None)):
        title = printable(f"transcript of {own.implementation.name}")
        report.sections.append((title, own_world.evidence(own)))
    return report


def _has_options(config: pytest.Config) -> bool:
    given = options.without_prefix(config.option, _OPTIONS, _PREFIX)
    return any(value == "" or value for value in vars(given).values())


def _plan_from_options(config: pytest.Config) -> Plan:
    given = options.without_prefix(config.option, _OPTIONS, _PREFIX)
    choices = [it for it in (given.command, given.implementation, given.python) if it is not None]
    flags = "--tcpreduce-command, --tcpreduce-implementation and --tcpreduce-python"
    # A CI variable that is not set must not quietly judge the reference instead.
    if not all(it.strip() for it in choices):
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
        # There is nothing to check, and the session may have none of our tests.
        return Plan(wanted, wanted, {})
    return make_plan(wanted, given.known_failures, say)
