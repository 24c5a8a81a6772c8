"""Implements `--write-known-failures`.

A list has an *owner*: the command whose failures it holds, such as `run my-port`. Only the owner
may rewrite the list, because another run would drop lines for cases that still fail for the owner.
"""

from pathlib import Path

from conformance.cases.registry import all_cases
from conformance.cli.outputs import is_ordinary_file, write_text
from conformance.config import known_failures
from conformance.config.file import load_config
from conformance.config.settings import Settings
from conformance.config.textfile import read_text
from conformance.model.ending import WHOLE_RUN_CASES
from conformance.model.errors import NoVerdictError
from conformance.model.implementation import Implementation
from conformance.model.results import CaseResult
from conformance.runner.planning import cases_of

_INTEROP = "interop"
_THOROUGH = " --thorough"


class ListRewriter:
    """Rewrites one list. It is created before the run, so that a wrong file is refused at once."""

    def __init__(self, path: Path, settings: Settings, config: Path | None, is_named: bool) -> None:
        """`is_named` is false if the run tests the reference only because no port was chosen."""
        self._path = path
        self._settings = settings
        self._config = config
        self._is_named = is_named
        names = [" ".join(member.name.split()) for member in settings.implementations]
        self._owner = " ".join([_INTEROP if settings.interop else "run", *sorted(names)])
        self._depth = _THOROUGH if settings.thorough else ""
        if str(path).startswith(known_failures.SHIPPED_PREFIX):
            raise NoVerdictError(
                f"cannot write {path}: it is shipped with the suite", "name a file"
            )
        self._read_and_check()

    def write(self, results: list[CaseResult]) -> None:
        # The user may have edited the list during the run.
        old = self._read_and_check()
        is_own = bool(known_failures.owner_of(old)) or self._is_configured()
        new = known_failures.updated_text(
            old,
            results,
            self._owner + self._depth,
            is_own=is_own,
            is_complete=not self._settings.typed_scenarios,
        )
        write_text(self._path, new)

    def _read_and_check(self) -> str:
        text = read_text(self._path) if is_ordinary_file(self._path) else ""
        if globs := known_failures.numbered_globs(text, self._path):
            self._require_owner(text, list(globs))
            cases = cases_of(self._settings)
            for glob, number in globs.items():
                place = f"{self._path}:{number}: not rewritten, as a line does not fit this run"
                known_failures.require_listable(glob, cases, place)
        return text

    def _require_owner(self, text: str, globs: list[str]) -> None:
        """Refuse a list that belongs to another command.

        A configuration that names the list decides who owns it. Otherwise the list's heading does.
        """
        named_in_heading = known_failures.owner_of(text) or ""
        if named_in_heading.endswith(_THOROUGH) and not self._depth:
            hint = "add --thorough, or keep another list for runs without it"
            raise self._refusal("its cases may fail only under --thorough", hint)
        if self._is_configured():
            return
        if name := self._configured_owner():
            raise self._refusal(f"it is the list of {name}", f"write it with `run {name}`")
        claim = f"if it is this run's list, start it with: {known_failures.heading(self._owner)}"
        if owner := named_in_heading.removesuffix(_THOROUGH):
            if not self._covers(owner):
                raise self._refusal(f"it is the list of `{owner}`", claim)
        elif self._settings.interop:
            run_cases = [case for case in all_cases() if case not in WHOLE_RUN_CASES]
            if any(case.matches(glob) for glob in globs for case in run_cases):
                raise self._refusal("it lists cases of `run`", claim)
        elif not self._is_named:
            hint = "name the implementation that it belongs to, even if that is the reference"
            raise self._refusal("this run would judge the reference", hint)

    def _is_configured(self) -> bool:
        """True if the configuration gives this list to the port that this run tests."""
        return not self._settings.interop and self._is_list_of(self._settings.implementations[0])

    def _covers(self, owner: str) -> bool:
        """True if this run is the owner, or is an interop run with all of the owner's ports."""
        if self._settings.interop:
            return set(owner.split()) <= set(self._owner.split())
        return owner == self._owner

    def _configured_owner(self) -> str | None:
        configs = [load_config(start=self._path.resolve().parent)]
        # A configuration that is a pipe can be read only once.
        if self._config is None or self._config.is_file():
            configs.append(load_config(self._config))
        for config in configs:
            for name, implementation in config.implementations.items():
                if self._is_list_of(implementation):
                    return name
        return None

    def _is_list_of(self, implementation: Implementation) -> bool:
        listed = Path(implementation.known_failures or "")
        return listed.is_file() and listed.samefile(self._path)

    def _refusal(self, reason: str, hint: str) -> NoVerdictError:
        return NoVerdictError(f"{self._path} is not rewritten: {reason}", hint)
