"""Turns test functions into cases with stable ids, and lists all the cases.

`@rule` registers a test. `@variants` and the marks, such as `@holds`, go below it. A test may have
several `@rule` decorators, and each uses the nearest `@variants` below it, if there is one.
"""

import functools
import importlib
import itertools
import pkgutil
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from conformance.cases.order import running_order
from conformance.model.case import Case
from conformance.spec.rules import RULES

Test = TypeVar("Test", bound=Callable[..., None])

# `_bodies` maps a case to its test, with the variant's arguments bound. `_cases` maps a test to its
# cases.
_bodies: dict[Case, functools.partial[None]] = {}
_cases: dict[object, list[Case]] = {}


def _mark(name: str, value: object = True) -> Callable[[Test], Test]:
    """Return a decorator that stores a value on a test under this name."""

    def decorate(test: Test) -> Test:
        vars(test)[name] = value
        return test

    return decorate


# The test mostly waits. Such cases all run at once, in the background.
holds = _mark("holds")
# Hypothesis draws the test's examples. It is slow to load, so such cases share one process.
draws = _mark("draws")
# The test looks for leaks. It gets a fresh process, since a heap that earlier cases have grown
# would hide a leak.
measures_growth = _mark("measures_growth")
# The test limits its adapter's memory. The limit is permanent, so such cases share processes only
# with each other.
limits_memory = _mark("limits_memory")
# The test leaves its adapter unfit for reuse, so it gets a fresh process and wastes no warm one.
# Only speed depends on this mark.
uses_up_process = _mark("uses_up_process")


def uses_up_process_if(argument: str) -> Callable[[Test], Test]:
    """Apply `uses_up_process` only to the variants in which this argument of the test is true."""
    return _mark("uses_up_process_if", argument)


def variants(**axes: Mapping[str, object]) -> Callable[[Test], Test]:
    """Give the `@rule` above this decorator one case for each combination of arguments.

    Each keyword names an argument of the test, and maps labels to the argument's values.
    """
    return _mark("axes", axes)


def rule(
    rule_id: str, roles: tuple[str, ...], name: str = "", **arguments: object
) -> Callable[[Test], Test]:
    """Register a test as cases of a rule. `name` and the labels form the last part of each id.

    The test gets `arguments` in all of these cases, in addition to each variant's own.
    """

    def decorate(test: Test) -> Test:
        axes: dict[str, Mapping[str, object]] = vars(test).get("axes", {})
        for role, *labels in itertools.product(roles, *axes.values()):
            case = Case(RULES[rule_id], role, "-".join(filter(None, [name, *labels])))
            assert case.variant, f"{test.__name__} needs a name or variants"
            assert case not in _bodies, f"{case.id} is defined twice"
            values = [axis[label] for axis, label in zip(axes.values(), labels, strict=True)]
            _bodies[case] = functools.partial(
                test, **arguments, **dict(zip(axes, values, strict=True))
            )
            _cases.setdefault(test, []).append(case)
        return test

    return decorate


def labelled(*values: Any) -> dict[str, Any]:
    """Return variants that are labelled by their own values."""
    return {
        "".join(map(str, value)) if isinstance(value, tuple) else str(value): value
        for value in values
    }


@functools.cache
def all_cases() -> list[Case]:
    package = importlib.import_module("conformance.cases")
    for module in pkgutil.iter_modules(package.__path__):
        if module.name.startswith("test_"):
            importlib.import_module(f"{package.__name__}.{module.name}")
    return sorted(_bodies, key=lambda case: running_order(case, is_hold(case)))


def cases_of_test(test: object) -> list[Case]:
    # `isinstance` would trigger a lazy proxy object in a user's test module.
    return _cases.get(test, []) if type(test) is types.FunctionType else []


def is_hold(case: Case) -> bool:
    return "holds" in _marks_of(case)


def is_drawn(case: Case) -> bool:
    return "draws" in _marks_of(case)


def has_memory_limit(case: Case) -> bool:
    return "limits_memory" in _marks_of(case)


def needs_fresh_process(case: Case) -> bool:
    marks = _marks_of(case)
    if argument := marks.get("uses_up_process_if"):
        return bool(_bodies[case].keywords[argument])
    return "uses_up_process" in marks or "measures_growth" in marks


def _marks_of(case: Case) -> Mapping[str, Any]:
    """Return the marks on a case's test. Interop cases and scenario files have none."""
    return vars(_bodies[case].func) if case in _bodies else {}


def body_of(case: Case) -> Callable[..., None]:
    """Return the case's test. It takes a `world`, a `search` or both, as keyword arguments."""
    return _bodies[case]
