"""How a test function becomes cases with stable ids, and the list of them all."""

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

# Each case's test with the arguments of its variant, and each test's cases.
_bodies: dict[Case, functools.partial[None]] = {}
_cases: dict[object, list[Case]] = {}


def variants(**axes: Mapping[str, object]) -> Callable[[Test], Test]:
    """One case for each combination. Each keyword is an argument, its keys are labels."""

    def decorate(test: Test) -> Test:
        vars(test)["axes"] = axes
        return test

    return decorate


def holds(test: Test) -> Test:
    """For a test that mostly waits. All such cases run at once, beside the others."""
    vars(test)["holds"] = True
    return test


def draws(test: Test) -> Test:
    """For a test whose examples Hypothesis draws. It is slow to load, so these share a process."""
    vars(test)["draws"] = True
    return test


def rule(rule_id: str, roles: tuple[str, ...], name: str = "") -> Callable[[Test], Test]:
    """Make a test into cases of a rule. `name` and the labels make up the id's last part."""

    def decorate(test: Test) -> Test:
        axes: dict[str, Mapping[str, object]] = vars(test).get("axes", {})
        for role, *labels in itertools.product(roles, *axes.values()):
            case = Case(RULES[rule_id], role, "-".join(filter(None, [name, *labels])))
            assert case.variant, f"{test.__name__} needs a name or variants"
            assert case not in _bodies, f"{case.id} is defined twice"
            values = [axis[label] for axis, label in zip(axes.values(), labels, strict=True)]
            _bodies[case] = functools.partial(test, **dict(zip(axes, values, strict=True)))
            _cases.setdefault(test, []).append(case)
        return test

    return decorate


def labelled(*values: Any) -> dict[str, Any]:
    """Variants labelled by their own values."""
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
    # `isinstance` would wake a lazy proxy among the names of a user's test module.
    return _cases.get(test, []) if type(test) is types.FunctionType else []


def is_hold(case: Case) -> bool:
    return case in _bodies and "holds" in vars(_bodies[case].func)


def is_drawn(case: Case) -> bool:
    return case in _bodies and "draws" in vars(_bodies[case].func)


def body_of(case: Case) -> Callable[..., None]:
    """It takes a `world`, a `search` or both, by name."""
    return _bodies[case]
