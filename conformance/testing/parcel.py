"""One pickle of all that a rank is sent: fake modules, the call, the patches and the settings.

Being one, it keeps what they share, such as a mock that is both a patch and a fixture's value.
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
from conformance.testing.patches import Need, Patch, Patches
from conformance.testing.pickling import CrossingError, Packer, RankFunction, Unpacker, find, naming

_PATCH_ADVICE = "Make this change inside the rank."


def pack_parcel(
    call: RankFunction, world_size: int, loaded: dict[str, Module], surveyor: Surveyor
) -> tuple[bytes, list[Any]]:
    """Also return the mocks in it, in the order in which a rank lists its copies."""
    __tracebackhide__ = True
    with baseline.lock:
        wanted = settings.current(world_size)
        tests = {call.module} & loaded.keys()
        while True:
            baseline.survey_new(loaded, tests, _pack_fake, surveyor)
            tests |= {name for test in tests for name in loaded[test].brings if name in loaded}
            modules = {name: m for name, m in loaded.items() if name in tests or not m.is_test}
            packer = _pack(call, modules, wanted)
            # The pickle may name further test modules, whose state must then be carried too.
            needed = {name for name in packer.modules if name in loaded and loaded[name].is_test}
            if needed <= tests:
                return packer.finish(), packer.mocks
            tests |= needed


def _pack(
    call: RankFunction, modules: dict[str, Module], wanted: dict[str, Callable[[], object]]
) -> Packer:
    __tracebackhide__ = True
    found = Patches(modules)
    fakes = {name: module.value for name, module in modules.items() if module.is_fake}
    pending = found.all
    # A value that fails leaves the pickle broken, so each failure means a new start.
    while True:
        packer = Packer(found.references, lambda name: _fresh(modules.get(name)), fakes)
        if (name := _add_fakes(packer, fakes)) is not None:
            del fakes[name]
            continue
        packer.add_call(call)
        if (failure := _add_patches(packer, pending, found)) is None:
            break
        pending = _after_failure(pending, *failure)
    for name, setter in wanted.items():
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
    """Return the name of one that cannot be copied, and that a library must have made."""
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
    packer: Packer, pending: list[Patch], found: Patches
) -> tuple[Patch, CrossingError] | None:
    for patch in sorted(pending, key=lambda patch: patch.path is None):
        name = f"the patch of {patch.name}"
        if patch.path is not None:
            entry = patch.path, patch.value, patch.need is Need.REFUSED
            try:
                packer.add("patch", name, entry, _PATCH_ADVICE)
            except CrossingError as error:
                return patch, error
        elif not packer.has_copied(patch.owner) and found.is_reachable(patch.owner):
            problem = "a rank cannot find the patched object by name"
            text = f"{name} cannot cross into a rank's process: {problem}. {_PATCH_ADVICE}"
            return patch, CrossingError(text)
    return None


def _after_failure(pending: list[Patch], failed: Patch, error: CrossingError) -> list[Patch]:
    __tracebackhide__ = True
    if failed.need is Need.REFUSED:
        raise error
    if failed.need is Need.REFUSED_IF_USED:
        stand_in = replace(failed, value=Refusal(str(error)))
        return [stand_in if patch is failed else patch for patch in pending]
    others = [patch for patch in pending if patch is not failed]
    return [patch for patch in others if not failed.group or patch.group != failed.group]


@dataclass(frozen=True)
class Refusal:
    message: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _unusable, (self.message,)


# In a rank: the refusals that were set off, in case the function has caught one.
refusals: list[CrossingError] = []


def _unusable(message: str) -> object:
    """An object that raises this message whatever is done with it."""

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
    """Import what the call needs. Also return a function that puts the patches in force."""
    entries: dict[str, list[tuple[str, Any]]] = defaultdict(list)
    for kind, name, value in Unpacker(packed).entries():
        entries[kind].append((name, value))
        if kind == "module":
            sys.modules[value[0]] = value[1]
    call = RankFunction.from_parts(dict(argument for _, argument in entries["argument"]))
    [(_, copies)] = entries["mocks"]

    def put_in_force() -> None:
        # Settings come first, since making them calls functions that may be about to be patched.
        for name, setter in entries["setting"]:
            with naming(name):
                setter()
        later: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        for name, patch in entries["patch"]:
            later[patch[0][0]].append((name, patch))
        now = [patch for name in list(later) if name in sys.modules for patch in later.pop(name)]
        _apply(now)
        # A rank does not import a module only because it is patched.
        after_import({name: partial(_apply, later[name]) for name in later})

    return call, put_in_force, mocks.CallLog(copies)


def _apply(entries: list[tuple[str, Any]]) -> None:
    # Every path is followed before the first patch can change where it leads.
    owners = []
    for name, (path, *_) in entries:
        with naming(name):
            owners.append(find(path[:-1]))
    for owner, (name, (path, value, is_stated)) in zip(owners, entries, strict=True):
        with naming(name):
            patches.apply(owner, path[-1], value, is_stated=is_stated)
