"""A cause is a sentence, the rule that it breaks, and a test of the evidence."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from conformance.spec.rules import RULES, Rule

Facts = TypeVar("Facts")


@dataclass(frozen=True)
class Diagnosis:
    text: str
    # None where the same mistake can break several rules.
    rule: Rule | None


@dataclass(frozen=True)
class Cause(Generic[Facts]):
    """The test returns whether the cause fits, or a mapping that fills the gaps of its text."""

    text: str
    rule: Rule | None
    test: Callable[[Facts], object]


class Causes(list[Cause[Facts]]):
    def add(
        self, text: str, breaks: str | None = None
    ) -> Callable[[Callable[[Facts], object]], Callable[[Facts], object]]:
        def register(test: Callable[[Facts], object]) -> Callable[[Facts], object]:
            self.append(Cause(text, RULES[breaks] if breaks else None, test))
            return test

        return register

    def first(self, facts: Facts) -> Diagnosis | None:
        """For causes that are listed from the most basic on."""
        return next(self._fitting(facts), None)

    def only(self, facts: Facts) -> Diagnosis | None:
        """For rival causes: evidence that fits two of them confirms neither."""
        fitting = set(self._fitting(facts))
        return fitting.pop() if len(fitting) == 1 else None

    def _fitting(self, facts: Facts) -> Iterator[Diagnosis]:
        for cause in self:
            if fit := cause.test(facts):
                text = cause.text.format_map(fit if isinstance(fit, Mapping) else {})
                yield Diagnosis(text, cause.rule)
