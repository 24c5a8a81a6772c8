"""Copying a call into the ranks, and values and exceptions back."""

import inspect
import io
import marshal
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import cloudpickle
import pytest

# These pickle, at least at times, but their copies would do nothing. By package and class name.
_BOUND_TO_THEIR_PROCESS = {
    "_pytest": {
        *("Cache", "CaptureFixture", "Config", "FixtureRequest", "LogCaptureFixture"),
        *("MonkeyPatch", "Node", "Pytester", "Subtests", "WarningsRecorder"),
    },
    "conformance": {"World"},
    "hypothesis": {"ConjectureData", "DataObject"},
    "multiprocessing": {"Connection"},
}


class CrossingError(TypeError):
    """Something cannot be copied into another process."""


@dataclass(frozen=True)
class Call:
    """`function(transport, *args, **kwargs)`."""

    function: Callable[..., Any]
    args: Sequence[object] = ()
    kwargs: Mapping[str, object] = field(default_factory=dict)
    # How an error names an argument, by its position or keyword.
    labels: Mapping[int | str, str] = field(default_factory=dict)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        for kind in type(value).__mro__:
            package = str(kind.__module__).partition(".")[0]
            if kind.__name__ in _BOUND_TO_THEIR_PROCESS.get(package, ()):
                raise TypeError(f"a {kind.__name__} works only in the process that made it")
        if isinstance(value, CodeType):
            # cloudpickle may drop the file's name, which tracebacks and coverage need.
            return marshal.loads, (marshal.dumps(value),)
        if value is pytest.fail.Exception:
            # It claims to be a builtin, so cloudpickle would make a second class of it.
            return operator.attrgetter("fail.Exception"), (pytest,)
        return super().reducer_override(value)


def pack(value: object) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


def pack_call(call: Call) -> bytes:
    """Part by part, so that an error can name one. What two parts share is still shared."""
    __tracebackhide__ = True
    parts: dict[int | str | None, object] = {None: call.function}
    parts.update([*enumerate(call.args), *call.kwargs.items()])
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump([(key, _label(call, key)) for key in parts])
    for key, value in parts.items():
        try:
            pickler.dump(value)
        except Exception as error:
            culprit = _label(call, key) if key is not None else _culprit_in(call.function)
            raise _cannot_cross(culprit, error) from None
    return stream.getvalue()


def unpack_call(packed: bytes) -> Call:
    unpickler, parts = pickle.Unpickler(io.BytesIO(packed)), {}
    for key, label in unpickler.load():
        try:
            parts[key] = unpickler.load()
        except Exception as error:
            raise _cannot_cross(label, error) from error
    return Call(
        parts[None],
        [value for key, value in parts.items() if isinstance(key, int)],
        {key: value for key, value in parts.items() if isinstance(key, str)},
    )


def pack_error(error: BaseException) -> bytes:
    """As much of an exception as survives the trip: all, its type and text, or nothing."""
    kind = type(error)
    for make in (
        lambda: error,
        # An `__init__` with arguments of its own fails when it is unpickled.
        lambda: _BareError(kind, error.args, vars(error)),
        lambda: _BareError(kind, (str(error),), {}),
    ):
        with suppress(Exception):
            packed = pack(make())
            pickle.loads(packed)
            return packed
    return pack(None)


@dataclass(frozen=True)
class _BareError:
    """Is unpickled as an exception whose `__init__` has not run."""

    kind: type[BaseException]
    args: tuple[object, ...]
    attributes: dict[str, object]

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_error, (self.kind, self.args), self.attributes


def _new_error(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args = args
    return error


def _label(call: Call, key: int | str | None) -> str:
    if key is None:
        return "the function"
    return call.labels.get(key, f"args[{key}]" if isinstance(key, int) else f"argument {key!r}")


def _culprit_in(function: Callable[..., Any]) -> str:
    """Name the variable that keeps a closure from being pickled."""
    with suppress(TypeError, ValueError):
        variables = inspect.getclosurevars(function)
        for name, value in {**variables.nonlocals, **variables.globals}.items():
            try:
                pack(value)
            except Exception:
                return f"the function's variable {name!r}"
    return "the function"


def _cannot_cross(culprit: str, error: Exception) -> CrossingError:
    return CrossingError(
        f"{culprit} cannot cross into a rank's process: {type(error).__name__}: {error}. "
        "Make it inside the rank, or pass plain data in its place."
    )
