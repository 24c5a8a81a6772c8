"""Starts keeper processes for the caller, and sends them orders.

This module runs under the test's patches, so it makes its system calls through `unpatched`.
"""

import atexit
import signal
import subprocess
import sys
from contextlib import suppress
from pickle import loads
from typing import Any

from conformance.system.unpatched import posix
from conformance.testing import internals, startup, verdict
from conformance.testing.messages import (
    Channel,
    DiffRequest,
    Explanation,
    Interruption,
    Order,
    WorldReport,
)

_COMMAND = [
    startup.EXECUTABLE,
    # Pass on flags such as -O and -X dev, as `multiprocessing` does.
    *subprocess._args_from_interpreter_flags(),  # type: ignore[attr-defined]
    "-Pc",
    "import sys; sys.path[:] = sys.argv[1:]; from conformance.testing.keeper import main; main()",
    *(entry if entry.startswith("/") else f"{startup.FOLDER}/{entry}" for entry in startup.PATH),
]
_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class _KeeperProcess:
    def __init__(self) -> None:
        keeper_input, writing = posix.pipe()
        reading, keeper_output = posix.pipe()
        self.channel = Channel(reading, writing)
        actions: Any = [
            (posix.POSIX_SPAWN_DUP2, keeper_input, 0),
            (posix.POSIX_SPAWN_DUP2, keeper_output, 1),
        ]
        try:
            # The keeper has its own process group, so that the terminal's Ctrl-C does not reach it.
            self._pid = posix.posix_spawn(
                *(_COMMAND[0], _COMMAND, startup.VARIABLES),
                file_actions=actions,
                setpgroup=0,
                setsigmask=(),
                setsigdef=_SIGNALS,
            )
        finally:
            posix.close(keeper_input)
            posix.close(keeper_output)
        _keepers.append(self)

    def answer(self) -> WorldReport | OSError:
        """Wait for the result of an order. Meanwhile, echo output and answer requests for diffs."""
        while not isinstance(message := self.channel.receive(), WorldReport | OSError):
            if isinstance(message, DiffRequest):
                self.channel.send(Explanation(message.rank, _explain(message)))
            else:
                echo(message)
        return message

    def is_alive(self) -> bool:
        """True if the keeper still runs. A test may have killed all of the caller's children."""
        try:
            return posix.waitpid(self._pid, posix.WNOHANG)[0] == 0
        except ChildProcessError:
            return False

    def dismiss(self) -> None:
        self.channel.close()
        _keepers.remove(self)
        with suppress(ChildProcessError):
            posix.waitpid(self._pid, 0)


_keepers: list[_KeeperProcess] = []
# A keeper runs one world at a time, so a thread takes an idle keeper or starts a new keeper.
_idle: list[_KeeperProcess] = []


def carry_out(order: Order) -> WorldReport:
    __tracebackhide__ = True
    keeper = _take_keeper()
    answer, is_sent = None, False
    try:
        keeper.channel.send(order)
        is_sent = True
        answer = keeper.answer()
    except (EOFError, BrokenPipeError):
        raise ChildProcessError("the process that runs the ranks has died") from None
    except BaseException as interruption:
        # This is Ctrl-C or pytest-timeout. Both usually mean a hang, so add the ranks' stacks.
        if is_sent:
            keeper.channel.send(Interruption())
            if isinstance(answer := keeper.answer(), WorldReport):
                interruption.add_note(verdict.sections(answer.ranks))
        raise interruption.with_traceback(None)  # noqa: B904
    finally:
        if answer is None:
            keeper.dismiss()
        else:
            _idle.append(keeper)
    if isinstance(answer, OSError):
        raise answer
    return answer


def _take_keeper() -> _KeeperProcess:
    with suppress(IndexError):
        while not (keeper := _idle.pop()).is_alive():
            keeper.dismiss()
        return keeper
    return _KeeperProcess()


def echo(lines: str) -> None:
    if lines and sys.stdout is not None:
        encoding = getattr(sys.stdout, "encoding", None)
        encoding = encoding if isinstance(encoding, str) else "utf-8"
        sys.stdout.write(lines.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def _explain(request: DiffRequest) -> str | None:
    with suppress(Exception):
        return internals.explain(request.operator, *loads(request.operands))
    return None


@atexit.register
def _dismiss_all() -> None:
    for keeper in _keepers[:]:
        keeper.dismiss()


def _disown_all() -> None:
    """Close the keepers' pipes in a forked child, since a keeper ends only when its pipe closes."""
    _idle.clear()
    while _keepers:
        _keepers.pop().channel.close()


posix.register_at_fork(after_in_child=_disown_all)
