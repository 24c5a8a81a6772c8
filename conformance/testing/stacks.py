"""Stacks from `faulthandler`, which needs no GIL and so also shows a rank that is stuck in C."""

import faulthandler
import linecache
import os
import re
import signal
from importlib.util import find_spec
from pathlib import Path

# Hardly a program uses it. By default it ends the process, with no core file.
DUMP_AND_DIE = signal.SIGVTALRM

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_THREAD = re.compile(r"(?:Current thread|Thread|Stack) .*")
OUR_FOLDER = Path(__file__).parent
TRANSPORT_FOLDER = Path(getattr(find_spec("tcpreduce"), "origin", "")).parent


def dump_on_signals(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    faulthandler.enable(descriptor)
    signal.signal(DUMP_AND_DIE, signal.SIG_DFL)
    faulthandler.register(DUMP_AND_DIE, descriptor, chain=True)


class Stacks:
    """A dump, laid out as a traceback: with source lines, and the innermost call last."""

    def __init__(self, dump: str) -> None:
        self._threads: list[list[tuple[str, int, str]]] = []
        for line in dump.splitlines():
            if _THREAD.fullmatch(line):
                self._threads.insert(0, [])
            elif self._threads and (frame := _FRAME.fullmatch(line)):
                self._threads[0].append((frame[1], int(frame[2]), frame[3]))

    @property
    def is_in_transport(self) -> bool:
        """Whether the main thread was in a call of the transport, waiting for other ranks."""
        frames = self._threads[0] if self._threads else []
        return any(Path(file).parent == TRANSPORT_FOLDER for file, _, _ in frames)

    def __str__(self) -> str:
        lines = []
        for number, frames in enumerate(self._threads):
            lines.append(f"{'Another thread' if number else 'Stack'} (most recent call last):")
            for file, line, function in reversed(_users_frames(frames)):
                lines.append(f'  File "{file}", line {line}, in {function}')
                if source := linecache.getline(file, line).strip():
                    lines.append(f"    {source}")
        return "\n".join(lines)


def _users_frames(frames: list[tuple[str, int, str]]) -> list[tuple[str, int, str]]:
    """Leave out how the rank was started, and the insides of the transport."""
    folders = [Path(file).parent for file, _, _ in frames]
    end = len(frames) - folders[::-1].index(OUR_FOLDER) if OUR_FOLDER in folders else len(frames)
    hidden = OUR_FOLDER, TRANSPORT_FOLDER
    return [frames[it] for it in range(end) if folders[it] not in hidden] or frames
