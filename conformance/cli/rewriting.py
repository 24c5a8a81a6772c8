"""`--write-known-failures`: only a run of the list's own implementation may change a list."""

from collections.abc import Iterator
from pathlib import Path

from conformance.cases.registry import all_cases
from conformance.cli.outputs import is_stored, write_text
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
    """Made before the run, so that a file that it may not change is refused at once."""

    def __init__(self, path: Path, settings: Settings, config: Path | None, is_named: bool) -> None:
        """`is_named` is false if the run fell back on the reference."""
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
        self._old_text()

    def write(self, results: list[CaseResult]) -> None:
        # The user may have edited the list during the run.
        old = self._old_text()
        is_own = bool(known_failures.owner_of(old)) or self._is_configured()
        new = known_failures.updated_text(
            old,
            results,
            self._owner + self._depth,
            is_own=is_own,
            is_complete=not self._settings.typed_scenarios,
        )
        write_text(self._path, new)

    def _old_text(self) -> str:
        text = read_text(self._path) if is_stored(self._path) else ""
        if globs := known_failures.numbered_globs(text, self._path):
            self._require_owner(text, list(globs))
            cases = cases_of(self._settings)
            for glob, number in globs.items():
                place = f"{self._path}:{number}: not rewritten, as this is no list of this run"
                known_failures.require_listable(glob, cases, place)
        return text

    def _require_owner(self, text: str, globs: list[str]) -> None:
        """The configuration says whose list it is. Failing that, its heading does."""
        headed = known_failures.owner_of(text) or ""
        if headed.endswith(_THOROUGH) and not self._depth:
            hint = "add --thorough, or keep another list for runs without it"
            raise self._refusal("its cases may fail only under --thorough", hint)
        if self._is_configured():
            return
        for name in self._configured_owners():
            raise self._refusal(f"it is the list of {name}", f"write it with `run {name}`")
        claim = f"if it is this run's, head it with: {known_failures.heading(self._owner)}"
        if owner := headed.removesuffix(_THOROUGH):
            if not self._covers(owner):
                raise self._refusal(f"it is the list of `{owner}`", claim)
        elif self._settings.interop:
            of_run = [case for case in all_cases() if case not in WHOLE_RUN_CASES]
            if any(case.matches(glob) for glob in globs for case in of_run):
                raise self._refusal("it lists cases of `run`", claim)
        elif not self._is_named:
            hint = "name the implementation that it belongs to, even if that is the reference"
            raise self._refusal("this run would judge the reference", hint)

    def _is_configured(self) -> bool:
        return not self._settings.interop and self._is_list_of(self._settings.implementations[0])

    def _covers(self, owner: str) -> bool:
        """A larger matrix runs every case of a smaller one."""
        if self._settings.interop:
            return set(owner.split()) <= set(self._owner.split())
        return owner == self._owner

    def _configured_owners(self) -> Iterator[str]:
        configs = [load_config(start=self._path.resolve().parent)]
        # A configuration that is a pipe can be read only once.
        if self._config is None or self._config.is_file():
            configs.append(load_config(self._config))
        for config in configs:
            for name, implementation in config.implementations.items():
                if self._is_list_of(implementation):
                    yield name

    def _is_list_of(self, implementation: Implementation) -> bool:
        listed = Path(implementation.known_failures or "")
        return listed.is_file() and listed.samefile(self._path)

    def _refusal(self, reason: str, hint: str) -> NoVerdictError:
        return NoVerdictError(f"{self._path} is not rewritten: {reason}", hint)
