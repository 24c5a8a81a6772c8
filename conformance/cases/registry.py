"""How a test function becomes cases with stable ids, and the list of them all."""

import functools
import importlib
import itertools
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import pytest

from conformance.cases.order import running_order
from conformance.harness.world import World
from conformance.model.case import Case
from conformance.spec.rules import RULES

Test = TypeVar("Test", bound=Callable[..., None])

_registered: dict[str, Case] = {}
_holds: dict[str, Callable[[World], None]] = {}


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


def rule(rule_id: str, roles: tuple[str, ...], name: str = "") -> Callable[[Test], Test]:
    """Make a test into cases of a rule. `name` and the labels make up the id's last part."""

    def decorate(test: Test) -> Test:
        axes: dict[str, Mapping[str, object]] = vars(test).get("axes", {})
        parameters = []
        for role, *labels in itertools.product(roles, *axes.values()):
            case = Case(RULES[rule_id], role, "-".join(filter(None, [name, *labels])))
            assert case.variant, f"{test.__name__} needs a name or variants"
            assert case.id not in _registered, f"{case.id} is defined twice"
            _registered[case.id] = case
            values = [axis[label] for axis, label in zip(axes.values(), labels, strict=True)]
            if "holds" in vars(test):
                _holds[case.id] = functools.partial(test, **dict(zip(axes, values, strict=True)))
            parameters.append(pytest.param(case, *values, id=case.id))
        pytest.mark.parametrize(("tcpreduce_case", *axes), parameters)(test)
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
        importlib.import_module(f"{package.__name__}.{module.name}")
    return sorted(_registered.values(), key=lambda case: running_order(case, is_hold(case)))


def is_hold(case: Case) -> bool:
    return case.id in _holds


def body_of_hold(case: Case) -> Callable[[World], None]:
    return _holds[case.id]
