"""Has a rank dump its stacks when it crashes or is stopped, and formats the dump.

The dump comes from `faulthandler`, which needs no GIL and so works even if a rank is stuck in C.
"""

import faulthandler
import linecache
import os
import re
import signal
from importlib.util import find_spec
from pathlib import Path

# Few programs use this signal, and by default it ends a process without a core file.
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
    """A parsed dump. As a string it reads like a traceback, with the innermost call last."""

    def __init__(self, dump: str) -> None:
        self._threads: list[list[tuple[str, int, str]]] = []
        for line in dump.splitlines():
            if _THREAD.fullmatch(line):
                # The dump has the main thread last, and this list has it first.
                self._threads.insert(0, [])
            elif self._threads and (frame := _FRAME.fullmatch(line)):
                self._threads[0].append((frame[1], int(frame[2]), frame[3]))

    @property
    def is_in_transport(self) -> bool:
        """True if the main thread was inside a call of the transport, waiting for other ranks."""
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
    """Drop the frames that started the rank, and the frames of this package and the transport.

    The innermost frame comes first. If no frame would be left, all are kept.
    """
    folders = [Path(file).parent for file, _, _ in frames]
    end = len(frames) - folders[::-1].index(OUR_FOLDER) if OUR_FOLDER in folders else len(frames)
    hidden = OUR_FOLDER, TRANSPORT_FOLDER
    return [frames[index] for index in range(end) if folders[index] not in hidden] or frames
