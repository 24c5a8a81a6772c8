"""Defines a cause, and the lists in which causes are registered and tried."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from conformance.spec.rules import RULES, Rule

Facts = TypeVar("Facts")


@dataclass(frozen=True)
class Diagnosis:
    text: str
    # The rule that the mistake breaks, or None if the mistake can break several.
    rule: Rule | None


@dataclass(frozen=True)
class Cause(Generic[Facts]):
    """A known mistake, with a test that recognises it.

    The test returns a truthy value if the facts show the mistake. If that value is a mapping, it
    fills the placeholders in `text`.
    """

    text: str
    rule: Rule | None
    test: Callable[[Facts], object]


class Causes(list[Cause[Facts]]):
    """A list of causes, in the order in which they were registered."""

    def add(
        self, text: str, breaks: str | None = None
    ) -> Callable[[Callable[[Facts], object]], Callable[[Facts], object]]:
        """Return a decorator that registers a cause's test. `breaks` is a rule id."""

        def register(test: Callable[[Facts], object]) -> Callable[[Facts], object]:
            self.append(Cause(text, RULES[breaks] if breaks else None, test))
            return test

        return register

    def first(self, facts: Facts) -> Diagnosis | None:
        """Return the first cause that fits. The list must have the most basic causes first."""
        return next(self._fitting(facts), None)

    def only(self, facts: Facts) -> Diagnosis | None:
        """Return the cause that fits, or None if no cause or several rival causes do."""
        fitting = set(self._fitting(facts))
        return fitting.pop() if len(fitting) == 1 else None

    def _fitting(self, facts: Facts) -> Iterator[Diagnosis]:
        for cause in self:
            if fit := cause.test(facts):
                text = cause.text.format_map(fit if isinstance(fit, Mapping) else {})
                yield Diagnosis(text, cause.rule)
