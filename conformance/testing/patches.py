"""Finding what was done to this process's modules, and doing it again in a rank.

monkeypatch and `unittest.mock` keep lists of their patches. All else, such as a plain assignment,
is found by comparing each module with its baseline.
"""

import enum
import functools
import sys
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from gc import get_referents, get_referrers
from threading import Thread, local
from typing import Any
from weakref import WeakSet

import pytest

from conformance.testing import internals, mocks, shapes, startup
from conformance.testing.assignments import assignments
from conformance.testing.baseline import Module, is_users_module
from conformance.testing.changes import Absent, Change, Counterpart, assigned_globals, is_cache
from conformance.testing.leftover_caches import is_leftover
from conformance.testing.pickling import find
from conformance.testing.shapes import CONTENT, Path, Step

_GLOBAL_GENERATORS = [("random", "_inst"), ("numpy.random.mtrand", "_rand")]
_DATA = {str, int, float, bool, bytes, type(None)}


class Need(enum.Enum):
    """What becomes of a patch whose value cannot be copied."""

    REFUSED = enum.auto()
    # It may be another test's, so it fails only a rank that uses it.
    REFUSED_IF_USED = enum.auto()
    # It is a cache, which a rank fills for itself.
    LEFT = enum.auto()


@dataclass(frozen=True)
class Patch:
    name: str
    # None if no module leads to the owner.
    path: Path | None
    owner: object
    step: Step
    value: object
    need: Need
    # Patches of one group are carried all together, or not at all.
    group: str | None = None


class Patches:
    def __init__(self, modules: Mapping[str, Module]) -> None:
        self._modules = modules
        self._comparisons = {
            name: module.compare() for name, module in modules.items() if module.fresh is not None
        }
        self._users = [
            counterpart
            for name, comparison in self._comparisons.items()
            if modules[name].scope.is_users
            for counterpart in comparison.counterparts
        ]
        self._assigned = {(id(owner), step) for _, owner, step in assignments()}
        stated = list(self._stated())
        replaced = {patch.path for patch in stated if patch.path}
        found = [patch for patch in self._found() if not _is_under(patch.path, replaced)]
        found = list(self._without_false_aliases(found))
        # A rank has its own of these objects, and the patches make it like ours.
        replaced |= {patch.path for patch in found if patch.path}
        differing = {
            change.path[:end]
            for name, comparison in self._comparisons.items()
            if modules[name].scope.is_users
            for change in comparison.changes
            if change.is_doubtful
            for end in range(2, len(change.path))
        }
        self.references = {
            id(known.value): known.path
            for known in reversed(self._users)
            if not isinstance(known.value, types.FunctionType | type | types.CellType)
            if known.path not in differing and not _is_under(known.path, replaced)
        }
        self.references.update(
            {id(find(path)): path for path in _GLOBAL_GENERATORS if startup.imported(path[0])}
        )
        self.all = [*found, *(self._rerouted(patch, replaced) for patch in stated)]

    def _rerouted(self, patch: Patch, replaced: set[Path]) -> Patch:
        """If another patch brings the owner, its path leads to something else in a new rank."""
        if patch.path is None or not _is_under(patch.path[:-1], replaced):
            return patch
        other = self.references.get(id(patch.owner))
        return replace(patch, path=other and (*other, patch.step))

    def is_reachable(self, target: object) -> bool:
        """Whether any chain of references leads from a module to this object."""
        found = [shapes.attributes_of(module.value) for module in self._modules.values()]
        # The globals of the other modules, pytest's among them, are not entered.
        seen = {id(shapes.attributes_of(module)) for module in list(sys.modules.values())}
        while found:
            found = list({id(v): v for v in get_referents(*found) if id(v) not in seen}.values())
            seen.update(map(id, found))
            found = [value for value in found if not _is_dead_end(type(value))]
        return id(target) in seen

    def _stated(self) -> Iterator[Patch]:
        for owner, step in _stated_places():
            if owner is startup.ENVIRON or owner is sys.modules or _is_tools(owner, step):
                continue
            path = self._path_of(owner)
            place = (*path, step) if path else None
            name = shapes.name_of(place or (f"<{type(owner).__name__}>", step))
            try:
                value = shapes.follow(owner, step) if _has(owner, step) else Absent
            except (AttributeError, KeyError):
                value = Absent
            # pytest-mock adds its detail to the asserts of every mock.
            if not shapes.module_of(value).startswith("pytest_mock"):
                yield Patch(name, place, owner, step, value, Need.REFUSED)

    def _path_of(self, owner: Any) -> Path | None:
        home = sys.modules.get(name := shapes.module_of(owner))
        if home is owner:
            return (name,)
        if shapes.is_mock(owner):
            return None
        if isinstance(owner, type | types.FunctionType):
            with suppress(AttributeError):
                steps = owner.__qualname__.split(".")
                if functools.reduce(shapes.follow, steps, home) is owner and name != "__main__":
                    return (name, *steps)
        everywhere = (comparison.counterparts for comparison in self._comparisons.values())
        for counterparts in (self._users, *everywhere):
            for known in counterparts:
                if known.value is owner:
                    return known.path
        for comparison in self._comparisons.values():
            for change in comparison.changes:
                if change.value is owner and change.path[-1] == CONTENT:
                    return change.path
        for name, module in self._modules.items():
            if (attributes := shapes.attributes_of(module.value)) is owner:
                return (name, "__dict__")
            for key, value in attributes.copy().items():
                if value is owner and not module.is_fake:
                    return (name, key)
        return None

    def _found(self) -> Iterator[Patch]:
        for name, comparison in self._comparisons.items():
            module = self._modules[name]
            for change in comparison.changes:
                if is_submodule(change):
                    continue
                if need := self._need_of(change, module):
                    is_lazy = change.path[1] in assigned_globals(module.value)[0]
                    yield from _patches_for(change, need, name if is_lazy else None)

    def _need_of(self, change: Change, module: Module) -> Need | None:
        """None for a change that is not carried."""
        if shapes.is_fixed(change.owner) or is_leftover(change.owner, change.path[-1]):
            return None
        if (id(change.owner), change.path[-1]) in self._assigned:
            return Need.REFUSED_IF_USED
        if change.is_doubtful:
            # A conftest.py runs once, so even its temporary folder is the same for all ranks.
            return Need.LEFT if str(module.file).endswith("conftest.py") else None
        if module.scope.is_users:
            return Need.LEFT if is_cache(change, module.value) else Need.REFUSED_IF_USED
        is_users = is_users_module(shapes.module_of(change.value))
        if change.value is not Absent and (is_users or shapes.is_mock(change.value)):
            return Need.LEFT if is_cache(change, module.value) else Need.REFUSED_IF_USED
        return _need_in_library(change, module)

    def _without_false_aliases(self, patches: list[Patch]) -> Iterator[Patch]:
        """If two names share an object in a rank but not here, replace it whole."""
        heirs: dict[Path | None, set[int]] = defaultdict(set)
        for known in self._users:
            heirs[known.home].add(id(known.value))
        split: dict[Path, Counterpart] = {
            known.path: known for known in self._users if known.home and len(heirs[known.home]) > 1
        }
        for patch in patches:
            path = patch.path or ()
            if outer := next((path[:end] for end in range(len(path)) if path[:end] in split), None):
                name, value = shapes.name_of(outer), split[outer].value
                yield Patch(name, outer, None, outer[-1], value, patch.need)
            else:
                yield patch


def _need_in_library(change: Change, module: Module) -> Need | None:
    """A library's private state is mostly caches and flags, which would be wrong in a rank."""
    names = [step for step in change.path[1:] if isinstance(step, str)]
    if any("cache" in name.lower() for name in names):
        return None
    if (change.fresh_tag or "").startswith(("def ", "class ")):
        return Need.REFUSED_IF_USED
    # A package may import its own functions when they are first asked for.
    is_own = shapes.module_of(change.value).startswith(change.path[0].partition(".")[0])
    if is_own and change.is_new and change.path[2:] == ():
        return None
    if not any(name.startswith("_") for name in [*change.path[0].split("."), *names]):
        return Need.LEFT if change.is_new else Need.REFUSED_IF_USED
    lazy, every = assigned_globals(module.value)
    if module.scope.is_standard:
        is_setting = change.is_new and names[0] not in every
    else:
        is_setting = names[0] not in lazy and not any(name.startswith("_") for name in names[1:])
    return Need.LEFT if is_setting and is_data(change.value) else None


def is_data(value: Any, depth: int = 4) -> bool:
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (list, set, tuple):
        return depth > 0 and all(is_data(member, depth - 1) for member in value)
    return type(value) in _DATA or type(value).__module__.startswith("pathlib")


def _patches_for(change: Change, need: Need, group: str | None) -> Iterator[Patch]:
    path, value = change.path, change.value
    if path[-1] != CONTENT or not callable(change.owner):
        yield Patch(shapes.name_of(path), path, change.owner, path[-1], value, need, group)
    elif value is not Absent:
        # A cached function cannot be given a value, but the one that it makes can be changed.
        for step, part in (shapes.Scope(path[0], True).look(value)[1] or {}).items():
            if not (shapes.is_fixed(value) or callable(value) or isinstance(value, list)):
                yield Patch(shapes.name_of((*path, step)), (*path, step), value, step, part, need)


def _is_dead_end(kind: type) -> bool:
    """What a thread or a frame holds does not exist in a rank."""
    return issubclass(kind, Thread | types.FrameType) or shapes.is_tool(str(kind.__module__))


def _is_under(path: Path | None, others: set[Path]) -> bool:
    return path is not None and any(path[:end] in others for end in range(2, len(path) + 1))


def is_submodule(change: Change) -> bool:
    """Importing `a.b` sets the attribute `b` of `a`."""
    name = shapes.name_of(change.path)
    return (
        change.value is sys.modules.get(name, Absent)
        and change.path[2:] == ()
        and (change.value is not Absent or _is_package(change.owner))
    )


def _is_package(owner: object) -> bool:
    return "__path__" in shapes.attributes_of(owner)


def _is_tools(owner: object, step: Step) -> bool:
    """A script's globals are copied with the functions that use them."""
    is_hypothesis_test = isinstance(step, str) and step.startswith(internals.HYPOTHESIS_PREFIX)
    return is_hypothesis_test or shapes.belongs_to_tool(owner) or owner is sys.modules["__main__"]


def _has(owner: Any, step: Step) -> bool:
    return step[0] in owner if isinstance(step, tuple) else hasattr(owner, step)


_patchers: WeakSet[Any] = WeakSet()


def _stated_places() -> Iterator[tuple[object, Step]]:
    for kind in (pytest.MonkeyPatch, *mocks.patch_classes()):
        _track_instances(kind)
    for patcher in list(_patchers):
        if issubclass(type(patcher), pytest.MonkeyPatch):
            yield from internals.monkeypatched(patcher)
        else:
            yield from mocks.patched(patcher)


@functools.cache
def _track_instances(kind: Any) -> None:
    """To search all objects for them takes too long to be done for every test."""
    _patchers.update(found for found in get_referrers(kind) if type(found) is kind)
    initialize = kind.__init__

    def track(self: object, *args: object, **kwargs: object) -> None:
        initialize(self, *args, **kwargs)
        _patchers.add(self)

    kind.__init__ = track


def early_values() -> dict[str, list[tuple[Path, object]]]:
    """By module, the plain values that later imports may rely on, such as an output folder."""
    found: dict[str, list[tuple[Path, object]]] = {}
    for path, owner, step in assignments():
        with suppress(LookupError, AttributeError):
            if path and is_users_module(path[0]) and is_data(value := shapes.follow(owner, step)):
                found.setdefault(path[0], []).append((path, value))
    return found


def apply(owner: Any, step: Step, value: object, *, is_stated: bool) -> None:
    """In a rank. A value that was found in an object is put there without its `__setattr__`."""
    is_raw = not is_stated and not isinstance(owner, type | types.ModuleType | local)
    if step == CONTENT:
        if value is not Absent:
            owner.set(value)
    elif value is Absent:
        with suppress(KeyError, AttributeError):
            owner.__delitem__(step[0]) if isinstance(step, tuple) else delattr(owner, step)
    elif isinstance(step, tuple):
        owner[step[0]] = value
    elif is_raw:
        object.__setattr__(owner, step, value)
    elif isinstance(owner, type) and not is_stated:
        type.__setattr__(owner, step, value)
    else:
        setattr(owner, step, value)
