"""Pickles a call for the ranks, and pickles values and exceptions for the way back.

This extends cloudpickle to mocks, log handlers, fake modules and patched functions. It also refuses
some objects whose copies would be useless.
"""

import functools
import inspect
import marshal
import operator
import sys
from abc import ABC
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from io import BytesIO
from logging import FileHandler, Handler
from pickle import Unpickler, loads
from threading import Lock, RLock
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import pytest

from conformance.testing import internals, mocks, shapes
from conformance.testing.baseline import is_users_module
from conformance.testing.shapes import Path

_ADVICE = "Make it inside the rank, or pass plain data in its place."
# These classes can sometimes be pickled, but a copy would do nothing. The keys are packages.
_BOUND_TO_THEIR_PROCESS = {
    **internals.PROCESS_BOUND_CLASSES,
    "conformance": {"World"},
    "multiprocessing": {"Connection"},
    "threading": {"Condition"},
}
_ABC_CACHE = type(vars(ABC)["_abc_impl"])
_LOCK, _REENTRANT_LOCK = type(Lock()), type(RLock())


class CrossingError(TypeError):
    """A value cannot be copied into a rank's process."""


@dataclass(frozen=True)
class RankFunction:
    """The call that each rank makes: `function(transport, *args, **kwargs)`."""

    function: Callable[..., Any]
    args: Sequence[object] = ()
    kwargs: Mapping[str, object] = field(default_factory=dict)
    # The name that an error message gives to each argument, by position or keyword.
    labels: Mapping[int | str, str] = field(default_factory=dict)
    # The module of the test that makes the call, if that is known.
    module: str = ""

    @classmethod
    def from_parts(cls, parts: Mapping[int | str | None, Any]) -> "RankFunction":
        args = [value for key, value in parts.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in parts.items() if isinstance(key, str)}
        return cls(parts[None], args, kwargs)

    def parts(self) -> dict[int | str | None, object]:
        """Return the arguments by position or keyword, and the function under the key None."""
        return {None: self.function, **dict(enumerate(self.args)), **self.kwargs}  # type: ignore[dict-item]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        for kind in type(value).__mro__:
            package = str(kind.__module__).partition(".")[0]
            if kind.__name__ in _BOUND_TO_THEIR_PROCESS.get(package, ()):
                raise TypeError(f"a {kind.__name__} works only in the process that made it")
        if type(value) is CodeType:
            # cloudpickle may drop the code's file name, which tracebacks and coverage need.
            return _load_code, (_dump_code(value),)
        if value is pytest.fail.Exception:
            # This class gives `builtins` as its module, so cloudpickle would make a copy of it.
            return operator.attrgetter("fail.Exception"), (pytest,)
        if type(value) is _ABC_CACHE:
            # A mock from `autospec` holds every attribute of its class, even this unpicklable one.
            return object, ()
        if issubclass(type(value), Handler):
            return _reduce_handler(value)
        return mocks.reduce(value) or super().reducer_override(value)


# The function is bound on import, before a test can patch it.
_dump_code = marshal.dumps


def _load_code(data: bytes) -> Any:
    return marshal.loads(data)


def _reduce_handler(handler: Handler) -> tuple[Any, ...]:
    """Reduce a log handler to a copy that has its own lock and appends to the same file."""
    state = {name: value for name, value in vars(handler).items() if name != "lock"}
    if isinstance(handler, FileHandler):
        state.update(stream=None, mode="a")
    return _new_handler, (type(handler),), state


def _new_handler(kind: type[Handler]) -> Handler:
    handler = object.__new__(kind)
    Handler.__init__(handler)
    return handler


def pack(value: object) -> bytes:
    stream = BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


class Packer(_Pickler):
    """Writes a series of named entries as one pickle stream, which an `Unpacker` reads.

    A rank loads all the entries before it applies any patch. So a name in the stream must mean what
    it means in a new process, and not what it means in the patched caller.
    """

    def __init__(
        self,
        references: Mapping[int, Path],
        baseline_of: Callable[[str], Any],
        fakes: Mapping[str, object],
    ) -> None:
        """Start an empty stream.

        `references` gives, by id, the path of each object that a rank has too. Such an object is
        sent as its path and is not copied. `baseline_of` returns a module's unpatched shapes, or
        None. `fakes` has the fake modules by name.
        """
        self._stream = BytesIO()
        super().__init__(self._stream)
        self._references, self._baseline_of = references, baseline_of
        self._fakes = {id(value): name for name, value in fakes.items()}
        # These collect the modules that the stream names, and the root mocks that it copies.
        self.modules: set[str] = set()
        self.mocks: list[Any] = []
        self._is_in_patch = False

    def add(self, kind: str, name: str, value: object, advice: str = _ADVICE) -> None:
        __tracebackhide__ = True
        self.dump((kind, name))
        self._is_in_patch = kind == "patch"
        try:
            self.dump(value)
        except Exception as error:
            raise _cannot_cross(name, error, advice) from None

    def add_call(self, call: RankFunction) -> None:
        """Add the function and each argument as separate entries, so an error can name one."""
        __tracebackhide__ = True
        for key, value in call.parts().items():
            try:
                self.add("argument", _label(call, key), (key, value))
            except CrossingError as error:
                culprit = _culprit_in(call.function) if key is None else _label(call, key)
                raise CrossingError(str(error).replace(_label(call, key), culprit, 1)) from None

    def has_copied(self, value: object) -> bool:
        return id(value) in self.memo.copy()

    def finish(self) -> bytes:
        self.dump((None, None))
        return self._stream.getvalue()

    def persistent_id(self, value: object) -> Path | None:
        if path := self._references.get(id(value)):
            self.modules.add(path[0])
        return path

    def reducer_override(self, value: Any) -> Any:
        kind, fake_name = type(value), self._fakes.get(id(value))
        is_free_lock = kind in (_LOCK, _REENTRANT_LOCK) and repr(value).startswith("<unlocked")
        if is_free_lock and self._is_in_patch:
            # A lock in a patch guards one process, so each rank gets a new lock. A lock in an
            # argument may be meant to guard all ranks, so it is left to fail.
            return _new_lock, (kind is _REENTRANT_LOCK,)
        if mocks.is_root(value):
            self.mocks.append(value)
        if fake_name is not None and shapes.is_mock(value):
            make, arguments, *rest = super().reducer_override(value)
            return _installed, (fake_name, make, *arguments), *rest
        if issubclass(kind, ModuleType):
            name = shapes.module_of(value)
            if fake_name is not None and (fake_name == name or name not in sys.modules):
                state = {key: part for key, part in vars(value).items() if key != "__builtins__"}
                return _installed, (fake_name, kind, name), state, None, None, _fill_module
            self.modules.add(name)
        elif issubclass(kind, type | FunctionType | BuiltinFunctionType | shapes.CACHED_FUNCTION):
            self.modules.add(str(value.__module__))
            if (reduced := self._reduce_if_patched(value)) is not None:
                return reduced
        return super().reducer_override(value)

    def _reduce_if_patched(self, value: Any) -> Any:
        """Reduce a function or class whose name leads to something else here or in a rank.

        pickle sends these by name, and a patch may have given the name to another object. Return
        None if pickling by name is right.
        """
        if isinstance(value, FunctionType) and _has_borrowed_name(value):
            return self._dynamic_function_reduce(value)
        path = (str(value.__module__), *value.__qualname__.split("."))
        shape: Any = ("", self._baseline_of(path[0]))
        for step in path[1:]:
            if (shape := (shape[1] or {}).get(step)) is None:
                return None
        tag = shapes.Scope(path[0], False).look(value)[0]
        # A rank has this very value at the path, even if a patch has displaced it here.
        if shape[0] == tag:
            return (find, (path,)) if _named(path) is not value else None
        is_method = shape[0].endswith(f"method {tag}")
        if isinstance(value, FunctionType) and not is_method:
            return self._dynamic_function_reduce(value)
        return None


def _new_lock(is_reentrant: bool) -> object:
    return RLock() if is_reentrant else Lock()


def _has_borrowed_name(function: FunctionType) -> bool:
    """True if the function's `__module__` is missing, or names a library for the user's code.

    Examples are a mock from `autospec`, and a user's wrapper of a library's function.
    """
    claimed: str | None = function.__module__
    if claimed is None:
        return True
    return is_users_module(shapes.module_of(function)) and not is_users_module(claimed)


def find(path: Path) -> Any:
    """Return the object at this path, importing its module if necessary."""
    module = sys.modules.get(path[0]) or import_module(path[0])
    return functools.reduce(shapes.follow, path[1:], module)


def _named(path: Path) -> object:
    """Return what pickle would find under this name in this process, or None."""
    with suppress(AttributeError, KeyError):
        return functools.reduce(getattr, path[1:], sys.modules[path[0]])
    return None


def _installed(name: str, make: Callable[..., Any], *arguments: object) -> object:
    """Make a fake module, and put it in `sys.modules` before its attributes are unpickled.

    Unpickling the attributes may import a module that needs the fake.
    """
    fake = sys.modules[name] = make(*arguments)
    return fake


def _fill_module(module: object, names: dict[str, object]) -> None:
    vars(module).update(names)


class Unpacker(Unpickler):
    def __init__(self, packed: bytes) -> None:
        super().__init__(BytesIO(packed))

    def persistent_load(self, path: Path) -> Any:
        return find(path)

    def entries(self) -> Iterator[tuple[str, str, Any]]:
        """Yield the kind, the name and the value of each entry."""
        while (heading := self.load())[0] is not None:
            with blaming(heading[1]):
                value = self.load()
            yield *heading, value


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turn any exception into a `CrossingError` that blames the value of this name."""
    try:
        yield
    except Exception as error:
        raise _cannot_cross(name, error) from error


def pack_error(error: BaseException) -> bytes:
    """Pickle the exception in the most complete form that can be unpickled.

    The last resorts are an exception of the same type that has only the text, and then None.
    """
    kind = type(error)
    for make in (
        lambda: error,
        # Unpickling calls `__init__` with `args`, which fails if it takes other arguments.
        lambda: _BareError(kind, error.args, vars(error)),
        lambda: _BareError(kind, (str(error),), {}),
    ):
        with suppress(Exception):
            packed = pack(make())
            loads(packed)
            return packed
    return pack(None)


@dataclass(frozen=True)
class _BareError:
    """Unpickles as an exception of the given type, without a call of its `__init__`."""

    kind: type[BaseException]
    args: tuple[object, ...]
    attributes: dict[str, object]

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_error, (self.kind, self.args), self.attributes


def _new_error(kind: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args = args
    return error


def _label(call: RankFunction, key: int | str | None) -> str:
    if key is None:
        return "the function"
    return call.labels.get(key, f"args[{key}]" if isinstance(key, int) else f"argument {key!r}")


def _culprit_in(function: Callable[..., Any]) -> str:
    """Name the variable that keeps a closure from being pickled, or else the function itself."""
    with suppress(TypeError, ValueError):
        variables = inspect.getclosurevars(function)
        for name, value in {**variables.nonlocals, **variables.globals}.items():
            try:
                pack(value)
            except Exception:
                return f"the function's variable {name!r}"
    return "the function"


def _cannot_cross(culprit: str, error: Exception, advice: str = _ADVICE) -> CrossingError:
    return CrossingError(
        f"{culprit} cannot cross into a rank's process: {type(error).__name__}: {error}. {advice}"
    )
