"""Registers each mutant, with the rule, cause and trigger that the suite should report for it."""

import functools
import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass

from conformance.implementations.mutants.plain import Plain
from conformance.model.implementation import Implementation

MUTANT_PREFIX = "mutant:"
_MODULES = (
    "wire",
    "joining",
    "calls",
    "sums",
    "failures",
    "timers",
    "history",
    "patterns",
    "hardening",
    "background",
    "endings",
    "legal",
)

_registered: dict[str, "Mutant"] = {}


@dataclass(frozen=True)
class Mutant:
    name: str
    port: type[Plain]
    # The mutant's first failure must be of this rule. A legal port has None.
    rule: str | None = None
    # That failure must have exactly this cause. Its trigger is compared only if one is given here.
    cause: str | None = None
    trigger: str | None = None

    @property
    def implementation(self) -> Implementation:
        module = "conformance.implementations.mutants.adapter"
        return Implementation(MUTANT_PREFIX + self.name, [self.name], module=module)


def fault(
    rule: str | None, cause: str | None = None, trigger: str | None = None
) -> Callable[[type[Plain]], type[Plain]]:
    """Return a decorator that registers a class as a mutant: `ShortCount` as `short-count`."""

    def register(port: type[Plain]) -> type[Plain]:
        name = re.sub(r"(?<=.)(?=[A-Z])", "-", port.__name__).lower()
        _registered[name] = Mutant(name, port, rule, cause, trigger)
        return port

    return register


legal = fault(None)
legal(Plain)


@functools.cache
def all_mutants() -> dict[str, Mutant]:
    for module in _MODULES:
        importlib.import_module(f"{__package__}.{module}")
    return _registered
