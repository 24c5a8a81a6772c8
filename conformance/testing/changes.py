"""Compares one module of the caller with its baseline, and lists the differences.

The comparison walks the live module beside the shapes from the two survey processes, which are
called `first` and `second` here. `shapes` defines tags, parts, steps and paths.
"""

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
    """The class itself stands for an attribute or an item that was deleted."""


@dataclass(frozen=True)
class Change:
    """A value of the caller's that may differ from what a new process has at the same path."""

    path: Path
    owner: object
    value: object
    # The tag of the value in a new process, or None if a new process has nothing at this path.
    fresh_tag: str | None
    # True if the surveys disagree on the value or cannot describe it. The difference may then come
    # from the import itself, and not from a patch.
    is_doubtful: bool

    @property
    def is_new(self) -> bool:
        return self.fresh_tag is None


@dataclass(frozen=True)
class Counterpart:
    """A mutable object of the caller's that matches what a new process has at the same path."""

    value: object
    path: Path
    # The first path at which the survey met its object. In a new process, all paths with the same
    # home lead to one object.
    home: Path | None


class ModuleComparison:
    """Lists how a module differs from its baseline (`changes`) and matches it (`counterparts`).

    A comparison is slow and most modules never change, so it is kept until `is_stale`. That check
    is quick: it asks the garbage collector whether each container still holds the same objects, and
    examines again only the values that can change in other ways.
    """

    def __init__(
        self, scope: Scope, module: object, fresh: tuple[Shapes, Shapes], early: Shapes | None
    ) -> None:
        """Compare the module with the shapes from the two surveys, which are in `fresh`.

        `early` has the module's earlier shapes in this process, each with its value as the note.
        """
        self.changes: list[Change] = []
        self.counterparts: list[Counterpart] = []
        self._scope = scope
        self._visited: dict[tuple[int, int], object] = {}
        self._containers: list[Any] = [shapes.attributes_of(module)]
        self._to_reexamine: list[tuple[object, str, list[Any]]] = []
        self._compare_parts(module, scope.globals_of(module), (scope.name,), *fresh, early)
        self._dicts = [container for container in self._containers if type(container) is dict]
        self._contents = self._current_contents()

    def is_stale(self) -> bool:
        if not _are_identical(self._current_contents(), self._contents):
            return True
        for value, old_tag, old_parts in self._to_reexamine:
            tag, parts = self._scope.look(value)
            if tag != old_tag or not _are_identical(list((parts or {}).values()), old_parts):
                return True
        return False

    def _current_contents(self) -> list[Any]:
        contents = get_referents(*self._containers)
        if self._scope.is_users:
            # The garbage collector does not list a dictionary's keys if they are all strings.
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
        """Record the changes among the owner's parts.

        Return True if a part differs but cannot be set, so that the whole owner must be replaced.
        """
        is_shuffled = self._scope.is_users and len(path) > 1 and _is_shuffled(first, second)
        for step in {**first, **parts}:
            value, part_path = parts.get(step, Absent), (*path, step)
            in_first, in_second = first.get(step), second.get(step)
            in_early = early.get(step) if early else None
            tag, inner_parts = ("", None) if value is Absent else self._scope.look(value)
            if value is not Absent and self._scope.is_users:
                self._watch(value, tag, inner_parts)
            is_doubtful = (is_shuffled and step in first) or _is_doubtful(tag, in_first, in_second)
            if is_doubtful:
                # A change that this process has itself observed is not doubtful.
                is_doubtful = not (in_early and _has_changed(value, tag, in_early))
            elif (
                in_first
                and in_second
                and tag == in_first[0]
                and tag != shapes.MOCK
                and not self._must_replace(
                    value, inner_parts, part_path, in_first, in_second, in_early
                )
            ):
                # The value itself matches. `_must_replace` has recorded any change inside it.
                continue
            if shapes.belongs_to_tool(value) and value is not Absent:
                continue
            if not is_doubtful and (shapes.has_fixed_parts(owner) or step == "__closure__"):
                return True
            self.changes.append(
                Change(part_path, owner, value, in_first[0] if in_first else None, is_doubtful)
            )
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
        """Compare the parts of a value whose tag matches. Return True if it must be replaced."""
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
        if not shapes.has_fixed_parts(value):
            self._add_counterpart(value, path, first)
        return False

    def _add_counterpart(self, value: object, path: Path, fresh: Shape) -> None:
        self.counterparts.append(Counterpart(value, path, fresh[2]))
        if not self._scope.is_users and type(value) in (list, dict, set):
            self._containers.append(value)

    def _watch(self, value: object, tag: str, parts: Parts | None) -> None:
        """Make `is_stale` notice a change inside this value."""
        if isinstance(attributes := shapes.attributes_of(value), types.MappingProxyType):
            # The attributes of a class are a proxy, so watch the dictionary behind it.
            if parts is not None:
                self._containers += get_referents(attributes)
        elif shapes.can_change_unseen(value) or tag.startswith(shapes.RANDOM):
            self._to_reexamine.append((value, tag, list((parts or {}).values())))
        elif parts is not None or issubclass(type(value), list | dict | set):
            self._containers += [value, attributes]


def _are_identical(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right))


def _is_doubtful(tag: str, first: Shape | None, second: Shape | None) -> bool:
    """True if the surveys cannot show whether the value with this tag has been changed."""
    if tag == shapes.MOCK:
        return False
    if first is None or second is None:
        return first is not second
    if first[0] != second[0]:
        return True
    if tag == first[0]:
        return tag.startswith(shapes.OPAQUE)
    # A sequence that differs only in its order may come from a set of a few strings, on whose order
    # the two surveys agreed by chance.
    return shapes.ORDER in tag and tag.split(shapes.ORDER)[0] == first[0].split(shapes.ORDER)[0]


def _is_shuffled(first: Shapes, second: Shapes) -> bool:
    """True if the two surveys have the same parts in another order, as in a list made from a set.

    The order then differs in each process, so even a part on which they agree proves nothing.
    """
    steps = [step for step in first if step in second]
    in_first = [_text_of(first[step]) for step in steps]
    in_second = [_text_of(second[step]) for step in steps]
    return in_first != in_second and sorted(in_first) == sorted(in_second)


def _text_of(shape: Shape, depth: int = 2) -> str:
    tag, parts, _ = shape
    if not parts or depth == 0 or tag.startswith(("def ", "class ")):
        return tag
    return tag + "".join(_text_of(part, depth - 1) for part in parts.values())


def _has_changed(value: object, tag: str, early: Shape) -> bool:
    early_tag, _, early_value = early
    if value is early_value and tag != early_tag and tag.startswith(shapes.RANDOM):
        # Drawing from a random generator does not count as a change, but seeding it does.
        return was_seeded(*(loads(bytes.fromhex(state[1:])) for state in (early_tag, tag)))
    return value is not early_value or tag != early_tag


def is_cache(change: Change, module: object) -> bool:
    """True if the change looks like a cache, which the module will fill again in a rank."""
    names = [step for step in change.path[1:] if isinstance(step, str)]
    if CONTENT in change.path and callable(change.owner):
        return True
    if names[0] in lazy_globals(module) or any("cache" in name.lower() for name in names):
        return True
    descriptor = inspect.getattr_static(type(change.owner), names[-1], None)
    is_private = names[-1].startswith("_")
    return change.is_new and (is_private or isinstance(descriptor, functools.cached_property))


def lazy_globals(module: object) -> set[str]:
    return assigned_globals(module)[0]


@functools.cache
def assigned_globals(module: object) -> tuple[set[str], set[str]]:
    """Return the module's lazy globals, and then all the globals that its functions assign.

    A function that needs no argument, and reads a global that it also assigns, is taken to fill a
    cache on first use. The globals that such a function assigns are *lazy*.
    """
    lazy: set[str] = set()
    assigned: set[str] = set()
    for function in _functions_in(module):
        code = function.__code__
        if dis.opmap["STORE_GLOBAL"] in code.co_code[::2]:
            operations = [(op.opname, op.argval) for op in dis.get_instructions(code)]
            stored = {name for operation, name in operations if operation == "STORE_GLOBAL"}
            assigned |= stored
            needed = code.co_varnames[: code.co_argcount - len(function.__defaults__ or ())]
            if {*needed} <= {"self", "cls"} and any(
                ("LOAD_GLOBAL", name) in operations for name in stored
            ):
                lazy |= stored
    return lazy, assigned


def _functions_in(module: object) -> Iterator[types.FunctionType]:
    namespace = shapes.attributes_of(module)
    classes = [vars(value) for value in list(namespace.values()) if issubclass(type(value), type)]
    for value in [member for members in (namespace, *classes) for member in list(members.values())]:
        value = shapes.attributes_of(value).get("__wrapped__", value)
        if type(value) is types.FunctionType and value.__globals__ is namespace:
            yield value
