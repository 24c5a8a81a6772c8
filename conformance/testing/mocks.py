"""Supports users' mocks: finds their patches, pickles them, and brings back the ranks' calls.

This module never imports `unittest.mock`, and uses it only if the user has imported it.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pickle import loads
from types import CellType, CodeType, FunctionType, GeneratorType
from typing import Any

from conformance.testing.shapes import Step, is_mock

_MODULES = ("unittest.mock", "mock.mock")


def patch_classes() -> list[type]:
    modules = [sys.modules[name] for name in _MODULES if name in sys.modules]
    return [getattr(module, name) for module in modules for name in ("_patch", "_patch_dict")]


def patched(patch: Any) -> Iterator[tuple[object, Step]]:
    """Yield each owner and step that a `mock.patch` or a `patch.dict` is patching right now."""
    if hasattr(patch, "temp_original"):
        yield patch.target, patch.attribute
    elif (before := getattr(patch, "_original", None)) is not None and _is_in_force(patch):
        current = patch.in_dict
        yield from (
            (current, (key,))
            for key in [*patch.values, *(key for key in before if key not in current)]
        )


def _is_in_force(patch: Any) -> bool:
    """True if the dictionary differs from its original. `patch.dict` does not record its end."""
    current, before = patch.in_dict, patch._original
    return {*current} != {*before} or any(current[key] is not before[key] for key in current)


def reduce(value: Any) -> tuple[Any, ...] | None:
    """Return pickle's reduction of a mock or of a mock's helper, or None for any other value."""
    kind = type(value)
    if is_mock(value):
        # Each mock has a class of its own, which holds the mock's special methods.
        methods = {name: member for name, member in vars(kind).items() if name != "__dict__"}
        state = methods, vars(value)
        return _new_mock, (kind.__name__, kind.__bases__), state, None, None, _fill_mock
    if kind.__module__ in _MODULES and kind.__name__ == "_Call":
        return tuple.__new__, (kind, tuple(value)), ({}, vars(value)), None, None, _fill_mock
    frame = value.gi_frame if kind is GeneratorType else None
    if frame and frame.f_globals["__name__"] in _MODULES:
        # This is a generator of `mock_open`, whose whole state is in its closure.
        cells = [frame.f_locals[name] for name in frame.f_code.co_freevars]
        return _new_generator, (frame.f_code, cells)
    return None


def _new_generator(code: CodeType, cells: list[object]) -> object:
    return FunctionType(code, {}, closure=tuple(map(CellType, cells)))()


def _new_mock(name: str, bases: tuple[type, ...]) -> object:
    return object.__new__(type(name, bases, {}))


def _fill_mock(mock: object, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    for name, member in state[0].items():
        setattr(type(mock), name, member)
    vars(mock).update(state[1])


def is_root(value: Any) -> bool:
    """True if the value is a mock with no parent. Its `mock_calls` include its children's calls."""
    return is_mock(value) and value._mock_new_parent is None


class CallLog:
    """Collects the calls that a rank makes to its copies of the caller's mocks."""

    def __init__(self, copies: Sequence[Any]) -> None:
        self._copies = copies
        self._earlier = [list(mock.mock_calls) for mock in copies]

    def new_calls(self, pack: Callable[[object], bytes]) -> list[tuple[int, str, bytes]]:
        """Return the mock's index, the call's name and the pickled arguments of each call.

        An argument that cannot be pickled is replaced by its default `repr`.
        """

        def packed(value: object) -> bytes:
            try:
                return pack(value)
            except Exception:
                return pack(object.__repr__(value))

        calls = []
        for index, mock in enumerate(self._copies):
            earlier = set(map(id, self._earlier[index]))
            for name, args, kwargs in (call for call in mock.mock_calls if id(call) not in earlier):
                arguments = [*map(packed, args)], {key: packed(kwargs[key]) for key in kwargs}
                calls.append((index, name, pack(arguments)))
        return calls


def record_calls(originals: Sequence[Any], calls: Sequence[tuple[int, str, bytes]]) -> None:
    """Add a rank's calls to the caller's mocks.

    Otherwise `assert_not_called` would pass in the caller, whatever the ranks had done.
    """
    for index, name, arguments in calls:
        mock = originals[index]
        args, kwargs = loads(arguments)
        # The rank may have given its copy attributes that the original mock lacks.
        with suppress(AttributeError):
            for step in re.findall(r"\(\)|[^.()]+", name):
                mock = mock.return_value if step == "()" else getattr(mock, step)
            # A function from `create_autospec` keeps its mock in an attribute.
            mock = mock if is_mock(mock) else mock.mock
            keywords = {key: _load(packed) for key, packed in kwargs.items()}
            mock._increment_mock_call(*map(_load, args), **keywords)


def _load(packed: bytes) -> object:
    try:
        return loads(packed)
    except Exception as error:
        return error
