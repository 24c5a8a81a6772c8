"""Tracks the caller's modules, each with its baseline: its state as a new process imports it.

To get a baseline, two new processes import the module and describe it. That is a *survey*, and it
is done once for each module. A value on which the two disagree, such as a pid or the order of a
set, belongs to each process and is not a patch.

A *fake* is an entry of `sys.modules` that no import would make, such as a mock.
"""

import sys
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import ModuleType

from conformance.testing import imports, shapes, startup
from conformance.testing.changes import Change, ModuleComparison, Shapes
from conformance.testing.shapes import Scope


@dataclass(frozen=True)
class SurveyJob:
    """The names of the library modules and of the user's modules that a survey must import."""

    libraries: list[str]
    users: list[str]
    # The tag and the pickle of each fake, by name. The pickle is None if pickling failed.
    fakes: dict[str, tuple[str, bytes | None]]


@dataclass
class Survey:
    """The answer of one survey process."""

    modules: dict[str, Shapes] = field(default_factory=dict)
    # These entries looked like fakes, but a library's import makes them, as that of `six` does.
    made_by_libraries: set[str] = field(default_factory=set)


Surveyor = Callable[[SurveyJob], list[Survey]]


class Module:
    """One entry of the caller's `sys.modules`, with its baseline once it has been surveyed."""

    def __init__(self, name: str, value: object) -> None:
        self.value = value
        spec = shapes.attributes_of(value).get("__spec__")
        is_module = issubclass(type(value), ModuleType) and isinstance(spec, ModuleSpec)
        self.is_fake = not (is_module and spec.name == name and spec.loader is not None)
        self.is_fake = self.is_fake and not _is_bare_package(name, value)
        self.file = imports.users_file(spec) if is_module and not self.is_fake else None
        self.scope = Scope(name, self.file is not None)
        # A new process imports a test module or a conftest.py only if the call needs it.
        self.is_test = self.file is not None and imports.is_test_file(spec, self.file)
        self.is_surveyed = False
        # The baseline: the module's shapes in each of the two survey processes.
        self.fresh: tuple[Shapes, Shapes] | None = None
        # The test modules that were imported in the same survey as this module.
        self.imported_tests: set[str] = set()
        self._spec = spec
        # The shapes of a user's module when this process first examined it. Under pytest, that is
        # before any fixture has run, unless the module is imported later.
        self.early: Shapes | None = None
        self._comparison: ModuleComparison | None = None

    @property
    def is_being_imported(self) -> bool:
        return getattr(self._spec, "_initializing", False) is True

    def record_early(self) -> None:
        """Record the `early` shapes of a user's module, if that has not been done yet.

        A survey cannot show whether a value that differs in each process, such as a pid, was
        replaced. A comparison with these shapes can.
        """
        if self.scope.is_users and self.early is None:
            self.early = self.scope.describe(self.value, lambda value, _: value)

    def changes_since_collection(self) -> list[Change]:
        """Return how the module differs from its `early` shapes, which needs no survey."""
        if self.early is None:
            return []
        return ModuleComparison(
            self.scope, self.value, (self.early, self.early), self.early
        ).changes

    def compare(self) -> ModuleComparison:
        assert self.fresh is not None
        if self._comparison is None or self._comparison.is_stale():
            self.record_early()
            self._comparison = ModuleComparison(self.scope, self.value, self.fresh, self.early)
        return self._comparison


def _is_bare_package(name: str, value: object) -> bool:
    """True if this is a package that holds nothing but imported submodules.

    With `--import-mode=importlib`, pytest makes such packages above a test module. They have no
    loader, but are not fakes.
    """
    members = [
        part for key, part in shapes.attributes_of(value).items() if not key.startswith("__")
    ]
    if type(value) is not ModuleType or any(type(part) is not ModuleType for part in members):
        return False
    return any(
        child.startswith(f"{name}.") and startup.imported(child) for child in list(sys.modules)
    )


# Threads that call `run_ranks` at the same time share the surveys and the comparisons.
lock = threading.RLock()
_known: dict[str, Module] = {}


def loaded_modules() -> dict[str, Module]:
    found = {}
    for name, value in sys.modules.copy().items():
        if (module := _known.get(name)) is None or module.value is not value:
            if not shapes.is_examined(name):
                continue
            module = _known[name] = Module(name, value)
        found[name] = module
    return found


def survey_new(
    modules: dict[str, Module],
    tests: Collection[str],
    pack_fake: Callable[[str], bytes | None],
    surveyor: Surveyor,
) -> None:
    """Survey the modules that lack a survey. Of the test modules, take only those in `tests`."""
    new = {
        name: module
        for name, module in modules.items()
        if not module.is_surveyed and (name in tests or not module.is_test)
        if not module.is_being_imported
    }
    if not new:
        return
    real = [name for name, module in new.items() if not module.is_fake]
    libraries = [name for name in real if not new[name].scope.is_users]
    users = [name for name in real if new[name].scope.is_users]
    fakes = {
        name: (module.scope.look(module.value)[0], pack_fake(name))
        for name, module in modules.items()
        if module.is_fake
    }
    first, second = surveyor(SurveyJob(libraries, users, fakes))
    described = {**first.modules, **second.modules}.keys() & modules.keys()
    imported_tests = {name for name in described if modules[name].is_test}
    for name in described | new.keys():
        module = modules[name]
        if not module.is_surveyed and name in described and not module.is_fake:
            # An import that takes a TCP port or a file lock may succeed in only one survey process.
            both = [survey.modules[name] for survey in (first, second) if name in survey.modules]
            module.fresh, module.imported_tests = (both[0], both[-1]), imported_tests
        module.is_surveyed = True
    for name in first.made_by_libraries:
        modules[name].is_fake = False


def is_users_module(name: str) -> bool:
    return name == "__main__" or (name in _known and _known[name].scope.is_users)
