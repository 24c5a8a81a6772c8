"""The pytest plugin, loaded with `-p conformance.plugin`. It leaves other tests alone."""

import inspect
import os
import shlex
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from conformance.cases.registry import Case, all_cases
from conformance.harness.generation import Search
from conformance.harness.world import World
from conformance.implementations.builtin import REFERENCE, prepare
from conformance.model.errors import NoVerdictError
from conformance.model.results import CaseResult
from conformance.reports.text import describe
from conformance.runner.config import from_command, load_config, typed_choice
from conformance.runner.judge import Judge
from conformance.runner.planning import Plan, make_plan, positive_seconds
from conformance.runner.settings import Settings
from conformance.system.processes import exit_with_parent

PLAN = pytest.StashKey[Plan]()
SETTINGS = pytest.StashKey[Settings]()
_JUDGE = pytest.StashKey[Judge]()
_RESULT = pytest.StashKey[CaseResult]()

# Every wait has its own deadline, so this only catches a fault of the harness.
_BACKSTOP_TIMEOUTS = 400


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("tcpreduce", "tcpreduce conformance").addoption
    add("--tcpreduce-implementation", metavar="NAME", help="a built-in or configured name")
    add("--tcpreduce-command", metavar="COMMAND", help="an adapter's command line")
    add("--tcpreduce-config", metavar="FILE", type=Path, help="the configuration file")
    add("--tcpreduce-strict", action="store_true", help="`should` rules gate too")
    add("--tcpreduce-case", metavar="GLOB", action="append", default=[], help="only these cases")
    add("--tcpreduce-known-failures", metavar="FILE", help="cases that are expected to fail")
    add("--tcpreduce-timeout", metavar="SECONDS", type=positive_seconds, help="for one reply")
    add("--tcpreduce-seed", metavar="N", type=int, default=0, help="for generated cases")
    add("--tcpreduce-thorough", action="store_true", help="generate many more examples")
    add("--tcpreduce-rust-source", metavar="PATH", type=Path, help="a yscv checkout, or its file")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if orders := getattr(config, "workerinput", None):
        config.stash[SETTINGS] = Settings.from_json(orders["tcpreduce_settings"])
        if orders["tcpreduce_parent"] == os.getppid():
            # It would go on for seconds after its controller is killed.
            exit_with_parent()
        return
    if PLAN not in config.stash:
        try:
            config.stash[PLAN] = _plan_from_options(config)
        except NoVerdictError as error:
            pytest.exit(str(error), returncode=2)
    config.stash[SETTINGS] = config.stash[PLAN].settings


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """A local worker shares our builds; one on another host makes its own."""
    plan = node.config.stash[PLAN]
    is_local = bool(node.gateway.spec.popen)
    node.workerinput["tcpreduce_settings"] = (plan.settings if is_local else plan.unbuilt).to_json()
    node.workerinput["tcpreduce_parent"] = os.getpid() if is_local else None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    settings = config.stash[SETTINGS]
    others, selected, deselected = [], [], []
    for item in items:
        if (case := _case_of(item)) is None:
            others.append(item)
        elif settings.selects(case):
            item.add_marker(pytest.mark.timeout(_BACKSTOP_TIMEOUTS * max(settings.timeout, 5)))
            selected.append((() if settings.interop else case.running_order(), item))
        else:
            deselected.append(item)
    if deselected:
        config.hook.pytest_deselected(items=deselected)
    items[:] = others + [item for _, item in sorted(selected, key=lambda entry: entry[0])]


# The judge makes these for each attempt at a case. They are fixtures so that pytest knows them.
@pytest.fixture
def world(tcpreduce_case: Case) -> None:
    """The processes, ports and scripted peers of one conformance case."""


@pytest.fixture
def search(tcpreduce_case: Case) -> None:
    """Runs the examples of a generated conformance case."""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if (case := _case_of(pyfuncitem)) is None:
        return None
    config = pyfuncitem.config
    judge = _judge(config)
    if judge.spares(case):
        pytest.skip("not run: too many cases have hung")

    def body(world: World, search: Search) -> None:
        available = pyfuncitem.funcargs | {"world": world, "search": search}
        wanted = inspect.signature(pyfuncitem.obj).parameters
        pyfuncitem.obj(**{name: available[name] for name in wanted})

    result = pyfuncitem.stash[_RESULT] = judge.run(case, body)
    if result.exit_status(strict=config.stash[SETTINGS].strict):
        pytest.fail("\n".join(describe(result)), pytrace=False)
    if result.outcome == "skipped":
        pytest.skip(result.message or "")
    if result.outcome != "pass":
        pytest.xfail(result.diagnosis or result.message or "")
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Attach the result, which xdist carries to the controller with the report."""
    report = yield
    case = _case_of(item)
    if report.when == "call" and _RESULT in item.stash:
        vars(report)["tcpreduce_result"] = item.stash[_RESULT].to_plain()
    elif case and report.failed:
        message = "the suite itself failed"
        result = CaseResult(case, "error", message=message, log=report.longreprtext)
        vars(report)["tcpreduce_result"] = result.to_plain()
    return report


def _case_of(item: pytest.Item) -> Case | None:
    case = item.callspec.params.get("tcpreduce_case") if hasattr(item, "callspec") else None
    return case if isinstance(case, Case) else None


def _judge(config: pytest.Config) -> Judge:
    if _JUDGE not in config.stash:
        settings = config.stash[SETTINGS]
        built = [prepare(it, settings.rust_source, print) for it in settings.implementations]
        config.stash[SETTINGS] = replace(settings, implementations=built)
        config.stash[_JUDGE] = Judge(config.stash[SETTINGS])
    return config.stash[_JUDGE]


def _plan_from_options(config: pytest.Config) -> Plan:
    option = config.option
    # A CI variable that is not set must not quietly judge the reference instead.
    if any(
        it is not None and not it.strip()
        for it in (option.tcpreduce_command, option.tcpreduce_implementation)
    ):
        raise NoVerdictError("--tcpreduce-command and --tcpreduce-implementation cannot be empty")
    if option.tcpreduce_command and option.tcpreduce_implementation:
        raise NoVerdictError("give --tcpreduce-command or --tcpreduce-implementation, not both")
    try:
        command = shlex.split(option.tcpreduce_command or "")
    except ValueError as error:
        raise NoVerdictError(f"--tcpreduce-command: {error}") from None
    name = option.tcpreduce_implementation
    if command:
        implementation = from_command(command)
    else:
        implementation = load_config(option.tcpreduce_config).find(name) if name else REFERENCE
    wanted = Settings(
        [implementation],
        strict=option.tcpreduce_strict,
        case_globs=option.tcpreduce_case,
        seed=option.tcpreduce_seed,
        thorough=option.tcpreduce_thorough,
        rust_source=option.tcpreduce_rust_source and str(option.tcpreduce_rust_source.absolute()),
        typed_choice=typed_choice([name] if name else [], option.tcpreduce_config),
        typed_command=command,
    )
    return make_plan(
        wanted, all_cases(), option.tcpreduce_known_failures, option.tcpreduce_timeout, print
    )
