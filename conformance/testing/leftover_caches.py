"""Recognises the caches that the body of an earlier test filled, so that ranks do not get them.

Such a *leftover* is not part of a later test's set-up, and may be wrong in another process. Each
place that looks like a cache is a *slot*. A slot that changes while a test's body runs holds a
leftover until it changes again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from conformance.testing import shapes
from conformance.testing.baseline import Module
from conformance.testing.changes import lazy_globals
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
# The keys of the slots that a test's body filled. A key is the owner's id and the attribute's name.
_filled: set[tuple[int, object]] = set()


def find_slots(module: Module) -> None:
    """Find the slots of a user's module, and note their values."""
    if module.scope.is_users:
        for owner, name in _lazy_attributes(module):
            slot = _Slot(shapes.attributes_of(owner), name, module.scope)
            _slots.setdefault((id(owner), name), slot).note()


def forget_undone() -> None:
    """Between tests, forget the leftovers that have been changed or removed.

    A later fixture may assign the same value on purpose, and that value must reach the ranks.
    """
    for key, slot in _slots.items():
        if not slot.is_as_noted():
            _filled.discard(key)
            if slot.attributes.get(slot.name) is None:
                slot.note()


@contextmanager
def body_of_test() -> Iterator[None]:
    """Mark the slots that change inside this block as leftovers."""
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
    yield from ((module.value, name) for name in lazy_globals(module.value))
    for owner in list(shapes.attributes_of(module.value).values()):
        if issubclass(type(owner), type) and owner.__module__ == module.scope.name:
            # A class attribute that is None, and that a class method or a static method uses, may
            # be a singleton's `_instance`.
            members = vars(owner)
            used = {
                name
                for member in members.values()
                if type(member) in (classmethod, staticmethod)
                if type(member.__func__) is FunctionType
                for name in member.__func__.__code__.co_names
            }
            yield from ((owner, name) for name in used if name in members and members[name] is None)
