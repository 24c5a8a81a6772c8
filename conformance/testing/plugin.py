"""The pytest hooks behind the `ranks` marker. `pytest_tcpreduce` loads them on demand."""

from collections.abc import Generator
from contextlib import suppress
from typing import Any

import pytest

from conformance.system.unpatched import time
from conformance.testing import baseline, internals, leftover_caches, preferences, seeds
from conformance.testing.failure import RankFailure
from conformance.testing.marker import (
    SIZE_PARAMETER,
    RanksTest,
    TransportPlaceholder,
    is_given,
    read_marker,
    size_and_timeout,
)

_TEST = pytest.StashKey[RanksTest]()
_NO_TRANSPORT = (
    "`transport` exists only in the ranks of a test that is marked, as with "
    "@pytest.mark.ranks(2). A fixture cannot use it, since fixtures run in pytest's process."
)


def pytest_configure(config: pytest.Config) -> None:
    # Sessions can nest, as under pytester, so restore the outer session's preferences afterwards.
    outer = preferences.current
    config.add_cleanup(lambda: setattr(preferences, "current", outer))
    preferences.current = preferences.Preferences(
        traceback_style=config.getoption("tbstyle", "auto"),
        shows_locals=config.getoption("showlocals", False),
        captures_output=config.getoption("capture", "no") != "no",
    )


def begin(session: pytest.Session, random_state: object, is_numpy_seeded: bool) -> None:
    """Record the state of the process after collection, before any fixture has run."""
    # Import these now. Under a fixture's patches, the import could fail or pick up a fake.
    from conformance.testing import import_set_up, launch  # noqa: F401

    for module in baseline.loaded_modules().values():
        module.record_early()
        leftover_caches.find_slots(module)
    seeds.begin(session, random_state, is_numpy_seeded)
    session.config.add_cleanup(lambda: seeds.release(session))
    session.config.add_cleanup(import_set_up.record())


def pytest_runtest_logstart() -> None:
    """Forget the previous test's seeds and undone caches, which are not this test's set-up."""
    leftover_caches.forget_undone()
    seeds.claim("test")
    seeds.release("test")


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[object]) -> Generator[None, object, object]:
    """Make a seed that a fixture sets count for as long as that fixture lives."""
    __tracebackhide__ = True
    seeds.claim("test")
    value = yield
    seeds.claim(fixturedef)
    fixturedef.addfinalizer(lambda: seeds.release(fixturedef))
    return value


def parametrize_sizes(metafunc: pytest.Metafunc) -> None:
    if mark := metafunc.definition.get_closest_marker("ranks"):
        # A bad marker is reported at set-up, where it fails one test and not the whole module.
        with suppress(TypeError, ValueError):
            sizes, _ = read_marker(mark)
            metafunc.fixturenames.append(SIZE_PARAMETER)
            metafunc.parametrize(SIZE_PARAMETER, sizes, ids=[f"{size}ranks" for size in sizes])


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Check the marker. This runs after the skip marks are evaluated, and before the fixtures."""
    if (mark := item.get_closest_marker("ranks")) is None:
        return
    try:
        item.stash[_TEST] = RanksTest(*size_and_timeout(item, mark))
    except (TypeError, ValueError) as error:
        raise pytest.fail.Exception(f"@pytest.mark.ranks: {error}", pytrace=False) from None
    assert isinstance(item, pytest.Function)
    # `transport` is not a fixture, so that unmarked tests can have a fixture of that name.
    item.funcargs["transport"] = TransportPlaceholder()
    if is_given(item):
        # Hypothesis treats the tests of one function separately only if they have this mark.
        item.add_marker(pytest.mark.parametrize(SIZE_PARAMETER, [item.stash[_TEST].world_size]))


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    __tracebackhide__ = True
    if _TEST not in pyfuncitem.stash:
        return (yield)
    with pyfuncitem.stash[_TEST].installed(pyfuncitem):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    seeds.note_start_of_body()
    with leftover_caches.body_of_test():
        yield
    if item.get_closest_marker("ranks") and not (_TEST in item.stash and item.stash[_TEST].has_run):
        pytest.fail(
            "@pytest.mark.ranks: the test did not run in its ranks. Another plugin ran it, "
            "or the marker was added after its set-up had begun.",
            pytrace=False,
        )


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    error = call.excinfo.value if call.excinfo else None
    if isinstance(error, pytest.FixtureLookupError) and error.argname == "transport":
        report.sections.append(("tcpreduce", _NO_TRANSPORT))
    elif isinstance(error, RankFailure) and _TEST in item.stash:
        assert call.excinfo is not None
        # The caller's traceback is of no use, and the message has the ranks' tracebacks.
        report.longrepr = internals.longrepr_without_traceback(call.excinfo, item)
        if error.error is not None and not _expects_rank_failure(item):
            # `xfail(raises=...)` looks at this next, and should see the rank's own exception.
            call.excinfo = pytest.ExceptionInfo.from_exc_info(
                (type(error.error), error.error, call.excinfo.tb)
            )
    return report


def _expects_rank_failure(item: pytest.Item) -> bool:
    for mark in item.iter_markers("xfail"):
        raises = mark.kwargs.get("raises")
        if RankFailure in (raises if isinstance(raises, tuple) else [raises]):
            return True
    return False


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(settings: Any) -> None:
    """Have the ranks stopped just before pytest-timeout's thread method would end this process.

    That method exits at once, which would lose the ranks' stacks.
    """
    if settings.method == "thread":
        margin = min(settings.timeout / 10, 1)
        preferences.current.last_moment = time.monotonic() + settings.timeout - margin


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_cancel_timer() -> None:
    preferences.current.last_moment = None
