"""The caches that earlier tests have filled. They are no part of a later test's set-up."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from conformance.testing import shapes
from conformance.testing.baseline import Module
from conformance.testing.changes import assigned_globals
from conformance.testing.shapes import Scope


@dataclass
class _Slot:
    """A global or a class attribute that the module's own code fills on first use."""

    attributes: Any
    name: str
    scope: Scope
    value: object = None
    tag: str = ""

    def note(self) -> None:
        self.value = self.attributes.get(self.name)
        self.tag = shapes.deep_tag(self.value, self.scope)

    def is_as_noted(self) -> bool:
        value = self.attributes.get(self.name)
        return value is self.value and shapes.deep_tag(value, self.scope) == self.tag


_slots: dict[tuple[int, object], _Slot] = {}
# Those that still hold what an earlier test's body, and nothing since, has put there.
_filled: set[tuple[int, object]] = set()


def begin(modules: Iterable[Module]) -> None:
    for module in modules:
        if module.scope.is_users:
            for owner, name in _lazy_attributes(module):
                slot = _Slot(shapes.attributes_of(owner), name, module.scope)
                _slots.setdefault((id(owner), name), slot).note()


def forget_undone() -> None:
    """Between tests. A later fixture may assign the same value, and mean it."""
    for key, slot in _slots.items():
        if not slot.is_as_noted():
            _filled.discard(key)
            if slot.attributes.get(slot.name) is None:
                slot.note()


@contextmanager
def body_of_test() -> Iterator[None]:
    untouched = {key: slot for key, slot in _slots.items() if slot.is_as_noted()}
    try:
        yield
    finally:
        for key, slot in untouched.items():
            if not slot.is_as_noted():
                slot.note()
                _filled.add(key)


def is_leftover(owner: object, step: object) -> bool:
    return (key := (id(owner), step)) in _filled and _slots[key].is_as_noted()


def _lazy_attributes(module: Module) -> Iterator[tuple[object, str]]:
    yield from ((module.value, name) for name in assigned_globals(module.value)[0])
    for owner in list(shapes.attributes_of(module.value).values()):
        if issubclass(type(owner), type) and owner.__module__ == module.scope.name:
            # A singleton's `_instance`.
            members = vars(owner)
            makers = [
                m.__func__ for m in members.values() if type(m) in (classmethod, staticmethod)
            ]
            used = {n for f in makers if type(f) is FunctionType for n in f.__code__.co_names}
            yield from ((owner, name) for name in used if members.get(name, owner) is None)
