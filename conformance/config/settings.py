"""What a run is asked to do."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from conformance.config.known_failures import SHIPPED, covers
from conformance.config.options import DEFAULT_TIMEOUT
from conformance.implementations.builtin import REFERENCE
from conformance.model.case import FILE_ROLE, Case
from conformance.model.ending import ProcessEnding
from conformance.model.implementation import Implementation
from conformance.model.results import CaseResult
from conformance.spec.rules import RULES, Rule


@dataclass(frozen=True)
class Settings:
    """A run judges `implementations[0]`; an interop run, all of them together."""

    implementations: list[Implementation] = field(default_factory=lambda: [REFERENCE])
    interop: bool = False
    strict: bool = False
    case_globs: list[str] = field(default_factory=list)
    # Unless it is empty, only these of the cases that the globs select.
    case_ids: list[str] = field(default_factory=list)
    # The globs of the known failures, and the list that they came from.
    known_failures: list[str] = field(default_factory=list)
    known_failures_file: str = ""
    # The path and the text of each scenario file, by its name.
    scenarios: dict[str, list[str]] = field(default_factory=dict)
    # The paths of --scenario. With any, no other case runs.
    typed_scenarios: list[str] = field(default_factory=list)
    saves_failures: bool = False
    timeout: float = DEFAULT_TIMEOUT
    seed: int = 0
    thorough: bool = False
    every_hang: bool = False
    shows_log: bool = False
    debug: bool = False
    # For each cause. The second up to ten is for ending the last experiment's processes.
    trigger_seconds: float = 9.0
    shrink_seconds: float = 5.0
    rust_source: str | None = None
    # Why a pytest session that named no implementation cannot test the configured one.
    refusal: str = ""
    # How the command line names these implementations: the words before `--`, and after it.
    typed_choice: list[str] = field(default_factory=list)
    typed_command: list[str] = field(default_factory=list)

    @property
    def file_cases(self) -> list[Case]:
        return [Case(RULES["stream.combined"], FILE_ROLE, name) for name in self.scenarios]

    def selects(self, case: Case) -> bool:
        if self.typed_scenarios and case.role != FILE_ROLE:
            return False
        if self.case_ids and case.id not in self.case_ids:
            return False
        return not self.case_globs or any(map(case.matches, self.case_globs))

    def lists(self, case: Case) -> bool:
        """Whether the case is a known failure."""
        return any(covers(glob, case) for glob in self.known_failures)

    def rerun_command(self, case: Case, *, with_list: bool, rule: Rule) -> str:
        """Without the list, a known failure shows its evidence."""
        flags = ["--case", case.id] + ["--strict"] * (rule.level == "should")
        return self._repeating(flags + (self._list_flags() if with_list else []))

    def rerun_file(self, port: Implementation, path: Path, result: CaseResult) -> str:
        """For a saved scenario. Of a soak's implementations, only the one at fault plays it."""
        flags = ["--scenario", str(path)]
        flags += ["--strict"] * (result.blamed_rule.level == "should")
        others = {member.name for member in self.implementations} - {port.name}
        alone = replace(self, typed_choice=[it for it in self.typed_choice if it not in others])
        if port.name in self.typed_choice:
            alone = replace(alone, typed_command=[])
        return alone.command_line("run", flags)

    def rerun_for_endings(self, endings: Sequence[ProcessEnding], failed: Case) -> str:
        """The cases that these processes served. A listed finding shows only without the list."""
        is_listed, is_strict = self.lists(failed), failed.rule.level == "should"
        if endings[0].was_reused:
            flags = self._reuse_flags()
        else:
            flags = [word for ending in endings for word in ("--case", ending.origin)]
        listing = [] if is_listed else self._list_flags()
        return self._repeating(flags + ["--strict"] * is_strict + listing)

    def rerun_with_reuse(self) -> str:
        return self._repeating(
            self._reuse_flags() + ["--strict"] * self.strict + self._list_flags()
        )

    def _reuse_flags(self) -> list[str]:
        """The earlier cases are part of what fails, so all of them run again, in one process."""
        return ["--reuse", "-n0", *(f"--case={glob}" for glob in self.case_globs)]

    def advice_on_stale_list(self) -> str:
        if self.known_failures_file in SHIPPED:
            command = self._repeating(["--write-known-failures", "known-failures.txt"])
            return f"write a list of your own with `{command}`"
        command = self._repeating(["--write-known-failures", self.known_failures_file])
        return f"rewrite the list with `{command}`"

    def _list_flags(self) -> list[str]:
        """A run reads the list that is configured for it without being told to."""
        configured = None if self.interop else self.implementations[0].known_failures
        if self.known_failures_file == (configured or ""):
            return []
        return ["--known-failures", self.known_failures_file]

    def _repeating(self, flags: list[str]) -> str:
        flags += [word for path in self.typed_scenarios for word in ("--scenario", path)]
        flags += ["--thorough"] * self.thorough + [f"--seed={self.seed}"] * bool(self.seed)
        return self.command_line("interop" if self.interop else "run", flags)

    def command_line(self, verb: str, flags: list[str]) -> str:
        """For the same implementations, with the same timeout."""
        words = ["tcpreduce-conformance", verb, *self.typed_choice, *flags]
        words += [f"--timeout={self.timeout:g}"] * (self.timeout != DEFAULT_TIMEOUT)
        words += ["--rust-source", self.rust_source] if self.rust_source else []
        return shlex.join(words + (["--", *self.typed_command] if self.typed_command else []))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Settings":
        fields = json.loads(text)
        members = [Implementation(**member) for member in fields.pop("implementations")]
        return cls(members, **fields)
