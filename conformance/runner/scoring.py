"""Running the suite against a mutant, as a user would, and marking what it said."""

import contextlib
import io
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from conformance.implementations.mutants.registry import Mutant
from conformance.model.errors import NoVerdictError
from conformance.spec.rules import RULES
from conformance.system.processes import reaper

# A planted hang need not be waited out in full, and a legal port gets the usual time.
_FAULT_TIMEOUT = "2"


@dataclass(frozen=True)
class Score:
    mutant: Mutant
    failed_cases: list[str]
    diagnoses: list[str]

    @property
    def failed_rules(self) -> list[str]:
        return list(dict.fromkeys(case.partition("/")[0] for case in self.failed_cases))

    @property
    def is_judged_rightly(self) -> bool:
        return self.mutant.rule in self.failed_rules if self.mutant.rule else not self.failed_cases

    @property
    def right_diagnoses(self) -> list[str]:
        return [it for it in self.diagnoses if any(label in it for label in self.mutant.diagnoses)]

    @property
    def wrong_diagnoses(self) -> list[str]:
        return [it for it in self.diagnoses if it not in self.right_diagnoses]


def score(mutant: Mutant, command: Callable[[list[str]], int], *, whole_suite: bool) -> Score:
    """A legal port meets every `must` case; a fault, its rule's cases until one fails."""
    if mutant.rule is None:
        runs = [[f"--case={rule.id}" for rule in RULES.values() if rule.level == "must"]]
    else:
        strict = ["--strict", "--timeout", _FAULT_TIMEOUT]
        # The rule's own run stays, because hangs can end a whole run before it gets there.
        runs = [[*strict, "-x", "--case", mutant.rule], *([strict] if whole_suite else [])]
    failures = [case for flags in runs for case in _failures(mutant, command, flags)]
    diagnoses = dict.fromkeys(case["diagnosis"] for case in failures if case["diagnosis"])
    return Score(mutant, [case["id"] for case in failures], list(diagnoses))


def _failures(
    mutant: Mutant, command: Callable[[list[str]], int], flags: list[str]
) -> list[dict[str, str]]:
    output = io.StringIO()
    with (
        tempfile.TemporaryDirectory(prefix="tcpreduce-") as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        reaper().watch_folder(folder)
        if command(["run", mutant.implementation.name, *flags, "-n0", "--json=report.json"]) > 1:
            cause = f"the run of {mutant.name} gave no verdict"
            raise NoVerdictError(cause, "", output.getvalue()[-3000:])
        cases = json.loads(Path("report.json").read_text())["cases"]
    return [case for case in cases if case["outcome"] in ("fail", "unsupported")]
