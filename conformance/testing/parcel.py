"""Packs and unpacks the *parcel*: the fake modules, call, patches and settings for a rank.

The parcel is a single pickle, so that objects which its parts share stay shared. An example is a
mock that is both a patch and a fixture's value.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from conformance.testing import baseline, mocks, patches, settings
from conformance.testing.baseline import Module, Surveyor
from conformance.testing.imports import after_import
from conformance.testing.patches import Fallback, Patch, Patches
from conformance.testing.pickling import (
    CrossingError,
    Packer,
    RankFunction,
    Unpacker,
    blaming,
    find,
)

_PATCH_ADVICE = "Make this change inside the rank."


def pack_parcel(
    call: RankFunction, world_size: int, loaded: dict[str, Module], surveyor: Surveyor
) -> tuple[bytes, list[Any]]:
    """Return the parcel, and the mocks that it copies, in the order of a rank's `CallLog`."""
    __tracebackhide__ = True
    with baseline.lock:
        setters = settings.current(world_size)
        tests = {call.module} & loaded.keys()
        while True:
            baseline.survey_new(loaded, tests, _pack_fake, surveyor)
            tests |= {
                name for test in tests for name in loaded[test].imported_tests if name in loaded
            }
            modules = {
                name: module
                for name, module in loaded.items()
                if name in tests or not module.is_test
            }
            packer = _pack(call, modules, setters)
            # The pickle may name further test modules. Their patches must be sent too, so pack
            # again.
            needed = {name for name in packer.modules if name in loaded and loaded[name].is_test}
            if needed <= tests:
                return packer.finish(), packer.mocks
            tests |= needed


def _pack(
    call: RankFunction, modules: dict[str, Module], setters: dict[str, Callable[[], object]]
) -> Packer:
    __tracebackhide__ = True
    all_patches = Patches(modules)
    fakes = {name: module.value for name, module in modules.items() if module.is_fake}
    pending = all_patches.all
    # A value that cannot be pickled leaves the stream broken, so start again after each failure.
    while True:
        packer = Packer(all_patches.references, lambda name: _fresh(modules.get(name)), fakes)
        if (name := _add_fakes(packer, fakes)) is not None:
            del fakes[name]
            continue
        packer.add_call(call)
        if (failure := _add_patches(packer, pending, all_patches)) is None:
            break
        pending = _after_failure(pending, *failure)
    for name, setter in setters.items():
        packer.add("setting", name, setter, _PATCH_ADVICE)
    packer.add("mocks", "a mock", packer.mocks[:])
    return packer


def _fresh(module: Module | None) -> Any:
    return module.fresh[0] if module and module.fresh else None


def _pack_fake(name: str) -> bytes | None:
    with suppress(Exception):
        packer = Packer({}, lambda _: None, {name: sys.modules[name]})
        packer.dump(sys.modules[name])
        return packer.finish()
    return None


def _add_fakes(packer: Packer, fakes: dict[str, object]) -> str | None:
    """Add the fake modules, and return None if all could be pickled.

    A fake that cannot be pickled raises a `CrossingError`. But if a library seems to have made that
    fake, its name is returned instead, so that it can be left out.
    """
    __tracebackhide__ = True
    for name, value in fakes.items():
        try:
            packer.add(
                "module", f"the patch of sys.modules[{name!r}]", (name, value), _PATCH_ADVICE
            )
        except CrossingError:
            package = name.partition(".")[0]
            if name.startswith("_") or (package in sys.modules and package not in fakes):
                return name
            raise
    return None


def _add_patches(
    packer: Packer, pending: list[Patch], all_patches: Patches
) -> tuple[Patch, CrossingError] | None:
    """Add the patches. Return the first patch that cannot be sent, with its error, or None.

    A patch with no path cannot be applied in a rank. That is harmless if its owner has been copied
    into the parcel, or if no module leads to the owner. These patches are checked last, when all
    the copying is done.
    """
    for patch in sorted(pending, key=lambda patch: patch.path is None):
        name = f"the patch of {patch.name}"
        if patch.path is not None:
            entry = patch.path, patch.value, patch.fallback is Fallback.REFUSE
            try:
                packer.add("patch", name, entry, _PATCH_ADVICE)
            except CrossingError as error:
                return patch, error
        elif not packer.has_copied(patch.owner) and all_patches.is_reachable(patch.owner):
            problem = "a rank cannot find the patched object by name"
            text = f"{name} cannot cross into a rank's process: {problem}. {_PATCH_ADVICE}"
            return patch, CrossingError(text)
    return None


def _after_failure(pending: list[Patch], failed: Patch, error: CrossingError) -> list[Patch]:
    """Apply the failed patch's fallback, and return the patches to try next."""
    __tracebackhide__ = True
    if failed.fallback is Fallback.REFUSE:
        raise error
    if failed.fallback is Fallback.REFUSE_IF_USED:
        stand_in = replace(failed, value=Refusal(str(error)))
        return [stand_in if patch is failed else patch for patch in pending]
    others = [patch for patch in pending if patch is not failed]
    return [patch for patch in others if not failed.group or patch.group != failed.group]


@dataclass(frozen=True)
class Refusal:
    """Replaces a value that cannot be pickled. It unpickles as an object that raises if used."""

    message: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _unusable, (self.message,)


# The errors that refusals have raised in this rank. They fail it even if the function catches them.
refusals: list[CrossingError] = []


def _unusable(message: str) -> object:
    """Return an object whose common operations all raise a `CrossingError` with this message."""

    def refuse(*_: object, **__: object) -> NoReturn:
        __tracebackhide__ = True
        refusals.append(CrossingError(message))
        raise refusals[-1]

    names = (
        "getattribute setattr call bool enter exit iter next len getitem setitem contains eq str"
    )
    methods = dict.fromkeys([f"__{name}__" for name in names.split()], refuse)
    return type("Refused", (), methods)()


def unpack_parcel(packed: bytes) -> tuple[RankFunction, Callable[[], None], mocks.CallLog]:
    """Load the parcel in a rank, which imports the modules that the call needs.

    Return the call, a function that applies the settings and patches, and the log of calls to
    mocks.
    """
    entries: dict[str, list[tuple[str, Any]]] = defaultdict(list)
    for kind, name, value in Unpacker(packed).entries():
        entries[kind].append((name, value))
        if kind == "module":
            sys.modules[value[0]] = value[1]
    call = RankFunction.from_parts(dict(argument for _, argument in entries["argument"]))
    [(_, copies)] = entries["mocks"]

    def put_in_force() -> None:
        # Apply the settings first, since their setters call functions that may be patched.
        for name, setter in entries["setting"]:
            with blaming(name):
                setter()
        by_module: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        for name, patch in entries["patch"]:
            path = patch[0]
            by_module[path[0]].append((name, patch))
        later = {name: group for name, group in by_module.items() if name not in sys.modules}
        _apply([patch for name in by_module if name not in later for patch in by_module[name]])
        # A patch is no reason to import its module, so the other patches wait for the import.
        after_import({name: partial(_apply, later[name]) for name in later})

    return call, put_in_force, mocks.CallLog(copies)


def _apply(entries: list[tuple[str, Any]]) -> None:
    # Find all the owners first, since a patch may change where a path leads.
    owners = []
    for name, (path, *_) in entries:
        with blaming(name):
            owners.append(find(path[:-1]))
    for owner, (name, (path, value, is_recorded)) in zip(owners, entries, strict=True):
        with blaming(name):
            patches.apply(owner, path[-1], value, is_recorded=is_recorded)
