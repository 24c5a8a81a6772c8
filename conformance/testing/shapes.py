"""Describes a module's state as a tree that can be compared between processes.

- A value's *tag* is a string that is the same in every process that has an equal value.
- Its *parts* are the attributes or items that are compared separately, if it has any.
- A *step* leads from a value, the *owner*, to one of its parts.
- A *path* is a module's name followed by steps.
- A *shape* is a tag together with the shapes of the parts.

Two values are alike if their tags are equal and their parts are alike. `Scope.look` returns a
value's tag and parts, using the *looker* function for the value's type.
"""

import collections
import contextvars
import enum
import functools
import sys
import types
from collections.abc import Callable, Hashable
from contextlib import suppress
from io import BytesIO, IOBase, StringIO
from pickle import dumps
from threading import Thread, local
from typing import Any
from zlib import crc32

from conformance.testing import internals

# A step is an attribute's name, a 1-tuple that holds a key or an index, or CONTENT.
Step = str | tuple[Hashable, ...]
Path = tuple[Any, ...]
Parts = dict[Step, Any]
# The third item of a shape is a note, which the caller of `describe` chooses.
Shape = tuple[str, dict[Step, Any] | None, Any]

# This step leads to the value of a context variable, or to the result that a function has cached.
CONTENT: Step = ()
# These prefixes mark the tags of opaque values, random generators and mocks. The tag of an opaque
# value, such as a socket, does not tell it from another value of its type.
OPAQUE, RANDOM, MOCK = "?", "~", "!"
# A plain sequence's tag describes its sorted values before this text, and their order after it.
ORDER = " in order "

# These packages are the *test tools*. A rank gets neither their state nor the objects that they
# have put in other modules.
_TOOLS = {
    internals.PYTEST_PACKAGE,
    *("pytest", "pluggy", "xdist", "execnet", "coverage", "hypothesis", "py"),
    *("conformance", "cloudpickle", "pytest_cov", "pytest_mock", "pytest_timeout", "pydevd"),
    *("debugpy", "_distutils_hack", "_virtualenv"),
    # `settings` sends the clocks of these two.
    *("freezegun", "time_machine"),
}
# Objects from these packages are compared only by type. Their state belongs to each process, or is
# sent by `settings`.
_COMPARED_BY_TYPE = {
    "logging",
    "os",
    "typing",
    "weakref",
    "_weakrefset",
    "importlib",
    "abc",
    "_abc",
}
_COMPARED_BY_REPR = {
    "pathlib",
    "datetime",
    "decimal",
    "fractions",
    "re",
    "uuid",
    "ipaddress",
    "zoneinfo",
}
_LOCKS = {"lock", "RLock"}
_GENERATORS = {"Random", "RandomState", "Generator", "BitGenerator"}
_PLAIN = {type(None), bool, int, float, complex, str, bytes, range}
# Python and pytest maintain these attributes, so they are never parts.
_BOOKKEEPING = {
    *("__builtins__", "__cached__", "__doc__", "__file__", "__loader__", "__name__", "__all__"),
    *("__package__", "__path__", "__spec__", "__warningregistry__", "__dict__", "__weakref__"),
    *("__module__", "__slotnames__", "__annotations__", "__annotations_cache__", "__annotate__"),
    *("__annotate_func__", "__conditional_annotations__", "__static_attributes__", "_abc_impl"),
    *("__dataclass_fields__", "_value2member_map_", "pytestmark"),
    *internals.REWRITING_GLOBALS,
}
# These globals are not compared. They belong to each process, or reach a rank by other means.
_OWN_STATE = {
    "sys": {
        *("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__", "modules", "path"),
        *("argv", "orig_argv", "meta_path", "path_hooks", "path_importer_cache", "flags"),
        *("last_type", "last_value", "last_traceback", "last_exc", "unraisablehook", "ps1", "ps2"),
        *("warnoptions", "_xoptions", "__interactivehook__"),
    },
    **{
        name: {"filters", "showwarning", "onceregistry", "_showwarnmsg_impl"}
        for name in ("warnings", "_warnings", "_py_warnings")
    },
    "builtins": {"_"},
    "gc": {"callbacks", "garbage"},
    "inspect": {"modulesbyfile"},
    "os": {"environ", "environb"},
    "posix": {"environ"},
    "threading": {"excepthook"},
}
# These types have read-only parts. The first part is the function that the object wraps.
_FIXED_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
CACHED_FUNCTION: Any = type(functools.cache(len))
# This bit of `__flags__` is set for a class that was made at run time, as by a class statement.
_HEAP_TYPE = 1 << 9
# A larger dictionary of plain values gets one checksum instead of a part for each item.
_MOST_PLAIN_PARTS = 100
_DEPTH, _LIBRARY_DEPTH = 9, 4

Look = tuple[str, Parts | None]


def is_tool(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _TOOLS or package.startswith(("_pydev", internals.HYPOTHESIS_PREFIX))


def is_examined(module: str) -> bool:
    """True if this module is compared with its baseline.

    `__main__` is not, because a script's globals are copied with the functions that use them.
    """
    is_own = module.startswith(("__", "$", "pytest_", "multiprocessing.", "importlib._"))
    return not (is_own or is_tool(module))


def module_of(value: Any) -> str:
    """Return the name of the module that defines this function, class or instance's class."""
    kind = type(value)
    if kind is types.FunctionType:
        return str(value.__globals__.get("__name__"))
    if kind in _FIXED_PARTS:
        return module_of(getattr(value, _FIXED_PARTS[kind][0]))
    if issubclass(kind, types.ModuleType):
        return str(attributes_of(value).get("__name__"))
    return str(getattr(value if issubclass(kind, type) else kind, "__module__", ""))


def belongs_to_tool(value: object) -> bool:
    return is_tool(module_of(value))


def is_mock(value: object) -> bool:
    return _looker(type(value)) is _mock


def attributes_of(value: Any) -> Any:
    """Return the value's `__dict__`, without loading a lazy module or resolving a proxy."""
    if issubclass(type(value), local | type):
        return vars(value)
    try:
        return object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}


def has_fixed_parts(value: object) -> bool:
    """True if the value's parts cannot be assigned to."""
    kind = type(value)
    return kind in _FIXED_PARTS or issubclass(kind, tuple | types.BuiltinMethodType)


def follow(owner: Any, step: Step) -> Any:
    if step == CONTENT:
        return owner() if callable(owner) else owner.get()
    if isinstance(step, tuple):
        return owner[step[0]]
    attributes = attributes_of(owner)
    return attributes[step] if step in attributes else getattr(owner, step)


def name_of(path: Path) -> str:
    """Return the path as Python source, such as `trainer.OPTIONS['steps']`."""

    def text(step: Step) -> str:
        if isinstance(step, str):
            return f".{step}"
        return "()" if step == CONTENT else f"[{step[0]!r}]"

    return str(path[0]) + "".join(map(text, path[1:]))


class Scope:
    """Examines one module: in depth if it is the user's, and less closely if it is a library's.

    A library has far more state, and is patched less often.
    """

    def __init__(self, name: str, is_users: bool) -> None:
        self.name, self.is_users = name, is_users
        self.is_standard = not is_users and name.partition(".")[0] in sys.stdlib_module_names

    def look(self, value: object) -> Look:
        try:
            return _looker(type(value))(value, self)
        except Exception:
            return _opaque(value, self)

    def globals_of(self, module: object) -> Parts:
        ignored = _OWN_STATE.get(self.name, ())
        return {
            name: part for name, part in _attribute_parts(module).items() if name not in ignored
        }

    def enters(self, path: Path) -> bool:
        """True if the parts of the value at this path are described too."""
        if self.is_users:
            return len(path) < _DEPTH
        step = path[-1]
        is_private = isinstance(step, str) and step.startswith("_")
        if is_private and (self.is_standard or len(path) > 2):
            return False
        return len(path) < _LIBRARY_DEPTH

    def describe(self, module: object, note: Callable[[object, Path], object]) -> dict[Step, Shape]:
        """Return the shapes of the module's globals. `note` gives the note of each shape."""
        seen: dict[int, tuple[object, Shape]] = {}

        def shape_of(value: object, path: Path) -> Shape:
            if id(value) in seen:
                return seen[id(value)][1]
            tag, parts = self.look(value)
            if parts is None or not self.enters(path):
                return tag, None, note(value, path)
            shapes: dict[Step, Shape] = {}
            shape = tag, shapes, note(value, path)
            seen[id(value)] = value, shape
            shapes.update({step: shape_of(part, (*path, step)) for step, part in parts.items()})
            return shape

        parts = self.globals_of(module)
        return {step: shape_of(part, (self.name, step)) for step, part in parts.items()}


def can_change_unseen(value: object) -> bool:
    """True if the value can change while `gc.get_referents` returns the same objects for it."""
    kind = type(value)
    return _looker(kind) in (_pickled, _context_variable) or issubclass(kind, local)


# The key is a type's id, since a metaclass may make the type unhashable.
_lookers: dict[int, tuple[type, Callable[[Any, Scope], Look]]] = {}


def _looker(kind: type) -> Callable[[Any, Scope], Look]:
    if (known := _lookers.get(id(kind))) is None:
        known = _lookers[id(kind)] = kind, _choose_looker(kind)
    return known[1]


def _choose_looker(kind: type) -> Callable[[Any, Scope], Look]:
    module, names = str(getattr(kind, "__module__", "")), {base.__name__ for base in kind.__mro__}
    package = module.partition(".")[0]
    choices: list[tuple[bool, Callable[[Any, Scope], Look]]] = [
        ("NonCallableMock" in names, _mock),
        (kind in _PLAIN or package in _COMPARED_BY_REPR or issubclass(kind, enum.Enum), _plain),
        (kind is types.FunctionType, _function),
        (kind is types.BuiltinFunctionType, _builtin),
        (issubclass(kind, type), _class),
        (issubclass(kind, types.ModuleType), _module),
        (kind in _FIXED_PARTS, _fixed),
        (kind is CACHED_FUNCTION, _cached_function),
        (kind is contextvars.ContextVar, _context_variable),
        (kind is types.CellType, _cell),
        (bool(names & _GENERATORS) and package != "collections", _generator),
        (package in _COMPARED_BY_TYPE or kind.__name__ in _LOCKS or kind is object, _type_only),
        (is_tool(module), _type_only),
        (issubclass(kind, dict), _mapping),
        (issubclass(kind, list | tuple | collections.deque), _sequence),
        (issubclass(kind, set | frozenset), _set),
        (issubclass(kind, StringIO | BytesIO) or hasattr(kind, "__array__"), _pickled),
        (issubclass(kind, IOBase | Thread) or "socket" in names, _opaque),
        (package == "multiprocessing", _opaque),
        (issubclass(kind, int | float | str | bytes), _plain),
        (kind in (types.SimpleNamespace, local), _instance),
        (bool(kind.__flags__ & _HEAP_TYPE) and _holds_attributes(kind), _instance),
    ]
    return next((looker for applies, looker in choices if applies), _pickled)


def _holds_attributes(kind: type) -> bool:
    return bool(kind.__dictoffset__) or hasattr(kind, "__slots__")


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _checksum(text: str) -> str:
    return text if len(text) < 60 else f"#{len(text)}:{crc32(text.encode('utf-8', 'replace'))}"


def _attribute_parts(value: object) -> Parts:
    items = attributes_of(value).copy().items()
    return {name: part for name, part in items if type(name) is str and name not in _BOOKKEEPING}


def _plain(value: object, scope: Scope) -> Look:
    return f"={_checksum(repr(value))}", None


def _type_only(value: object, scope: Scope) -> Look:
    return _type_name(value), None


def _mock(value: object, scope: Scope) -> Look:
    return MOCK, None


def _generator(value: object, scope: Scope) -> Look:
    """Tag a user's random generator with its pickle, which `seeds.was_seeded` needs to examine."""
    return RANDOM + (dumps(value).hex() if scope.is_users else ""), None


def _opaque(value: object, scope: Scope) -> Look:
    name = getattr(value, "name", None) if issubclass(type(value), IOBase) else None
    return f"{OPAQUE}{_type_name(value)} {name if isinstance(name, str) else ''}", None


def _pickled(value: object, scope: Scope) -> Look:
    if not scope.is_users:
        return f"{_type_name(value)} {getattr(value, '__name__', '')}", None
    # Out-of-band buffers give the checksum of an array without a copy of its bytes.
    buffers: list[Any] = []
    checksum = crc32(dumps(value, 5, buffer_callback=buffers.append))
    return f"{_type_name(value)} {[checksum, *(crc32(data.raw()) for data in buffers)]}", None


def _module(value: object, scope: Scope) -> Look:
    is_made_up = attributes_of(value).get("__spec__") is None
    return f"{OPAQUE if is_made_up else ''}module {module_of(value)}", None


def _class(value: type, scope: Scope) -> Look:
    is_own = value.__module__ == scope.name and value.__flags__ & _HEAP_TYPE
    parts = _attribute_parts(value) if is_own else None
    return f"class {value.__module__}.{value.__qualname__}", parts


def _function(value: types.FunctionType, scope: Scope) -> Look:
    code, module = value.__code__, module_of(value)
    tag = f"def {module}.{code.co_qualname}:{code.co_firstlineno}"
    if (wrapped := value.__dict__.get("__wrapped__")) is not None:
        tag += f" around {scope.look(wrapped)[0]}"
    if not scope.is_users or is_tool(module) or module.startswith(("unittest.", "dataclasses")):
        return tag, None
    names = [name for name in vars(value) if not name.startswith("_") and name not in _MARKS]
    return tag, {name: getattr(value, name) for name in (*_FUNCTION_PARTS, *names)}


_FUNCTION_PARTS = ("__defaults__", "__kwdefaults__", "__closure__")
# The decorators of `mock.patch` and pytest leave these attributes on a function.
_MARKS = {"patchings", "pytestmark"}


def _builtin(value: types.BuiltinFunctionType, scope: Scope) -> Look:
    is_bound = isinstance(value.__self__, list | dict | set | collections.deque)
    parts: Parts | None = {"__self__": value.__self__} if is_bound else None
    return f"def {value.__module__}.{value.__name__}", parts


def _fixed(value: object, scope: Scope) -> Look:
    names = _FIXED_PARTS[type(value)]
    tag = f"def {type(value).__name__} {scope.look(getattr(value, names[0]))[0]}"
    return tag, {name: getattr(value, name) for name in names} if scope.is_users else None


def _cached_function(value: Any, scope: Scope) -> Look:
    """Look at a cached function. If it has no parameters, its cached result is its only part."""
    tag = f"def cached {scope.look(value.__wrapped__)[0]}"
    code = getattr(value.__wrapped__, "__code__", None)
    if not scope.is_users or code is None or code.co_argcount or code.co_kwonlyargcount:
        return tag, None
    return tag, {CONTENT: value()} if value.cache_info().currsize == 1 else {}


def _context_variable(value: contextvars.ContextVar[object], scope: Scope) -> Look:
    context = contextvars.copy_context()
    return f"variable {value.name}", {CONTENT: context[value]} if value in context else {}


def _cell(value: types.CellType, scope: Scope) -> Look:
    return "cell", {"cell_contents": value.cell_contents}


def _mapping(value: dict[Any, Any], scope: Scope) -> Look:
    items, name = dict(dict.items(value)), _type_name(value)
    if "__spec__" in items:
        # This dictionary is a module's globals, which are examined with that module.
        return name, None
    if not _PLAIN.issuperset(map(type, items)):
        if not scope.is_users:
            return name, None
        pairs = (f"{deep_tag(key, scope)}: {deep_tag(items[key], scope)}" for key in items)
        return f"{name} {_checksum(str(sorted(pairs)))}", None
    if len(items) > _MOST_PLAIN_PARTS and _PLAIN.issuperset(map(type, items.values())):
        return f"{name} {_checksum(str(sorted(map(repr, items.items()))))}", None
    return name, {**_attribute_parts(value), **{(key,): part for key, part in items.items()}}


def _sequence(value: Any, scope: Scope) -> Look:
    items, name = list(value), _type_name(value)
    if _PLAIN.issuperset(map(type, items)):
        texts = list(map(repr, items))
        return f"{name} {_checksum(str(sorted(texts)))}{ORDER}{_checksum(str(texts))}", None
    return f"{name} of {len(items)}", {(index,): part for index, part in enumerate(items)}


def _set(value: set[object], scope: Scope) -> Look:
    tags = sorted(deep_tag(member, scope) for member in list(value))
    return f"{_type_name(value)} {_checksum(str(tags))}", None


def _instance(value: object, scope: Scope) -> Look:
    parts = _attribute_parts(value)
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if type(slot) is types.MemberDescriptorType:
                    with suppress(AttributeError):
                        parts[name] = slot.__get__(value)
    return _type_name(value), parts


def deep_tag(value: object, scope: Scope, depth: int = 3) -> str:
    """Return one tag that covers the value and its parts, for a value that is compared whole."""
    tag, parts = scope.look(value)
    if not (parts and depth) or callable(value):
        return tag
    return f"{tag} {sorted(f'{key} {deep_tag(parts[key], scope, depth - 1)}' for key in parts)}"
