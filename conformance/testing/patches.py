"""Finds the patches on the caller's modules, and applies a patch in a rank.

A *recorded* patch is one that monkeypatch or `unittest.mock` has on its own list. A *detected*
patch, such as a plain assignment, is found by comparing a module with its baseline. A difference
may also be a cache or a value that each process makes for itself, so heuristics decide which
differences count as patches.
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
from conformance.testing.changes import (
    Absent,
    Change,
    Counterpart,
    assigned_globals,
    is_cache,
    lazy_globals,
)
from conformance.testing.leftover_caches import is_leftover
from conformance.testing.pickling import find
from conformance.testing.shapes import CONTENT, Path, Step

_GLOBAL_GENERATORS = [("random", "_inst"), ("numpy.random.mtrand", "_rand")]
_DATA = {str, int, float, bool, bytes, type(None)}


class Fallback(enum.Enum):
    """What to do with a patch whose value cannot be pickled."""

    # Fail the test before any rank starts.
    REFUSE = enum.auto()
    # Fail only if a rank uses the value, since the patch may be meant for another test.
    REFUSE_IF_USED = enum.auto()
    # Leave the patch out. The value is probably a cache, which a rank fills for itself.
    DROP = enum.auto()


@dataclass(frozen=True)
class Patch:
    name: str
    # None if no path to the owner is known.
    path: Path | None
    owner: object
    step: Step
    value: object
    fallback: Fallback
    # If a patch is dropped, so is its whole group: the lazy globals of one module.
    group: str | None = None


class Patches:
    """The patches on these modules at one moment.

    `all` lists the patches. `references` gives, by id, the path of each object that a rank has too.
    Such an object needs no copying, since the patches make the rank's object equal to the caller's.
    """

    def __init__(self, modules: Mapping[str, Module]) -> None:
        self._modules = modules
        self._comparisons = {
            name: module.compare() for name, module in modules.items() if module.fresh is not None
        }
        self._users_counterparts = [
            counterpart
            for name, comparison in self._comparisons.items()
            if modules[name].scope.is_users
            for counterpart in comparison.counterparts
        ]
        self._assigned = {(id(owner), step) for _, owner, step in assignments()}
        recorded = list(self._recorded())
        replaced = {patch.path for patch in recorded if patch.path}
        detected = [patch for patch in self._detected() if not _is_under(patch.path, replaced)]
        detected = list(self._without_false_aliases(detected))
        replaced |= {patch.path for patch in detected if patch.path}
        # An object with a doubtful part may differ in a rank, so it is copied.
        doubtful_owners = {
            change.path[:end]
            for name, comparison in self._comparisons.items()
            if modules[name].scope.is_users
            for change in comparison.changes
            if change.is_doubtful
            for end in range(2, len(change.path))
        }
        self.references = {
            id(counterpart.value): counterpart.path
            for counterpart in reversed(self._users_counterparts)
            if not isinstance(counterpart.value, types.FunctionType | type | types.CellType)
            if counterpart.path not in doubtful_owners and not _is_under(counterpart.path, replaced)
        }
        self.references.update(
            {id(find(path)): path for path in _GLOBAL_GENERATORS if startup.imported(path[0])}
        )
        self.all = [*detected, *(self._rerouted(patch, replaced) for patch in recorded)]

    def _rerouted(self, patch: Patch, replaced: set[Path]) -> Patch:
        """Find another path for a patch whose owner is itself put in place by a patch.

        A rank follows all paths before it patches anything, so the old path would lead to the wrong
        object. If there is no other path, the new path is None.
        """
        if patch.path is None or not _is_under(patch.path[:-1], replaced):
            return patch
        owner_path = self.references.get(id(patch.owner))
        return replace(patch, path=(*owner_path, patch.step) if owner_path else None)

    def is_reachable(self, target: object) -> bool:
        """True if a chain of references leads from one of the modules to this object."""
        frontier = [shapes.attributes_of(module.value) for module in self._modules.values()]
        # Marking all modules' globals as seen keeps the search out of the others, such as pytest.
        seen = {id(shapes.attributes_of(module)) for module in list(sys.modules.values())}
        while frontier:
            new = {id(value): value for value in get_referents(*frontier) if id(value) not in seen}
            seen.update(new)
            frontier = [value for value in new.values() if not _is_dead_end(type(value))]
        return id(target) in seen

    def _recorded(self) -> Iterator[Patch]:
        for owner, step in _recorded_places():
            if _is_ignored(owner, step):
                continue
            path = self._path_of(owner)
            place = (*path, step) if path else None
            name = shapes.name_of(place or (f"<{type(owner).__name__}>", step))
            try:
                value = shapes.follow(owner, step) if _has(owner, step) else Absent
            except (AttributeError, KeyError):
                value = Absent
            # pytest-mock patches the assert methods of all mocks, which is not part of the test.
            if not shapes.module_of(value).startswith("pytest_mock"):
                yield Patch(name, place, owner, step, value, Fallback.REFUSE)

    def _path_of(self, owner: Any) -> Path | None:
        """Return a path that leads from a module to this object, or None if none is known."""
        defining_module = sys.modules.get(name := shapes.module_of(owner))
        if defining_module is owner:
            return (name,)
        if shapes.is_mock(owner):
            return None
        if isinstance(owner, type | types.FunctionType):
            with suppress(AttributeError):
                steps = owner.__qualname__.split(".")
                if (
                    functools.reduce(shapes.follow, steps, defining_module) is owner
                    and name != "__main__"
                ):
                    return (name, *steps)
        everywhere = (comparison.counterparts for comparison in self._comparisons.values())
        for counterparts in (self._users_counterparts, *everywhere):
            for counterpart in counterparts:
                if counterpart.value is owner:
                    return counterpart.path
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

    def _detected(self) -> Iterator[Patch]:
        for name, comparison in self._comparisons.items():
            module = self._modules[name]
            for change in comparison.changes:
                if is_submodule(change):
                    continue
                if fallback := self._fallback_for(change, module):
                    is_lazy = change.path[1] in lazy_globals(module.value)
                    yield from _patches_for(change, fallback, name if is_lazy else None)

    def _fallback_for(self, change: Change, module: Module) -> Fallback | None:
        """Return the fallback of the patch that this change makes, or None if it makes no patch."""
        if shapes.has_fixed_parts(change.owner) or is_leftover(change.owner, change.path[-1]):
            return None
        if (id(change.owner), change.path[-1]) in self._assigned:
            return Fallback.REFUSE_IF_USED
        if change.is_doubtful:
            # A conftest.py is meant to run once, so all ranks get the caller's values of it, even
            # the name of a temporary folder.
            return Fallback.DROP if str(module.file).endswith("conftest.py") else None
        if module.scope.is_users or _is_users_value(change.value):
            return Fallback.DROP if is_cache(change, module.value) else Fallback.REFUSE_IF_USED
        return _fallback_in_library(change, module)

    def _without_false_aliases(self, patches: list[Patch]) -> Iterator[Patch]:
        """Replace an object whole if a patch inside it would reach another object in a rank.

        That happens if two paths lead to one object in a new process, but to two in the caller.
        """
        ids_by_home: dict[Path | None, set[int]] = defaultdict(set)
        for counterpart in self._users_counterparts:
            ids_by_home[counterpart.home].add(id(counterpart.value))
        split: dict[Path, Counterpart] = {
            counterpart.path: counterpart
            for counterpart in self._users_counterparts
            if counterpart.home and len(ids_by_home[counterpart.home]) > 1
        }
        for patch in patches:
            path = patch.path or ()
            if outer := next((path[:end] for end in range(len(path)) if path[:end] in split), None):
                name, value = shapes.name_of(outer), split[outer].value
                yield Patch(name, outer, None, outer[-1], value, patch.fallback)
            else:
                yield patch


def _is_users_value(value: object) -> bool:
    if value is Absent:
        return False
    return is_users_module(shapes.module_of(value)) or shapes.is_mock(value)


def _fallback_in_library(change: Change, module: Module) -> Fallback | None:
    """Return the fallback for a change in a library, or None if the change makes no patch.

    A library's private state is mostly caches and flags, which would be wrong in a rank.
    """
    names = [step for step in change.path[1:] if isinstance(step, str)]
    if any("cache" in name.lower() for name in names):
        return None
    if (change.fresh_tag or "").startswith(("def ", "class ")):
        return Fallback.REFUSE_IF_USED
    # A package may import its own functions lazily, which adds them to its globals.
    is_own = shapes.module_of(change.value).startswith(change.path[0].partition(".")[0])
    if is_own and change.is_new and len(change.path) == 2:
        return None
    if not any(name.startswith("_") for name in [*change.path[0].split("."), *names]):
        return Fallback.DROP if change.is_new else Fallback.REFUSE_IF_USED
    # The name is private. It is sent only if it holds plain data that looks like a user's setting.
    lazy, assigned = assigned_globals(module.value)
    if module.scope.is_standard:
        is_setting = change.is_new and names[0] not in assigned
    else:
        is_setting = names[0] not in lazy and not any(name.startswith("_") for name in names[1:])
    return Fallback.DROP if is_setting and is_data(change.value) else None


def is_data(value: Any, depth: int = 4) -> bool:
    """True if the value is a scalar or a file path, or a built-in container of such values."""
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (list, set, tuple):
        return depth > 0 and all(is_data(member, depth - 1) for member in value)
    return type(value) in _DATA or type(value).__module__.startswith("pathlib")


def _patches_for(change: Change, fallback: Fallback, group: str | None) -> Iterator[Patch]:
    path, value = change.path, change.value
    if path[-1] != CONTENT or not callable(change.owner):
        yield Patch(shapes.name_of(path), path, change.owner, path[-1], value, fallback, group)
    elif value is not Absent:
        # A function's cache cannot be set, so patch the parts of the object that it returns.
        for step, part in (shapes.Scope(path[0], True).look(value)[1] or {}).items():
            if not (shapes.has_fixed_parts(value) or callable(value) or isinstance(value, list)):
                yield Patch(
                    shapes.name_of((*path, step)), (*path, step), value, step, part, fallback
                )


def _is_dead_end(kind: type) -> bool:
    """True for threads, frames and test tools' objects, whose contents do not exist in a rank."""
    return issubclass(kind, Thread | types.FrameType) or shapes.is_tool(str(kind.__module__))


def _is_under(path: Path | None, others: set[Path]) -> bool:
    """True if the path is one of `others`, or continues one of them."""
    return path is not None and any(path[:end] in others for end in range(2, len(path) + 1))


def is_submodule(change: Change) -> bool:
    """True if the change comes from an import: importing `a.b` sets the attribute `b` of `a`."""
    name = shapes.name_of(change.path)
    return (
        change.value is sys.modules.get(name, Absent)
        and len(change.path) == 2
        and (change.value is not Absent or "__path__" in shapes.attributes_of(change.owner))
    )


def _is_ignored(owner: object, step: Step) -> bool:
    """True if a recorded patch of this place is not repeated in a rank."""
    # The environment, the fake modules and a script's globals all reach a rank by other means.
    if owner is startup.ENVIRON or owner is sys.modules or owner is sys.modules["__main__"]:
        return True
    is_hypothesis_attribute = isinstance(step, str) and step.startswith(internals.HYPOTHESIS_PREFIX)
    return is_hypothesis_attribute or shapes.belongs_to_tool(owner)


def _has(owner: Any, step: Step) -> bool:
    return step[0] in owner if isinstance(step, tuple) else hasattr(owner, step)


_patchers: WeakSet[Any] = WeakSet()


def _recorded_places() -> Iterator[tuple[object, Step]]:
    for kind in (pytest.MonkeyPatch, *mocks.patch_classes()):
        _track_instances(kind)
    for patcher in list(_patchers):
        if issubclass(type(patcher), pytest.MonkeyPatch):
            yield from internals.monkeypatched(patcher)
        else:
            yield from mocks.patched(patcher)


@functools.cache
def _track_instances(kind: Any) -> None:
    """Keep all present and future instances of this class in `_patchers`.

    The search of all objects is too slow to repeat for each test, so `__init__` adds later
    instances.
    """
    _patchers.update(referrer for referrer in get_referrers(kind) if type(referrer) is kind)
    initialize = kind.__init__

    def track(self: object, *args: object, **kwargs: object) -> None:
        initialize(self, *args, **kwargs)
        _patchers.add(self)

    kind.__init__ = track


def early_values() -> dict[str, list[tuple[Path, object]]]:
    """Return, by module, the plain values that a conftest.py or a script has assigned.

    A new process sets them as soon as it has imported the module, since later imports may rely on
    them. An example is an output folder.
    """
    by_module: dict[str, list[tuple[Path, object]]] = {}
    for path, owner, step in assignments():
        with suppress(LookupError, AttributeError):
            if path and is_users_module(path[0]) and is_data(value := shapes.follow(owner, step)):
                by_module.setdefault(path[0], []).append((path, value))
    return by_module


def apply(owner: Any, step: Step, value: object, *, is_recorded: bool) -> None:
    """Apply one patch in a new process.

    A detected value was read from the owner's own storage, so it bypasses any custom `__setattr__`.
    """
    if step == CONTENT:
        if value is not Absent:
            owner.set(value)
    elif value is Absent:
        with suppress(KeyError, AttributeError):
            if isinstance(step, tuple):
                owner.__delitem__(step[0])
            else:
                delattr(owner, step)
    elif isinstance(step, tuple):
        owner[step[0]] = value
    elif is_recorded or isinstance(owner, types.ModuleType | local):
        setattr(owner, step, value)
    elif isinstance(owner, type):
        type.__setattr__(owner, step, value)
    else:
        object.__setattr__(owner, step, value)
