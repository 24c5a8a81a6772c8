"""All that this package uses of the private parts of pytest and Hypothesis."""

import ast
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import pytest
from _pytest.assertion import rewrite, util
from _pytest.monkeypatch import MonkeyPatch

Explainer = Callable[[str, object, object], str | None]


def rewrites_asserts(loader: object) -> bool:
    return type(loader) is rewrite.AssertionRewritingHook


def rewrite_asserts(tree: ast.Module, source: bytes, path: str) -> None:
    rewrite.rewrite_asserts(tree, source, path)


def explain(operator: str, left: object, right: object) -> str | None:
    """The diff under a failed assert, with this session's plugins and options."""
    return util._reprcompare(operator, left, right) if util._reprcompare else None


def explain_with(explainer: Explainer) -> None:
    util._reprcompare = explainer


def skip(reason: str) -> NoReturn:
    """`pytest.skip` would give its caller's line as the place of the skip."""
    __tracebackhide__ = True
    raise pytest.skip.Exception(reason, _use_item_location=True)


def monkeypatched(patch: MonkeyPatch) -> Iterator[tuple[object, str | tuple[object]]]:
    """Each object with the name of an attribute, or with a key in a tuple."""
    yield from ((owner, name) for owner, name, *_ in patch._setattr)
    yield from ((owner, (key,)) for owner, key, *_ in patch._setitem)


def adjust_hypothesis_settings(test: Any, patch: MonkeyPatch) -> None:
    """A deadline would time the start of processes, and `explain` would trace only this one."""
    import hypothesis

    attribute = "_hypothesis_internal_use_settings"
    before = getattr(test, attribute)
    phases = [phase for phase in before.phases if phase is not hypothesis.Phase.explain]
    patch.setattr(test, attribute, hypothesis.settings(before, deadline=None, phases=phases))
