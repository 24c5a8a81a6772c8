"""The pytest plugin, loaded with `-p conformance.plugin`. It leaves other tests alone."""

import gc
import inspect
import os
import shlex
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

from conformance.cases.order import running_order
from conformance.cases.registry import is_hold
from conformance.harness.generation import Search
from conformance.harness.world import World
from conformance.implementations.builtin import REFERENCE, prepare
from conformance.model.case import Case
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult
from conformance.reports.text import describe, printable, say
from conformance.runner import options
from conformance.runner.config import from_class, from_command, load_config
from conformance.runner.hang_budget import HangBudget
from conformance.runner.holds import Holder, HoldTrials
from conformance.runner.judge import Judge
from conformance.runner.planning import Plan, make_plan, settings_from
from conformance.runner.session import JUDGE, PLAN, TRIAL_ATTRIBUTE
from conformance.runner.settings import SETTINGS, Settings
from conformance.runner.trial import Trial, run_trial
from conformance.runner.worlds import world_for
from conformance.system.processes import exit_with_parent
from conformance.system.spares import Spares
from conformance.testing import world as own_world
from conformance.testing.marker import parameters_of

pytest_plugins = ["pytest_tcpreduce"]

_PREFIX = "tcpreduce-"
_OPTIONS = {
    "implementation": {"metavar": "NAME", "help": "a built-in or configured name"},
    "command": {"metavar": "COMMAND", "help": "an adapter's command line"},
    **options.PYTHON,
    **options.CHOOSING,
    **options.JUDGING,
}
_BUDGET = pytest.StashKey[HangBudget]()
_HOLDS = pytest.StashKey[HoldTrials]()
_SPARES = pytest.StashKey[Spares]()
# The world behind a test that is a user's own case.
_OWN = pytest.StashKey[World]()
_TRIAL = pytest.StashKey[Trial]()
# Every wait has its own deadline, so this only catches a fault of the harness.
_BACKSTOP_TIMEOUTS = 400


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(
        parser.getgroup("tcpreduce", "tcpreduce conformance").addoption, _OPTIONS, _PREFIX
    )


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config, stash = session.config, session.config.stash
    stash[_HOLDS], stash[_SPARES] = HoldTrials(), Spares()
    config.add_cleanup(stash[_SPARES].close)
    if orders := getattr(config, "workerinput", None):
        stash[SETTINGS] = Settings.from_json(orders["tcpreduce_settings"])
        stash[_BUDGET] = HangBudget(stash[SETTINGS])
        stash[_BUDGET].share_over(orders["tcpreduce_hangs"])
        orders["tcpreduce_holds"].setcallback(lambda message: stash[_HOLDS].add(*message))
        if orders["tcpreduce_parent"] == os.getppid():
            # It would go on for seconds after its controller is killed.
            exit_with_parent()
        return
    if PLAN not in stash:
        try:
            stash[PLAN] = _plan_from_options(config)
        except NoVerdictError as error:
            if _has_options(config):
                pytest.exit(printable(str(error)), returncode=2)
            # The session may have none of our tests, so only those are stopped.
            refused = Settings(refusal=printable(str(error)))
            stash[PLAN] = Plan(refused, refused, {})
        stash[JUDGE] = Judge(stash[PLAN].settings)
    stash[SETTINGS], stash[_BUDGET] = stash[PLAN].settings, stash[JUDGE].hang_budget
    config.pluginmanager.register(_Controller(stash[PLAN], stash[JUDGE], stash[_HOLDS]))


class _Controller:
    """The hooks of the one process that sees every report, with or without xdist."""

    def __init__(self, plan: Plan, judge: Judge, holds: HoldTrials) -> None:
        self._plan = plan
        self._judge = judge
        self._holds = holds
        self._holder = Holder(plan.settings, holds)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """A local worker shares our builds; one on another host makes its own."""
        is_local, channel = bool(node.gateway.spec.popen), node.gateway.newchannel()
        self._judge.hang_budget.share_over(channel)
        node.workerinput.update(
            tcpreduce_settings=(self._plan.settings if is_local else self._plan.unbuilt).to_json(),
            tcpreduce_parent=os.getpid() if is_local else None,
            tcpreduce_hangs=channel,
            tcpreduce_holds=self._holds.pass_on_over(node.gateway.newchannel()),
        )

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._holder.start(ids)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # Under a debugger a hold runs here, where the user's Enter arrives.
        if not (session.config.option.collectonly or self._plan.settings.debug):
            self._holder.start([item.nodeid for item in session.items])

    def pytest_report_header(self) -> str:
        names = ", ".join(it.name for it in self._plan.settings.implementations)
        names = "nothing" if self._plan.settings.refusal else names
        return printable(f"tcpreduce: cases and the world fixture test {names}")

    def pytest_unconfigure(self) -> None:
        self._holder.stop()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Put the explanation in the report, before pytest shows it."""
        if text := getattr(report, TRIAL_ATTRIBUTE, None):
            result = self._judge.conclude(Trial.from_text(text))
            # Reports are kept until the session ends, and the evidence can be large.
            setattr(report, TRIAL_ATTRIBUTE, "")
            if report.failed:
                report.longrepr = "\n".join(describe(result))
            elif hasattr(report, "wasxfail"):
                report.wasxfail = printable(result.diagnosis or result.full_message)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    settings = config.stash[SETTINGS]
    others, selected, deselected = [], [], []
    backstop = _BACKSTOP_TIMEOUTS * max(settings.timeout, 5) * (10 if settings.thorough else 1)
    for item in items:
        if (case := _case_of(item)) is None:
            others.append(item)
        elif settings.selects(case):
            item.add_marker(pytest.mark.timeout(0 if settings.debug else backstop))
            # No worker should wait for a hold while there is work, unless the order decides.
            is_put_off = is_hold(case) and not config.option.maxfail
            order = () if settings.interop else (is_put_off, running_order(case, is_hold(case)))
            selected.append((order, item))
        else:
            deselected.append(item)
    if deselected:
        config.hook.pytest_deselected(items=deselected)
    items[:] = others + [item for _, item in sorted(selected, key=lambda entry: entry[0])]
    if hasattr(config, "workerinput") and not others:
        # What is loaded lives as long as this worker, so no collection need visit it again.
        gc.freeze()


@pytest.fixture
def tcpreduce_case() -> Case | None:
    """The conformance case that a test is; `@rule` overrides this with a parameter."""
    return None


@pytest.fixture
def world(
    request: pytest.FixtureRequest, pytestconfig: pytest.Config, tcpreduce_case: Case | None
) -> Iterator[World | own_world.World]:
    """Starts adapters and scripted peers for one test, and ends them afterwards.

    The suite's own cases get the harness itself, and any other test its public part.
    """
    settings = pytestconfig.stash[SETTINGS]
    if settings.refusal:
        request.session.shouldstop = "tcpreduce has no implementation to test"
        pytest.fail(settings.refusal, pytrace=False)
    with own_world.PATCHES.lifted(), ExitStack() as stack:
        built = [prepare(it, settings.rust_source, say) for it in settings.implementations]
        settings = pytestconfig.stash[SETTINGS] = replace(settings, implementations=built)
        if tcpreduce_case:
            spares = pytestconfig.stash[_SPARES]
            started = stack.enter_context(world_for(tcpreduce_case, settings, spares))
        else:
            started = stack.enter_context(World(built[0], "world", settings.timeout))
            request.node.stash[_OWN] = started
        cleanup = stack.pop_all()
    yield started if tcpreduce_case else own_world.World(started)
    with own_world.PATCHES.lifted():
        cleanup.close()


@pytest.fixture
def search(pytestconfig: pytest.Config, world: World, tcpreduce_case: Case) -> Search:
    """Runs the examples of a generated conformance case."""
    settings = pytestconfig.stash[SETTINGS]
    seed = settings.seed << 32 | zlib.crc32(os.fsencode(tcpreduce_case.id))
    return Search(world, seed, 0 if settings.lists(tcpreduce_case) else settings.shrink_seconds)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if (case := _case_of(pyfuncitem)) is None:
        return None
    settings, budget = pyfuncitem.config.stash[SETTINGS], pyfuncitem.config.stash[_BUDGET]
    if not budget.allows(case):
        pytest.skip("not run: too many cases have hung")
    if is_hold(case) and not settings.debug:
        trial = pyfuncitem.config.stash[_HOLDS].wait_for(case)
    else:
        fixtures: dict[str, Any] = pyfuncitem.funcargs
        arguments = {name: fixtures[name] for name in inspect.signature(pyfuncitem.obj).parameters}
        body = partial(pyfuncitem.obj, **arguments)
        with own_world.PATCHES.lifted():
            trial = run_trial(case, fixtures["world"], body, settings)
        budget.charge(trial.result)
    pyfuncitem.stash[_TRIAL], result = trial, trial.result
    message = printable(result.full_message)
    if result.exit_status(strict=settings.strict):
        pytest.fail(message, pytrace=False)
    if result.outcome == "skipped":
        pytest.skip(message)
    if result.outcome != "pass":
        pytest.xfail(message)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    yield
    if own := item.stash.get(_OWN, None):
        own_world.finish(own)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Attach the trial, which xdist carries to the controller with the report."""
    report = yield
    if _TRIAL in item.stash:
        setattr(report, TRIAL_ATTRIBUTE, item.stash[_TRIAL].to_text())
        del item.stash[_TRIAL]
    elif report.failed and call.when == "call" and (own := item.stash.get(_OWN, None)):
        title = printable(f"transcript of {own.implementation.name}")
        report.sections.append((title, own_world.evidence(own)))
    elif report.failed and (case := _case_of(item)) and not item.config.stash[SETTINGS].refusal:
        result = CaseResult(
            case, "error", message="the suite itself failed", log=report.longreprtext
        )
        setattr(report, TRIAL_ATTRIBUTE, Trial(result).to_text())
    return report


def _case_of(item: pytest.Item) -> Case | None:
    case = parameters_of(item).get("tcpreduce_case")
    return case if isinstance(case, Case) else None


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
    wanted = replace(wanted, shows_log=config.option.capture == "no")
    if implementation is REFERENCE and not (given.case or given.known_failures):
        # There is nothing to check, and the session may have none of our tests.
        return Plan(wanted, wanted, {})
    return make_plan(wanted, given.known_failures, say)
