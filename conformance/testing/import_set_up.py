"""Records the set-up under which each of the user's modules was imported, and repeats it.

A *set-up* is the patches, environment variables and working folder that were in force. A module's
top-level code runs again in each rank and survey process. That code may write or delete files, and
a fixture's set-up may be all that keeps it away from the real files.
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
from conformance.testing.patches import Fallback, Patches, is_data, is_submodule
from conformance.testing.pickling import Packer, Unpacker, find
from conformance.testing.shapes import CONTENT, Path


@dataclass(frozen=True)
class SetUp:
    """How the caller differed from its state at start-up when it imported a module."""

    # A variable that was removed has the value None.
    variables: dict[str, str | None]
    # None if the working folder had not changed.
    folder: str | None
    patches: dict[Path, bytes]


by_module: dict[str, SetUp] = {}


def record() -> Callable[[], None]:
    """Start recording set-ups in `by_module`, and return a function that stops the recording."""
    # Collection has just ended, so any patch in force is taken to be a conftest.py's. It applies to
    # the user's modules that were imported after the first conftest.py.
    modules = baseline.loaded_modules()
    later = dropwhile(lambda name: not name.endswith("conftest"), modules)
    names = [name for name in later if modules[name].file and not name.endswith("conftest")]
    if recorded := {path: value for path, value in _recorded(modules) if path[0] not in names}:
        by_module.update(dict.fromkeys(names, SetUp({}, None, _packed(recorded, modules))))

    create = SourceFileLoader.create_module
    # Pickling a patch may import a module, even the module that is being recorded.
    recording: set[str] = set()

    def create_module(loader: SourceFileLoader, spec: ModuleSpec) -> ModuleType | None:
        # The import may belong to a test without ranks, so recording must never break it.
        with suppress(Exception):
            if imports.users_file(spec) and spec.name not in recording:
                recording.add(spec.name)
                by_module[spec.name] = _current()
        recording.discard(spec.name)
        return create(loader, spec)

    # Unlike a finder on `sys.meta_path`, this hook also sees a file that is loaded by its path.
    install = partial(setattr, SourceFileLoader, "create_module")
    install(create_module)
    return partial(install, create)


def _current() -> SetUp:
    modules = baseline.loaded_modules()
    # A nested import shares the set-up of the module that is importing it.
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
    variables, folder = dict(startup.ENVIRON), posix.getcwd()
    return SetUp(
        {name: variables.get(name) for name, _ in variables.items() ^ startup.VARIABLES.items()},
        None if folder == startup.FOLDER else folder,
        _packed({**values, **dict(_recorded(modules))}, modules),
    )


def _recorded(modules: dict[str, baseline.Module]) -> Iterator[tuple[Path, object]]:
    """Yield the path and the value of each patch that monkeypatch or `unittest.mock` has made."""
    for patch in Patches(modules).all:
        if patch.path and patch.fallback is Fallback.REFUSE:
            yield patch.path, patch.value


def _packed(values: dict[Path, object], modules: dict[str, baseline.Module]) -> dict[Path, bytes]:
    """Pickle each value separately. A value that cannot be pickled becomes a `Refusal`."""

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


# A nested import must not apply the same set-up a second time.
_in_force: list[SetUp] = []


@contextmanager
def repeated(set_up: SetUp, spare_folder: str) -> Iterator[None]:
    """Put the set-up in force in a new process while a module's top-level code runs.

    `spare_folder` is the working folder if the recorded folder has been removed.
    """
    if set_up in _in_force:
        yield
        return
    # Load all values and owners first, since a patch may change what a name leads to.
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
