"""The settings of a run, and the command lines that repeat parts of that run."""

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
from conformance.spec.rules import RULES


@dataclass(frozen=True)
class Settings:
    """What a run is asked to do. Only `interop` and `soak` have several implementations."""

    implementations: list[Implementation] = field(default_factory=lambda: [REFERENCE])
    interop: bool = False
    strict: bool = False
    case_globs: list[str] = field(default_factory=list)
    # If this is not empty, a case must be in it as well as match `case_globs`.
    case_ids: list[str] = field(default_factory=list)
    # These are the globs of the known failures, and the file that they came from.
    known_failures: list[str] = field(default_factory=list)
    known_failures_file: str = ""
    # This maps each scenario file's name to `[path, text]`.
    scenarios: dict[str, list[str]] = field(default_factory=dict)
    # These are the paths given with --scenario. If there are any, no built-in case runs.
    typed_scenarios: list[str] = field(default_factory=list)
    saves_failures: bool = False
    timeout: float = DEFAULT_TIMEOUT
    seed: int = 0
    thorough: bool = False
    every_hang: bool = False
    shows_log: bool = False
    debug: bool = False
    # The search for one cause's trigger may take 10 s, of which 1 s is kept for ending processes.
    trigger_seconds: float = 9.0
    shrink_seconds: float = 5.0
    rust_source: str | None = None
    # If the plugin could not set up the default implementation, this is the error message.
    refusal: str = ""
    # These are the arguments that chose the implementations: before `--`, and after it.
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

    def is_known_failure(self, case: Case) -> bool:
        return any(covers(glob, case) for glob in self.known_failures)

    def rerun_command(self, result: CaseResult) -> str:
        """Return the command that runs this result's case alone."""
        return self._rerun(
            ["--case", result.case.id],
            strict=result.rule.level == "should",
            # The list of known failures would hide the evidence of a listed case.
            with_list=result.outcome != "known-failure",
        )

    def rerun_file(self, port: Implementation, path: Path, result: CaseResult) -> str:
        """Return the command that replays a saved scenario, on only the port that is at fault."""
        flags = ["--scenario", str(path)]
        if result.blamed_rule.level == "should":
            flags.append("--strict")
        others = {member.name for member in self.implementations} - {port.name}
        choice = [word for word in self.typed_choice if word not in others]
        command = [] if port.name in self.typed_choice else self.typed_command
        return replace(self, typed_choice=choice, typed_command=command).command_line("run", flags)

    def rerun_for_endings(self, endings: Sequence[ProcessEnding], failed: Case) -> str:
        """Return the command that reruns the cases whose processes ended badly."""
        if endings[0].was_reused:
            flags = self._reuse_flags()
        else:
            flags = [word for ending in endings for word in ("--case", ending.origin)]
        # The list of known failures would hide the evidence of a listed finding.
        with_list = not self.is_known_failure(failed)
        return self._rerun(flags, strict=failed.rule.level == "should", with_list=with_list)

    def rerun_with_reuse(self) -> str:
        return self._rerun(self._reuse_flags(), strict=self.strict, with_list=True)

    def _reuse_flags(self) -> list[str]:
        """Return flags that repeat this run's cases without workers, reusing adapters.

        A fault in a reused adapter may depend on every case that the adapter has served.
        """
        return ["--reuse", "-n0", *(f"--case={glob}" for glob in self.case_globs)]

    def advice_on_stale_list(self) -> str:
        if self.known_failures_file in SHIPPED:
            command = self._rerun(["--write-known-failures", "known-failures.txt"])
            return f"write a list of your own with `{command}`"
        command = self._rerun(["--write-known-failures", self.known_failures_file])
        return f"rewrite the list with `{command}`"

    def _rerun(self, flags: list[str], *, strict: bool = False, with_list: bool = False) -> str:
        """Return a command with these flags, and with this run's scenarios, depth and seed."""
        if strict:
            flags.append("--strict")
        # A run reads its configured list without a flag.
        configured = None if self.interop else self.implementations[0].known_failures
        if with_list and self.known_failures_file != (configured or ""):
            flags += ["--known-failures", self.known_failures_file]
        flags += [word for path in self.typed_scenarios for word in ("--scenario", path)]
        if self.thorough:
            flags.append("--thorough")
        if self.seed:
            flags.append(f"--seed={self.seed}")
        return self.command_line("interop" if self.interop else "run", flags)

    def command_line(self, verb: str, flags: list[str]) -> str:
        """Return a command with these flags, and with this run's implementations and timeout."""
        words = ["tcpreduce-conformance", verb, *self.typed_choice, *flags]
        # Without the flag, a configured timeout would replace the default.
        if self.timeout != DEFAULT_TIMEOUT or any(port.timeout for port in self.implementations):
            words.append(f"--timeout={self.timeout:g}")
        if self.rust_source:
            words += ["--rust-source", self.rust_source]
        if self.typed_command:
            words += ["--", *self.typed_command]
        return shlex.join(words)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Settings":
        fields = json.loads(text)
        members = [Implementation(**member) for member in fields.pop("implementations")]
        return cls(members, **fields)
