"""The modules of this process as a new process would have them, and how they differ from that.

Two new processes import each module once and describe it: a survey. What the two disagree on, such
as a pid or the order of a set, is each process's own.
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
    libraries: list[str]
    users: list[str]
    # Each entry of `sys.modules` that no import would make, with its tag and its pickle.
    fakes: dict[str, tuple[str, bytes | None]]


@dataclass
class Survey:
    modules: dict[str, Shapes] = field(default_factory=dict)
    # The supposed fakes that a library turned out to make, as `six` does.
    natural: set[str] = field(default_factory=set)


Surveyor = Callable[[SurveyJob], list[Survey]]


class Module:
    def __init__(self, name: str, value: object) -> None:
        self.value = value
        spec = shapes.attributes_of(value).get("__spec__")
        is_module = issubclass(type(value), ModuleType) and isinstance(spec, ModuleSpec)
        self.is_fake = not (is_module and spec.name == name and spec.loader is not None)
        self.is_fake = self.is_fake and not _is_bare_package(name, value)
        self.file = imports.users_file(spec) if is_module and not self.is_fake else None
        self.scope = Scope(name, self.file is not None)
        # A test module or a conftest.py, which no process imports unless the call needs it.
        self.is_test = self.file is not None and imports.is_test_file(spec, self.file)
        self.is_surveyed = False
        self.fresh: tuple[Shapes, Shapes] | None = None
        # The test modules that importing this one imports.
        self.brings: set[str] = set()
        self._spec = spec
        self.early: Shapes | None = None
        self._comparison: ModuleComparison | None = None

    @property
    def is_being_imported(self) -> bool:
        return getattr(self._spec, "_initializing", False) is True

    def remember(self) -> None:
        if self.scope.is_users and self.early is None:
            self.early = self.scope.describe(self.value, lambda value, _: value)

    def changes_since_collection(self) -> list[Change]:
        """These need no survey."""
        if self.early is None:
            return []
        return ModuleComparison(
            self.scope, self.value, (self.early, self.early), self.early
        ).changes

    def compare(self) -> ModuleComparison:
        assert self.fresh is not None
        if self._comparison is None or self._comparison.is_stale():
            self.remember()
            self._comparison = ModuleComparison(self.scope, self.value, self.fresh, self.early)
        return self._comparison


def _is_bare_package(name: str, value: object) -> bool:
    """With `--import-mode=importlib`, pytest makes up the packages above a test module."""
    members = [part for key, part in shapes.attributes_of(value).items() if key[:2] != "__"]
    if type(value) is not ModuleType or any(type(part) is not ModuleType for part in members):
        return False
    return any(
        other.startswith(f"{name}.") and startup.imported(other) for other in list(sys.modules)
    )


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


def remember_users_modules() -> None:
    """Where a survey cannot tell whether a value was replaced, this earlier look can."""
    for module in loaded_modules().values():
        module.remember()


def survey_new(
    modules: dict[str, Module],
    tests: Collection[str],
    pack_fake: Callable[[str], bytes | None],
    surveyor: Surveyor,
) -> None:
    """Survey these test modules and all other modules, unless that has been done."""
    new = {
        name: module
        for name, module in modules.items()
        if not module.is_surveyed and (name in tests or not module.is_test)
        if not module.is_being_imported
    }
    if not new:
        return
    real = {name: module.scope.is_users for name, module in new.items() if not module.is_fake}
    fakes = {
        name: (module.scope.look(module.value)[0], pack_fake(name))
        for name, module in modules.items()
        if module.is_fake
    }
    libraries = [name for name, is_users in real.items() if not is_users]
    first, second = surveyor(SurveyJob(libraries, [name for name in real if real[name]], fakes))
    described = {**first.modules, **second.modules}.keys() & modules.keys()
    brought = {name for name in described if modules[name].is_test}
    for name in described | new.keys():
        module = modules[name]
        if not module.is_surveyed and name in described and not module.is_fake:
            # An import that takes a port or a lock works in only one of the two.
            both = [survey.modules[name] for survey in (first, second) if name in survey.modules]
            module.fresh, module.brings = (both[0], both[-1]), brought
        module.is_surveyed = True
    for name in first.natural:
        modules[name].is_fake = False


def is_users_module(name: str) -> bool:
    return name == "__main__" or (name in _known and _known[name].scope.is_users)
