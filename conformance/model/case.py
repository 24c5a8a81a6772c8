"""A case, which is one test of a rule. Its id, `RULE/ROLE/VARIANT`, never changes."""

import functools
from dataclasses import dataclass
from fnmatch import fnmatchcase

from conformance.spec.rules import Rule

COORDINATOR = ("coordinator",)
WORKER = ("worker",)
BOTH = COORDINATOR + WORKER
# In this role, real processes play both the coordinator and the workers.
WORLD = ("world",)
# A case that plays a user's scenario file has this role.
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
        """True if the case plays arbitrary scenarios, so only a failure shows the broken rule."""
        return self.role in (FILE_ROLE, "soak") or self.variant.startswith("generated")

    def matches(self, glob: str) -> bool:
        """True if the glob matches this case's id or its rule's id."""
        return fnmatchcase(self.id, glob) or fnmatchcase(self.rule.id, glob)
