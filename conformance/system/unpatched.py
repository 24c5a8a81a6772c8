"""Gives access to the standard library without the patches that a user's tests put on it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import BuiltinImporter, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any


def _private_copy(name: str) -> Any:
    """Load a second instance of a C module. It is not in `sys.modules`, so no patch finds it."""
    spec = BuiltinImporter.find_spec(name) or PathFinder.find_spec(name)
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import os as posix
    import time
else:
    posix, time = _private_copy("posix"), _private_copy("time")

__all__ = ["LibraryPatches", "posix", "time"]

_ABSENT = object()


class LibraryPatches:
    """Records the functions, classes and methods of some packages, to undo later patches."""

    def __init__(self, *packages: str) -> None:
        owners: list[Any] = []
        for name, module in sys.modules.copy().items():
            if name.partition(".")[0] in packages:
                members = vars(module).values()
                classes = [cls for cls in members if isinstance(cls, type)]
                owners += [module, *(cls for cls in classes if cls.__module__ == name)]
        self._originals = [(owner, dict(vars(owner))) for owner in owners]

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Restore the recorded originals, and put the patches back on exit."""
        with ExitStack() as patches:
            for owner, originals in self._originals:
                if vars(owner) != originals:
                    _lift(owner, originals, patches)
            yield


def _lift(owner: Any, originals: dict[str, Any], patches: ExitStack) -> None:
    for name, value in dict(vars(owner)).items():
        original = originals.get(name, _ABSENT)
        if value is original:
            continue
        if callable(original) or isinstance(original, ModuleType | classmethod | property):
            setattr(owner, name, original)
            patches.callback(setattr, owner, name, value)
        elif original is _ABSENT and isinstance(owner, type) and callable(value):
            # The patch hides an inherited method, as a patch of `socket.socket.connect` does.
            delattr(owner, name)
            patches.callback(setattr, owner, name, value)
