"""A case: one way of checking a rule, with an id that never changes."""

import functools
from dataclasses import dataclass
from fnmatch import fnmatchcase

from conformance.spec.rules import Rule

COORDINATOR = ("coordinator",)
WORKER = ("worker",)
BOTH = COORDINATOR + WORKER
# Several real processes, in both roles at once.
WORLD = ("world",)
# Of a user's scenario file.
FILE_ROLE = "scenario"


@dataclass(frozen=True)
class Case:
    rule: Rule
    role: str
    variant: str

    @functools.cached_property
    def id(self) -> str:
        return f"{self.rule.id}/{self.role}/{self.variant}"

    @property
    def may_break_any_rule(self) -> bool:
        """True if it plays any scenario at all, so that only its failure tells the rule."""
        return self.role in (FILE_ROLE, "soak") or self.variant.startswith("generated")

    def matches(self, glob: str) -> bool:
        """A glob may name cases, or whole rules."""
        return fnmatchcase(self.id, glob) or fnmatchcase(self.rule.id, glob)
