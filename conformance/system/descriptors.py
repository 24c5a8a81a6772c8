"""Uses up a process's low descriptors, so that its sockets get high numbers.

Run as `descriptors.py COUNT COMMAND...`, it opens COUNT descriptors and then executes the command.
It must therefore import nothing of this package.
"""

import os
import signal
import sys


def occupy(count: int) -> None:
    for _ in range(count):
        os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)


def with_open_descriptors(count: int, command: list[str]) -> list[str]:
    """Return a command that runs `command` with `count` extra descriptors open."""
    return [sys.executable, "-I", "-S", __file__, str(count), *command] if count else command


if __name__ == "__main__":
    occupy(int(sys.argv[1]))
    # Python ignores these signals, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvp(sys.argv[2], sys.argv[2:])
