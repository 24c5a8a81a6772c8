"""The adapter for `--python MODULE:CLASS`, where the class has the interface of `TcpTransport`.

A request that needs something which the class lacks gets `@unsupported`. An exception becomes an
error reply, unless `python_bugs` finds that it is a bug, which ends the process.
"""

import functools
import importlib
import inspect
import os
import pkgutil
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

import numpy as np

from conformance.implementations.python_bugs import find_bug
from conformance.implementations.serving import Floats, Server, UnsupportedError
from conformance.spec.arrays import Word
from conformance.system import shutdown
from conformance.system.measuring import start_measuring

_DEADLINES = ("join_timeout", "timeout")
_ADAPTER_MODULES = ("__main__", "conformance.implementations.", "importlib", "pkgutil")
_LIBRARY_FOLDERS = (
    f"{Path(os.__file__).parent}{os.sep}",
    f"{Path(np.__file__).parents[1]}{os.sep}",
)


class ClassLibrary:
    """Loads the user's class, and makes transports from it."""

    error: type[Exception] = Exception

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_loaded = False

    def load(self) -> None:
        """Import the class, and set `name` to its module's file so that reports show what ran."""
        module = self.name.partition(":")[0]
        self._module = importlib.import_module(module)
        self._class = pkgutil.resolve_name(self.name)
        if not (hasattr(self._class, "coordinator") or hasattr(self._class, "worker")):
            raise TypeError(f"{self.name} has neither `coordinator` nor `worker`")
        loaded, here = Path(self._module.__file__ or module), Path.cwd()
        local = here.joinpath(*module.split(".")).with_suffix(".py")
        # Python prefers an installed package to a local folder that has no __init__.py.
        if "." in module and local.is_file() and not loaded.is_relative_to(local.parent):
            raise ImportError(f"{loaded} hides {local}; give your package an __init__.py")
        self.name = str(loaded.relative_to(here) if loaded.is_relative_to(here) else loaded)
        self.is_loaded = True

    def takes_deadlines(self) -> bool:
        joins = [getattr(self._class, role, None) for role in ("coordinator", "worker")]
        return all(_accepted(join, _DEADLINES) for join in joins if join)

    def coordinator(self, address: str, size: int, timeout: float | None) -> "UserTransport":
        join = _member(self._class, "coordinator")
        return UserTransport(join(address, size, **_deadlines(join, timeout)))

    def worker(self, address: str, rank: int, size: int, timeout: float | None) -> "UserTransport":
        join = _member(self._class, "worker")
        keywords = _deadlines(join, timeout)
        if _takes_third_argument(join):
            return UserTransport(join(address, rank, size, **keywords))
        keywords |= dict.fromkeys(_accepted(join, ("world_size",)), size)
        return UserTransport(join(address, rank, **keywords))

    def pair(self) -> tuple["UserTransport", "UserTransport"]:
        coordinator, worker = _member(self._module, "loopback_pair")()
        return UserTransport(coordinator), UserTransport(worker)

    def aggregate(self, transport: Any, data: Floats) -> None:
        aggregator = _member(self._module, "TcpAllReduceAggregator")(transport.inner)
        _member(aggregator, "allreduce_sum")(data)


class UserTransport:
    """Wraps an instance of the user's class. A method that it lacks raises UnsupportedError."""

    def __init__(self, inner: object) -> None:
        self.inner = inner

    @property
    def rank(self) -> int:
        return int(_value(_member(self.inner, "rank")))

    @property
    def world_size(self) -> int | None:
        try:
            size = _value(_member(self.inner, "world_size"))
        except UnsupportedError:
            return None
        return None if size is None else int(size)

    def send(self, peer: int, data: Floats) -> None:
        _member(self.inner, "send")(peer, data)

    def recv(self, peer: int) -> Floats:
        returned = _member(self.inner, "recv")(peer)
        with suppress(Exception):
            if (values := np.asarray(returned, np.float32)).ndim == 1:
                return values
        # Crash, because an error reply would pass the cases in which `recv` must fail.
        _crash(f"recv returned {returned!r:.200}, which is not a flat array of floats\n")

    def allreduce_sum(self, data: Floats) -> None:
        try:
            _member(self.inner, "allreduce_sum")(data)
        except Exception as error:
            # Check here, because in a `pair` request the other end could hang or hide this error.
            _crash_on_bug(error)
            raise

    def close(self) -> None:
        """Call `close` if the class has it. Also drop the instance, which may close in __del__."""
        inner, self.inner = self.inner, None
        with suppress(UnsupportedError):
            _member(inner, "close")()


class ClassServer(Server):
    """Serves the user's class: loads it at `hello`, logs its tracebacks and crashes on its bugs."""

    library: ClassLibrary

    def on_hello(self, version: Word) -> list[Word]:
        self.library.load()
        return super().on_hello(version)

    def on_timeout(self, milliseconds: Word) -> None:
        if not self.library.takes_deadlines():
            raise UnsupportedError
        super().on_timeout(milliseconds)

    def message_of(self, error: Exception) -> str:
        # A failure to load is always an error reply, which the suite shows as it stops the run.
        if self.library.is_loaded:
            _crash_on_bug(error)
        # Omit the "Traceback" heading, which the suite would take for the start of a crash.
        lines = _traceback(error)
        sys.stderr.writelines(line for line in lines if not line.startswith("Traceback "))
        return str(error) or type(error).__name__


def _traceback(error: BaseException) -> list[str]:
    """Format the traceback of `error` without the adapter's own leading frames."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_ADAPTER_MODULES):
        frames = frames.tb_next
    return traceback.format_exception(type(error), error, frames)


def _crash_on_bug(error: BaseException) -> None:
    if bug := find_bug(error):
        _crash("".join(_traceback(bug)))


def _crash(message: str) -> NoReturn:
    sys.stderr.write(message)
    sys.stderr.flush()
    # An ordinary exit would wait for the port's threads.
    os._exit(1)


def _thread_failed(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_value:
        _crash_on_bug(failure.exc_value)
    threading.__excepthook__(failure)


def _member(owner: object, name: str) -> Any:
    """Return the attribute `name` of `owner`, or raise UnsupportedError if there is none."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        # If another name is missing, `name` is a property with a bug in it.
        if error.name != name:
            raise
        raise UnsupportedError from None


def _value(attribute: Any) -> Any:
    return attribute() if callable(attribute) else attribute


def _deadlines(join: Callable[..., object], timeout: float | None) -> dict[str, float]:
    return {} if timeout is None else dict.fromkeys(_accepted(join, _DEADLINES), timeout)


@functools.cache
def _parameters(join: Callable[..., object]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(join).parameters.values())
    except ValueError:
        # A function from an extension module may have no signature. Assume that it takes anything.
        return _parameters(lambda *arguments, **keywords: None)


def _accepted(join: Callable[..., object], keywords: tuple[str, ...]) -> list[str]:
    """Return the keywords that `join` takes, either by name or through **kwargs."""
    parameters = _parameters(join)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return list(keywords)
    return [parameter.name for parameter in parameters if parameter.name in keywords]


def _takes_third_argument(join: Callable[..., object]) -> bool:
    """True if `join` can take the world size as its third positional argument."""
    parameters = _parameters(join)
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return True
    positional = [
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    return len(positional) >= 3 and positional[2] not in _DEADLINES


def _current_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    """Return a module's code, ignoring its .pyc file if the source has changed since.

    Python compares only the size and whole seconds, so it can miss a quick edit to the user's port.
    """
    source = Path(loader.path)
    with suppress(OSError):
        is_installed = loader.path.startswith(_LIBRARY_FOLDERS)
        compiled = Path(cache_from_source(loader.path))
        if not is_installed and source.stat().st_ctime_ns >= compiled.stat().st_mtime_ns:
            return loader.source_to_code(source.read_bytes(), loader.path)
    return super(SourceFileLoader, loader).get_code(name)


def _prepare_imports(name: str, path: tuple[str, ...]) -> None:
    sys.path[:0] = [str(Path.cwd()), *path]
    sys.dont_write_bytecode = True
    SourceFileLoader.get_code = _current_code  # type: ignore[method-assign, assignment]
    # A forked adapter inherits loaded modules, such as the reference. They would be used in place
    # of a user's package of the same name.
    packages = ("tcpreduce", name.partition(":")[0].partition(".")[0])
    for loaded in [module for module in sys.modules if module.partition(".")[0] in packages]:
        del sys.modules[loaded]


def main(arguments: list[str]) -> None:
    """Serve in a child of the fork server, and then run the exit handlers.

    A forked child would otherwise skip the handlers of the port and of tools such as coverage.py.
    """
    _serve(*arguments)
    shutdown.finish_work()
    shutdown.leave()


def _serve(name: str, folder: str, *path: str) -> None:
    os.chdir(folder)
    start_measuring()
    _prepare_imports(name, path)
    # Move the protocol off descriptors 0 and 1, so that the class cannot disturb it by printing
    # or by reading standard input.
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    threading.excepthook = _thread_failed
    ClassServer(ClassLibrary(name)).serve(requests, replies)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
