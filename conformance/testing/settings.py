"""Reads the settings of the caller's process that do not show in any module's attributes.

Each setting becomes a *setter*: a function that can be pickled, and that a rank calls to take on
the setting.
"""

import logging
import resource
import sys
from _signal import SIG_BLOCK, SIG_IGN, SIG_SETMASK, getsignal, pthread_sigmask, signal  # type: ignore[import-not-found]
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from io import StringIO
from itertools import filterfalse
from logging import FileHandler, Logger, getLogger
from resource import getrlimit, setrlimit
from signal import Signals
from types import SimpleNamespace
from typing import Any

from conformance.system.unpatched import posix
from conformance.testing import seeds, shapes
from conformance.testing.baseline import is_users_module
from conformance.testing.stacks import DUMP_AND_DIE
from conformance.testing.startup import imported

Setter = Callable[[], object]

# Each row has a module, the getter of a setting, and the setter that takes the getter's result.
_ACCESSORS = [
    ("sys", "getrecursionlimit", "setrecursionlimit"),
    ("sys", "getswitchinterval", "setswitchinterval"),
    ("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    ("gc", "get_threshold", "set_threshold"),
    ("_socket", "getdefaulttimeout", "setdefaulttimeout"),
    ("_csv", "field_size_limit", "field_size_limit"),
    ("decimal", "getcontext", "setcontext"),
    ("numpy", "geterr", "seterr"),
    ("numpy", "geterrcall", "seterrcall"),
    ("numpy", "getbufsize", "setbufsize"),
    ("numpy", "get_printoptions", "set_printoptions"),
    ("torch", "get_default_dtype", "set_default_dtype"),
    ("torch", "is_grad_enabled", "set_grad_enabled"),
    ("torch", "are_deterministic_algorithms_enabled", "use_deterministic_algorithms"),
]
# These copies of the modules are made before a test can patch them.
_ORIGINALS: dict[str, Any] = {
    name: SimpleNamespace(**vars(import_module(name)))
    for name in {"_locale", *(row[0] for row in _ACCESSORS)} - {"torch"}
}
_LIMITS = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
# These signals cannot be handled, or belong to `faulthandler` in the caller and in a rank.
_UNCARRIED_SIGNALS = {"SIGKILL", "SIGSTOP", "SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL"}
_FREEZEGUN_STACKS = ("freeze_factories", "tz_offsets", "ignore_lists", "tick_flags")


def current(world_size: int) -> dict[str, Setter]:
    """Return the setters for a rank, each under the name that an error message gives it."""
    setters = {f"the seed of {name}": setter for name, setter in seeds.setters().items()}
    setters.update([*_of_libraries(), *_of_logging(), *_of_clocks(), *_of_process(world_size)])
    return setters


def _of_libraries() -> Iterator[tuple[str, Setter]]:
    for name, getter, setter in _ACCESSORS:
        if module := (imported(name) if name == "torch" else _ORIGINALS[name]):
            value = getattr(module, getter)()
            yield f"the value of {name}.{getter}()", partial(_call, name, setter, value)
    locale = _ORIGINALS["_locale"]
    yield (
        "the locale",
        partial(_call, "_locale", "setlocale", (locale.LC_ALL, locale.setlocale(locale.LC_ALL))),
    )
    yield (
        "the garbage collector",
        partial(_call, "gc", "enable" if _ORIGINALS["gc"].isenabled() else "disable", ()),
    )
    for finder in sys.meta_path:
        if _is_users(finder):
            yield f"{type(finder).__name__} in sys.meta_path", partial(_add_finder, finder)


def _call(module: str, function: str, value: Any) -> None:
    setter = getattr(_ORIGINALS.get(module) or import_module(module), function)
    if isinstance(value, dict):
        setter(**value)
    elif isinstance(value, tuple):
        setter(*value)
    else:
        setter(value)


def _add_finder(finder: Any) -> None:
    sys.meta_path.insert(0, finder)


def _is_users(value: object) -> bool:
    return is_users_module(shapes.module_of(value))


def _of_process(world_size: int) -> Iterator[tuple[str, Setter]]:
    for number in Signals:
        handler = getsignal(number)
        is_ours = number is DUMP_AND_DIE or number.name in _UNCARRIED_SIGNALS
        # The default handler, 0, is not sent: it would replace one that a rank's imports set.
        if handler and not is_ours and (not callable(handler) or _is_users(handler)):
            yield f"the handler of {number.name}", partial(_set_handler, int(number), handler)
    blocked = pthread_sigmask(SIG_BLOCK, []) - {DUMP_AND_DIE}
    yield "the signal mask", partial(pthread_sigmask, SIG_SETMASK, blocked)
    limits = {number: getrlimit(number) for number in _LIMITS}
    # If the caller's limit is too low for this world, keep the limit that the keeper raised.
    if 0 <= limits[resource.RLIMIT_NOFILE][0] < 2 * world_size:
        del limits[resource.RLIMIT_NOFILE]
    yield "a resource limit", partial(_set_limits, limits)
    yield "the priority", partial(_renice, posix.getpriority(posix.PRIO_PROCESS, 0))
    if sys.platform == "linux":
        yield "the CPU affinity", partial(_set_affinity, posix.sched_getaffinity(0))


def _set_handler(number: int, handler: Any) -> None:
    signal(number, handler if callable(handler) else SIG_IGN)


def _set_limits(limits: dict[int, tuple[int, int]]) -> None:
    for number, limit in limits.items():
        if getrlimit(number) != limit:
            setrlimit(number, limit)


def _renice(priority: int) -> None:
    if priority > posix.getpriority(posix.PRIO_PROCESS, 0):
        posix.setpriority(posix.PRIO_PROCESS, 0, priority)


def _set_affinity(cores: set[int]) -> None:
    posix.sched_setaffinity(0, cores)


def _of_logging() -> Iterator[tuple[str, Setter]]:
    """Yield the loggers' settings. Handlers that only print are left out: a rank prints its log."""
    yield "logging.disable", partial(_call, "logging", "disable", logging.root.manager.disable)
    for name, logger in {"": logging.root, **logging.root.manager.loggerDict}.items():
        if isinstance(logger, Logger):
            handlers = [handler for handler in logger.handlers if _keeps_records(handler)]
            filters = [log_filter for log_filter in logger.filters if _is_users(log_filter)]
            if logger.level or logger.disabled or handlers or filters or not name:
                state = logger.level, logger.disabled, handlers, filters
                yield f"the logger {name!r}", partial(_set_logger, name, *state)


def _keeps_records(handler: logging.Handler) -> bool:
    """True if the handler is of the user's own class, or writes to a file or a `StringIO`."""
    if shapes.belongs_to_tool(handler):
        return False
    is_file = isinstance(handler, FileHandler)
    return is_file or _is_users(handler) or type(getattr(handler, "stream", None)) is StringIO


def _set_logger(
    name: str, level: int, disabled: bool, handlers: list[Any], filters: list[Any]
) -> None:
    logger = getLogger(name)
    logger.setLevel(level)
    logger.disabled = disabled
    logger.filters[:] = filters or logger.filters
    # The caller's handlers replace those that the rank's imports made, or records would be doubled.
    logger.handlers[:] = [*filterfalse(_keeps_records, logger.handlers), *handlers]


def _of_clocks() -> Iterator[tuple[str, Setter]]:
    freezegun = imported("freezegun.api")
    if freezegun and freezegun.freeze_factories:
        stacks = [getattr(freezegun, name) for name in _FREEZEGUN_STACKS]
        yield "freezegun's clock", partial(_freeze, stacks)
    time_machine = imported("time_machine")
    if time_machine and time_machine.escape_hatch.is_travelling():
        yield "time-machine's clock", partial(_travel, _travellers(time_machine)[-1])


def _freeze(stacks: list[list[Any]]) -> None:
    freezegun = import_module("freezegun.api")
    freezegun.freeze_time(ignore=list(stacks[2][-1])).start()
    for name, stack in zip(_FREEZEGUN_STACKS, stacks, strict=True):
        getattr(freezegun, name)[:] = stack


def _travel(traveller: object) -> None:
    time_machine = import_module("time_machine")
    time_machine.travel(0).start()
    _travellers(time_machine)[-1] = traveller


def _travellers(time_machine: Any) -> Any:
    # Releases of time-machine before 3 use the second name.
    return getattr(time_machine, "traveller_stack", None) or time_machine.coordinates_stack
