"""Copying a call into the ranks, and values and exceptions back."""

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
# These pickle, at least at times, but their copies would do nothing. By package and class name.
_BOUND_TO_THEIR_PROCESS = {
    **internals.PROCESS_BOUND_CLASSES,
    "conformance": {"World"},
    "multiprocessing": {"Connection"},
    "threading": {"Condition"},
}
_ABC_CACHE = type(vars(ABC)["_abc_impl"])
_LOCK, _REENTRANT_LOCK = type(Lock()), type(RLock())


class CrossingError(TypeError):
    """Something cannot be copied into another process."""


@dataclass(frozen=True)
class RankFunction:
    """`function(transport, *args, **kwargs)`."""

    function: Callable[..., Any]
    args: Sequence[object] = ()
    kwargs: Mapping[str, object] = field(default_factory=dict)
    # How an error names an argument, by its position or keyword.
    labels: Mapping[int | str, str] = field(default_factory=dict)
    # The module of the test that makes the call, if that is known.
    module: str = ""

    @classmethod
    def from_parts(cls, parts: Mapping[int | str | None, Any]) -> "RankFunction":
        args = [value for key, value in parts.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in parts.items() if isinstance(key, str)}
        return cls(parts[None], args, kwargs)

    def parts(self) -> dict[int | str | None, object]:
        return {None: self.function, **dict(enumerate(self.args)), **self.kwargs}  # type: ignore[dict-item]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        for kind in type(value).__mro__:
            package = str(kind.__module__).partition(".")[0]
            if kind.__name__ in _BOUND_TO_THEIR_PROCESS.get(package, ()):
                raise TypeError(f"a {kind.__name__} works only in the process that made it")
        if type(value) is CodeType:
            # cloudpickle may drop the file's name, which tracebacks and coverage need.
            return _load_code, (_dump_code(value),)
        if value is pytest.fail.Exception:
            # It claims to be a builtin, so cloudpickle would make a second class of it.
            return operator.attrgetter("fail.Exception"), (pytest,)
        if type(value) is _ABC_CACHE:
            # `autospec` keeps every attribute of a class, this one included.
            return object, ()
        if issubclass(type(value), Handler):
            return _reduce_handler(value)
        return mocks.reduce(value) or super().reducer_override(value)


_dump_code = marshal.dumps


def _load_code(data: bytes) -> Any:
    return marshal.loads(data)


def _reduce_handler(handler: Handler) -> tuple[Any, ...]:
    """The copy has a lock of its own, and appends to the same file."""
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
    """Packs named entries for a rank, which loads them all before it applies any patch."""

    def __init__(
        self,
        references: Mapping[int, Path],
        baseline_of: Callable[[str], Any],
        fakes: Mapping[str, object],
    ) -> None:
        """`references` gives, by their ids, the objects of which a rank has its own."""
        self._stream = BytesIO()
        super().__init__(self._stream)
        self._references, self._baseline_of = references, baseline_of
        self._fakes = {id(value): name for name, value in fakes.items()}
        # The modules that a rank will import, and the mocks that it will have copies of.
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
        """Part by part, so that an error can name one."""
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
        kind, fake = type(value), self._fakes.get(id(value))
        is_free_lock = kind in (_LOCK, _REENTRANT_LOCK) and repr(value).startswith("<unlocked")
        if is_free_lock and self._is_in_patch:
            # A module's lock guards one process. An argument's may be meant to guard all ranks.
            return _new_lock, (kind is _REENTRANT_LOCK,)
        if mocks.is_root(value):
            self.mocks.append(value)
        if fake is not None and shapes.is_mock(value):
            make, arguments, *rest = super().reducer_override(value)
            return _installed, (fake, make, *arguments), *rest
        if issubclass(kind, ModuleType):
            name = shapes.module_of(value)
            if fake is not None and (fake == name or name not in sys.modules):
                return _installed, (fake, kind, name), _own_names(value), None, None, _fill_module
            self.modules.add(name)
        elif issubclass(kind, type | FunctionType | BuiltinFunctionType | shapes.CACHED_FUNCTION):
            self.modules.add(str(value.__module__))
            if (reduced := self._reduce_if_patched(value)) is not None:
                return reduced
        return super().reducer_override(value)

    def _reduce_if_patched(self, value: Any) -> Any:
        """pickle goes by a function's name, which a patch may have given to another function."""
        if isinstance(value, FunctionType) and _has_borrowed_name(value):
            return self._dynamic_function_reduce(value)
        path = (str(value.__module__), *value.__qualname__.split("."))
        shape: Any = ("", self._baseline_of(path[0]))
        for step in path[1:]:
            if (shape := (shape[1] or {}).get(step)) is None:
                return None
        tag = shapes.Scope(path[0], False).look(value)[0]
        if shape[0] == tag:
            return (find, (path,)) if _named(path) is not value else None
        is_method = shape[0].endswith(f"method {tag}")
        if isinstance(value, FunctionType) and not is_method:
            return self._dynamic_function_reduce(value)
        return None


def _new_lock(is_reentrant: bool) -> object:
    return RLock() if is_reentrant else Lock()


def _has_borrowed_name(function: FunctionType) -> bool:
    """As has a mock from `autospec`, and a user's wrapper of a library's function."""
    claimed: str | None = function.__module__
    if claimed is None:
        return True
    return is_users_module(shapes.module_of(function)) and not is_users_module(claimed)


def find(path: Path) -> Any:
    module = sys.modules.get(path[0]) or import_module(path[0])
    return functools.reduce(shapes.follow, path[1:], module)


def _named(path: Path) -> object:
    with suppress(AttributeError, KeyError):
        return functools.reduce(getattr, path[1:], sys.modules[path[0]])
    return None


def _installed(name: str, make: Callable[..., Any], *arguments: object) -> object:
    """A fake module is in place before it is filled, which may import a module that needs it."""
    fake = sys.modules[name] = make(*arguments)
    return fake


def _own_names(module: object) -> dict[str, object]:
    return {key: value for key, value in vars(module).items() if key != "__builtins__"}


def _fill_module(module: object, names: dict[str, object]) -> None:
    vars(module).update(names)


class Unpacker(Unpickler):
    def __init__(self, packed: bytes) -> None:
        super().__init__(BytesIO(packed))

    def persistent_load(self, path: Path) -> Any:
        return find(path)

    def entries(self) -> Iterator[tuple[str, str, Any]]:
        while (heading := self.load())[0] is not None:
            with naming(heading[1]):
                value = self.load()
            yield *heading, value


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _cannot_cross(name, error) from error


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
            loads(packed)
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


def _label(call: RankFunction, key: int | str | None) -> str:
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


def _cannot_cross(culprit: str, error: Exception, advice: str = _ADVICE) -> CrossingError:
    return CrossingError(
        f"{culprit} cannot cross into a rank's process: {type(error).__name__}: {error}. {advice}"
    )
