"""The adapter of a Python class that is shaped like `TcpTransport`."""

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
_OWN_FRAMES = ("__main__", "conformance.implementations.", "importlib", "pkgutil")
_INSTALLED = (f"{Path(os.__file__).parent}{os.sep}", f"{Path(np.__file__).parents[1]}{os.sep}")


class ClassLibrary:
    error: type[Exception] = Exception

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_loaded = False

    def load(self) -> None:
        """Afterwards its name is the module's file, so that a report shows what was judged."""
        module = self.name.partition(":")[0]
        self._module = importlib.import_module(module)
        self._class = pkgutil.resolve_name(self.name)
        if not (hasattr(self._class, "coordinator") or hasattr(self._class, "worker")):
            raise TypeError(f"{self.name} has neither `coordinator` nor `worker`")
        loaded, here = Path(self._module.__file__ or module), Path.cwd()
        own = here.joinpath(*module.split(".")).with_suffix(".py")
        # An installed package wins over a folder that has no __init__.py.
        if "." in module and own.is_file() and not loaded.is_relative_to(own.parent):
            raise ImportError(f"{loaded} hides {own}; give your package an __init__.py")
        self.name = str(loaded.relative_to(here) if loaded.is_relative_to(here) else loaded)
        self.is_loaded = True

    def takes_deadlines(self) -> bool:
        joins = [getattr(self._class, role, None) for role in ("coordinator", "worker")]
        return all(_accepted(join, _DEADLINES) for join in joins if join)

    def coordinator(self, address: str, size: int, timeout: float | None) -> "Wrapped":
        join = _member(self._class, "coordinator")
        return Wrapped(join(address, size, **_deadlines(join, timeout)))

    def worker(self, address: str, rank: int, size: int, timeout: float | None) -> "Wrapped":
        join = _member(self._class, "worker")
        keywords = _deadlines(join, timeout)
        if _takes_third_argument(join):
            return Wrapped(join(address, rank, size, **keywords))
        keywords |= dict.fromkeys(_accepted(join, ("world_size",)), size)
        return Wrapped(join(address, rank, **keywords))

    def pair(self) -> tuple["Wrapped", "Wrapped"]:
        coordinator, worker = _member(self._module, "loopback_pair")()
        return Wrapped(coordinator), Wrapped(worker)

    def aggregate(self, transport: Any, data: Floats) -> None:
        aggregator = _member(self._module, "TcpAllReduceAggregator")(transport.inner)
        _member(aggregator, "allreduce_sum")(data)


class Wrapped:
    """The user's transport, in which any call may be missing."""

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
        # An error reply would pass the cases in which `recv` must raise.
        _crash(f"recv returned {returned!r:.200}, which is not a flat array of floats\n")

    def allreduce_sum(self, data: Floats) -> None:
        try:
            _member(self.inner, "allreduce_sum")(data)
        except Exception as error:
            # In a `pair`, the other end would wait for ever, or its error would hide this one.
            _crash_on_bug(error)
            raise

    def close(self) -> None:
        """With no `close`, dropping the transport closes it, as in the original."""
        inner, self.inner = self.inner, None
        with suppress(UnsupportedError):
            _member(inner, "close")()


class ClassServer(Server):
    library: ClassLibrary

    def on_hello(self, version: Word) -> list[Word]:
        self.library.load()
        return super().on_hello(version)

    def on_timeout(self, milliseconds: Word) -> None:
        if not self.library.takes_deadlines():
            raise UnsupportedError
        super().on_timeout(milliseconds)

    def message_of(self, error: Exception) -> str:
        # A class that does not load gets an error reply, which ends the run with the reason.
        if self.library.is_loaded:
            _crash_on_bug(error)
        # With its heading, the traceback would read as a crash.
        lines = _traceback(error)
        sys.stderr.writelines(line for line in lines if not line.startswith("Traceback "))
        return str(error) or type(error).__name__


def _traceback(error: BaseException) -> list[str]:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_OWN_FRAMES):
        frames = frames.tb_next
    return traceback.format_exception(type(error), error, frames)


def _crash_on_bug(error: BaseException) -> None:
    if bug := find_bug(error):
        _crash("".join(_traceback(bug)))


def _crash(last_words: str) -> NoReturn:
    sys.stderr.write(last_words)
    sys.stderr.flush()
    # An ordinary exit would wait for the port's threads.
    os._exit(1)


def _thread_failed(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_value:
        _crash_on_bug(failure.exc_value)
    threading.__excepthook__(failure)


def _member(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        # A property that misses some other attribute is there, and has a bug.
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
        # An extension module need not tell, so it gets all that `TcpTransport` takes.
        return _parameters(lambda *arguments, **keywords: None)


def _accepted(join: Callable[..., object], keywords: tuple[str, ...]) -> list[str]:
    return [
        keyword
        for keyword in keywords
        if any(it.name == keyword or it.kind is it.VAR_KEYWORD for it in _parameters(join))
    ]


def _takes_third_argument(join: Callable[..., object]) -> bool:
    parameters = _parameters(join)
    return any(it.kind is it.VAR_POSITIONAL for it in parameters) or any(
        it.kind <= it.POSITIONAL_OR_KEYWORD and it.name not in _DEADLINES for it in parameters[2:3]
    )


def _current_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    """Python's own check of a .pyc file misses an edit that keeps the size and the second."""
    source = Path(loader.path)
    with suppress(OSError):
        is_installed = loader.path.startswith(_INSTALLED)
        compiled = Path(cache_from_source(loader.path))
        if not is_installed and source.stat().st_ctime_ns >= compiled.stat().st_mtime_ns:
            return loader.source_to_code(source.read_bytes(), loader.path)
    return super(SourceFileLoader, loader).get_code(name)


def _enter(name: str, path: tuple[str, ...]) -> None:
    sys.path[:0] = [str(Path.cwd()), *path]
    sys.dont_write_bytecode = True
    SourceFileLoader.get_code = _current_code  # type: ignore[method-assign, assignment]
    # A forked adapter may have the reference loaded, which would pass for a port of that name.
    packages = ("tcpreduce", name.partition(":")[0].partition(".")[0])
    for loaded in [it for it in sys.modules if it.partition(".")[0] in packages]:
        del sys.modules[loaded]


def main(arguments: list[str]) -> None:
    """In a forked process, which would otherwise run no exit handler of the port's or a tool's."""
    _serve(*arguments)
    shutdown.finish_work()
    shutdown.leave()


def _serve(name: str, folder: str, *path: str) -> None:
    os.chdir(folder)
    start_measuring()
    _enter(name, path)
    # The class may print or read as it likes, and cannot touch a request or a reply.
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    threading.excepthook = _thread_failed
    ClassServer(ClassLibrary(name)).serve(requests, replies)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
