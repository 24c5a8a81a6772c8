"""A module that was imported under a test's set-up is imported under it again in a new process.

Its code may write or delete files, and the set-up may be all that keeps it from the real ones.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from itertools import dropwhile
from types import ModuleType
from typing import Any

import pytest

from conformance.system.unpatched import posix
from conformance.testing import baseline, imports, shapes, startup
from conformance.testing.changes import Absent, is_cache
from conformance.testing.parcel import Refusal
from conformance.testing.patches import Need, Patches, is_data, is_submodule
from conformance.testing.pickling import Packer, Unpacker, find
from conformance.testing.shapes import CONTENT, Path


@dataclass(frozen=True)
class SetUp:
    """How the process differed from its start. A variable that was removed is None."""

    variables: dict[str, str | None]
    folder: str | None
    patches: dict[Path, bytes]


by_module: dict[str, SetUp] = {}


def record() -> Callable[[], None]:
    """From the end of collection, until the returned function is called."""
    # Until now, only a conftest.py can have patched anything for the modules that followed it.
    modules = baseline.loaded_modules()
    later = dropwhile(lambda name: not name.endswith("conftest"), modules)
    names = [name for name in later if modules[name].file and not name.endswith("conftest")]
    if stated := {path: value for path, value in _stated(modules) if path[0] not in names}:
        by_module.update(dict.fromkeys(names, SetUp({}, None, _packed(stated, modules))))

    create = SourceFileLoader.create_module
    # To copy a value may import a module, even the one that is being recorded.
    recording: set[str] = set()

    def create_module(loader: SourceFileLoader, spec: ModuleSpec) -> ModuleType | None:
        # The import may be any test's, and must not fail because of us.
        with suppress(Exception):
            if imports.users_file(spec) and spec.name not in recording:
                recording.add(spec.name)
                by_module[spec.name] = _current()
        recording.discard(spec.name)
        return create(loader, spec)

    # Unlike a finder, this also sees a file that is loaded by its path.
    install = partial(setattr, SourceFileLoader, "create_module")
    install(create_module)
    return partial(install, create)


def _current() -> SetUp:
    modules = baseline.loaded_modules()
    for name in by_module.keys() & modules.keys():
        if modules[name].is_being_imported:
            return by_module[name]
    values = {
        change.path: change.value
        for module in modules.values()
        if not module.is_test
        for change in module.changes_since_collection()
        if not (change.is_doubtful or CONTENT in change.path or is_submodule(change))
        if is_data(change.value) or not is_cache(change, module.value)
    }
    now, folder = dict(startup.ENVIRON), posix.getcwd()
    return SetUp(
        {name: now.get(name) for name, _ in now.items() ^ startup.VARIABLES.items()},
        None if folder == startup.FOLDER else folder,
        _packed({**values, **dict(_stated(modules))}, modules),
    )


def _stated(modules: dict[str, baseline.Module]) -> Iterator[tuple[Path, object]]:
    for patch in Patches(modules).all:
        if patch.path and patch.need is Need.REFUSED:
            yield patch.path, patch.value


def _packed(values: dict[Path, object], modules: dict[str, baseline.Module]) -> dict[Path, bytes]:
    def pack(path: Path, value: object) -> bytes:
        packer = Packer({}, lambda name: modules[name].early if name in modules else None, {})
        packer.add("patch", f"the patch of {shapes.name_of(path)}", value)
        return packer.finish()

    packed = {}
    for path, value in values.items():
        try:
            packed[path] = pack(path, value)
        except TypeError as error:
            packed[path] = pack(path, Refusal(str(error)))
    return packed


_in_force: list[SetUp] = []


@contextmanager
def repeated(set_up: SetUp, spare_folder: str) -> Iterator[None]:
    """In a new process, while the module runs."""
    if set_up in _in_force:
        yield
        return
    # Every value is loaded before the first patch can change what its name leads to.
    loaded = []
    _in_force.append(set_up)
    for path, packed in set_up.patches.items():
        with suppress(Exception):
            [(_, _, value)] = Unpacker(packed).entries()
            loaded.append((find(path[:-1]), path[-1], value))
    with pytest.MonkeyPatch.context() as patch:
        for name, text in set_up.variables.items():
            _patch(patch, startup.ENVIRON, (name,), Absent if text is None else text)
        if set_up.folder:
            patch.chdir(set_up.folder if posix.access(set_up.folder, 0) else spare_folder)
        for owner, step, value in loaded:
            with suppress(AttributeError, TypeError):
                _patch(patch, owner, step, value)
        try:
            yield
        finally:
            _in_force.remove(set_up)


def _patch(patch: pytest.MonkeyPatch, owner: Any, step: Any, value: object) -> None:
    if isinstance(step, str) and value is Absent:
        patch.delattr(owner, step, raising=False)
    elif isinstance(step, str):
        patch.setattr(owner, step, value, raising=False)
    elif value is Absent:
        patch.delitem(owner, step[0], raising=False)
    else:
        patch.setitem(owner, step[0], value)
