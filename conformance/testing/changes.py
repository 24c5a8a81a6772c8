"""How one module of this process differs from the same module in two new processes."""

import dis
import functools
import inspect
import operator
import types
from collections.abc import Iterator
from dataclasses import dataclass
from gc import get_referents
from itertools import chain
from pickle import loads
from typing import Any

from conformance.testing import shapes
from conformance.testing.seeds import was_seeded
from conformance.testing.shapes import CONTENT, Parts, Path, Scope, Shape, Step

Shapes = dict[Step, Shape]


class Absent:
    """In place of a value that was deleted."""


@dataclass(frozen=True)
class Change:
    path: Path
    owner: object
    value: object
    # The tag of what a new process has at this path, if it has anything.
    fresh_tag: str | None
    # The new processes disagree, or cannot show the value, so it may well be the import's own.
    is_doubtful: bool

    @property
    def is_new(self) -> bool:
        return self.fresh_tag is None


@dataclass(frozen=True)
class Counterpart:
    """An object of this process, and where a new process has one of the same kind."""

    value: object
    path: Path
    # Where that process first met it. Paths with the same home lead to one object there.
    home: Path | None


class ModuleComparison:
    """Is made again only when `is_stale`, since most modules never change."""

    def __init__(
        self, scope: Scope, module: object, fresh: tuple[Shapes, Shapes], early: Shapes | None
    ) -> None:
        """`early` is the module before any fixture ran, with each value as its note."""
        self.changes: list[Change] = []
        self.counterparts: list[Counterpart] = []
        self._scope = scope
        self._visited: dict[tuple[int, int], object] = {}
        self._containers: list[Any] = [shapes.attributes_of(module)]
        self._looked_at: list[tuple[object, str, list[Any]]] = []
        self._compare_parts(module, scope.globals_of(module), (scope.name,), *fresh, early)
        self._dicts = [found for found in self._containers if type(found) is dict]
        self._contents = self._current_contents()

    def is_stale(self) -> bool:
        return not _are_identical(self._current_contents(), self._contents) or any(
            (look := self._scope.look(value))[0] != tag
            or not _are_identical(list((look[1] or {}).values()), parts)
            for value, tag, parts in self._looked_at
        )

    def _current_contents(self) -> list[Any]:
        contents = get_referents(*self._containers)
        if self._scope.is_users:
            contents += chain.from_iterable(self._dicts)
        return contents

    def _compare_parts(
        self,
        owner: object,
        parts: Parts,
        path: Path,
        first: Shapes,
        second: Shapes,
        early: Shapes | None,
    ) -> bool:
        """Return whether the owner must be replaced, since a part of it that differs cannot be."""
        is_shuffled = self._scope.is_users and len(path) > 1 and _is_shuffled(first, second)
        for step in {**first, **parts}:
            value, here = parts.get(step, Absent), (*path, step)
            one, other = first.get(step), second.get(step)
            before = early.get(step) if early else None
            tag, inner = ("", None) if value is Absent else self._scope.look(value)
            if value is not Absent and self._scope.is_users:
                self._watch(value, tag, inner)
            is_doubtful = (is_shuffled and step in first) or _is_doubtful(tag, one, other)
            if is_doubtful:
                is_doubtful = not (before and _has_changed(value, tag, before))
            elif (
                one
                and other
                and tag == one[0] != shapes.MOCK
                and not self._must_replace(value, inner, here, one, other, before)
            ):
                continue
            if shapes.belongs_to_tool(value) and value is not Absent:
                continue
            if not is_doubtful and (shapes.is_fixed(owner) or step == "__closure__"):
                return True
            self.changes.append(Change(here, owner, value, one[0] if one else None, is_doubtful))
        return False

    def _must_replace(
        self,
        value: object,
        parts: Parts | None,
        path: Path,
        first: Shape,
        second: Shape,
        early: Shape | None,
    ) -> bool:
        if parts is None or first[1] is None or second[1] is None:
            if type(value) in (list, dict, set, object):
                self._add_counterpart(value, path, first)
            return False
        if (key := (id(value), id(first))) not in self._visited:
            self._visited[key] = value
            if not self._scope.is_users:
                self._watch(value, first[0], parts)
            earlier = early[1] if early else None
            if self._compare_parts(value, parts, path, first[1], second[1], earlier):
                del self._visited[key]
                return True
        if not shapes.is_fixed(value):
            self._add_counterpart(value, path, first)
        return False

    def _add_counterpart(self, value: object, path: Path, fresh: Shape) -> None:
        self.counterparts.append(Counterpart(value, path, fresh[2]))
        if not self._scope.is_users and type(value) in (list, dict, set):
            self._containers.append(value)

    def _watch(self, value: object, tag: str, parts: Parts | None) -> None:
        if isinstance(attributes := shapes.attributes_of(value), types.MappingProxyType):
            if parts is not None:
                self._containers += get_referents(attributes)
        elif shapes.changes_unseen(value):
            self._looked_at.append((value, tag, list((parts or {}).values())))
        elif tag.startswith(shapes.RANDOM):
            self._looked_at.append((value, tag, []))
        elif parts is not None or issubclass(type(value), list | dict | set):
            self._containers += [value, attributes]


def _are_identical(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _is_doubtful(tag: str, one: Shape | None, other: Shape | None) -> bool:
    if tag == shapes.MOCK:
        return False
    if one is None or other is None:
        return one is not other
    if one[0] != other[0]:
        return True
    if tag == one[0]:
        return tag.startswith(shapes.OPAQUE)
    # Two processes may agree by chance on the order of a few strings that came from a set.
    return shapes.ORDER in tag and tag.split(shapes.ORDER)[0] == one[0].split(shapes.ORDER)[0]


def _is_shuffled(first: Shapes, second: Shapes) -> bool:
    """Whether they hold the same parts in other places, of which some will agree by chance."""
    these, those = (
        [_text_of(found[step]) for step in first if step in second] for found in (first, second)
    )
    return these != those and sorted(these) == sorted(those)


def _text_of(shape: Shape, depth: int = 2) -> str:
    is_examined = shape[1] and depth and not shape[0].startswith(("def ", "class "))
    parts = (shape[1] or {}).values() if is_examined else ()
    return shape[0] + "".join(_text_of(part, depth - 1) for part in parts)


def _has_changed(value: object, tag: str, early: Shape) -> bool:
    if value is early[2] and tag != early[0] and tag.startswith(shapes.RANDOM):
        # To draw from an unseeded generator is not to choose its state.
        return was_seeded(*(loads(bytes.fromhex(state[1:])) for state in (early[0], tag)))
    return value is not early[2] or tag != early[0]


def is_cache(change: Change, module: object) -> bool:
    """Whether the module's own code fills it when needed, as it will in a rank."""
    names = [step for step in change.path[1:] if isinstance(step, str)]
    if CONTENT in change.path and callable(change.owner):
        return True
    if names[0] in assigned_globals(module)[0] or any("cache" in name.lower() for name in names):
        return True
    described = inspect.getattr_static(type(change.owner), names[-1], None)
    is_private = names[-1].startswith("_")
    return change.is_new and (is_private or isinstance(described, functools.cached_property))


@functools.cache
def assigned_globals(module: object) -> tuple[set[str], set[str]]:
    """Those that its functions set lazily, and all that they set.

    A function is lazy if it needs no argument, and reads a global that it also sets.
    """
    lazy: set[str] = set()
    every: set[str] = set()
    for function in _functions_in(module):
        code = function.__code__
        if dis.opmap["STORE_GLOBAL"] in code.co_code[::2]:
            steps = [(step.opname, step.argval) for step in dis.get_instructions(code)]
            stored = {name for operation, name in steps if operation == "STORE_GLOBAL"}
            every |= stored
            needed = code.co_varnames[: code.co_argcount - len(function.__defaults__ or ())]
            if {*needed} <= {"self", "cls"} and any(("LOAD_GLOBAL", n) in steps for n in stored):
                lazy |= stored
    return lazy, every


def _functions_in(module: object) -> Iterator[types.FunctionType]:
    names = shapes.attributes_of(module)
    classes = [vars(value) for value in list(names.values()) if issubclass(type(value), type)]
    for value in [member for members in (names, *classes) for member in list(members.values())]:
        value = shapes.attributes_of(value).get("__wrapped__", value)
        if type(value) is types.FunctionType and value.__globals__ is names:
            yield value
