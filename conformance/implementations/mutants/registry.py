"""The list of mutants, and what the suite should say of each."""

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
    # The rule that it breaks; None for a legal port.
    rule: str | None = None
    # The exact diagnosis of its first failure, and the exact trigger where that is certain.
    cause: str | None = None
    trigger: str | None = None

    @property
    def implementation(self) -> Implementation:
        module = "conformance.implementations.mutants.adapter"
        return Implementation(MUTANT_PREFIX + self.name, [self.name], module=module)


def fault(
    rule: str | None, cause: str | None = None, trigger: str | None = None
) -> Callable[[type[Plain]], type[Plain]]:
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
