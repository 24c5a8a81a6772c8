"""Gathers this package's uses of private parts of pytest and Hypothesis, which upgrades may break.

This module imports pytest. The package's `__init__` and the keeper must not import it.
"""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

import pytest
from _pytest.assertion import rewrite, util

PYTEST_PACKAGE = "_pytest"
# Hypothesis's private top-level modules start with this, as do the attributes it sets on a test.
HYPOTHESIS_PREFIX = "_hypothesis"
# pytest adds these globals to a module when it rewrites the module's asserts.
REWRITING_GLOBALS = ("@py_builtins", "@pytest_ar")
# These classes work only in the process that made them. The keys are the defining packages.
PROCESS_BOUND_CLASSES = {
    PYTEST_PACKAGE: {
        *("Cache", "CaptureFixture", "Config", "FixtureRequest", "LogCaptureFixture"),
        *("MonkeyPatch", "Node", "Pytester", "Subtests", "WarningsRecorder"),
    },
    "hypothesis": {"ConjectureData", "DataObject"},
}

rewrite_asserts = rewrite.rewrite_asserts


def rewrites_asserts(loader: object) -> bool:
    return type(loader) is rewrite.AssertionRewritingHook


def explain(operator: str, left: object, right: object) -> str | None:
    """Return the diff that this session's plugins and options give for a failed comparison."""
    return util._reprcompare(operator, left, right) if util._reprcompare else None


def explain_with(explainer: Callable[[str, object, object], str | None]) -> None:
    """Make the rewritten asserts of this process get their diffs from `explainer`."""
    util._reprcompare = explainer


def format_traceback(
    error: BaseException, style: str, shows_locals: bool, hidden_folders: Collection[Path]
) -> str | None:
    """Return the traceback as pytest would show it, or None if all of its frames are hidden."""

    def shown_frames(info: pytest.ExceptionInfo[BaseException]) -> Any:
        frames = info.traceback.filter(info)
        frames = frames.filter(lambda frame: Path(frame.path).parent not in hidden_folders)
        if style == "auto":
            # In this style, pytest shows only the first and the last frame in full.
            frames[1:-1] = [frame.with_repr_style("short") for frame in frames[1:-1]]
        return frames

    info = pytest.ExceptionInfo.from_exception(error)
    if not shown_frames(info):
        return None
    shown = info.getrepr(
        showlocals=shows_locals,
        style="long" if style in ("auto", "long") else "short",
        tbfilter=shown_frames,
        funcargs=True,
    )
    # `str` strips the indentation of the first line of source, so put it back.
    return re.sub(r"^(?=@|def )", "    ", str(shown))


def longrepr_without_traceback(info: pytest.ExceptionInfo[BaseException], item: pytest.Item) -> Any:
    """Return a report's `longrepr` that has only the exception's text and notes.

    The failure is placed at the test's first line.
    """
    shown: Any = info.getrepr(style="value", chain=False)
    shown.reprcrash.message = str(info.value)
    shown.reprcrash.path, line, _ = map(str, item.reportinfo())
    shown.reprcrash.lineno = int(line) + 1
    if notes := getattr(info.value, "__notes__", None):
        shown.addsection("Notes", "\n".join(notes))
    return shown


def skip(reason: str) -> NoReturn:
    """Skip the test, and report the test's own line. `pytest.skip` would report its caller's."""
    __tracebackhide__ = True
    raise pytest.skip.Exception(reason, _use_item_location=True)


def monkeypatched(patch: pytest.MonkeyPatch) -> Iterator[tuple[object, str | tuple[object]]]:
    """Yield each patched object, with the name of the attribute or with the key in a tuple."""
    yield from ((owner, name) for owner, name, *_ in patch._setattr)
    yield from ((owner, (key,)) for owner, key, *_ in patch._setitem)


def adjust_hypothesis_settings(test: Any, patch: pytest.MonkeyPatch) -> None:
    """Turn off Hypothesis's deadline and its `explain` phase for this test.

    The deadline would count the start of the ranks, and `explain` traces only this process.
    """
    import hypothesis

    attribute = "_hypothesis_internal_use_settings"
    before = getattr(test, attribute)
    phases = [phase for phase in before.phases if phase is not hypothesis.Phase.explain]
    patch.setattr(test, attribute, hypothesis.settings(before, deadline=None, phases=phases))
