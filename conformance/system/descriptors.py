"""Using up a process's low descriptors.

As a script, it does so and then becomes the command that follows. It imports nothing of this
package.
"""

import os
import signal
import sys


def occupy(count: int) -> None:
    for _ in range(count):
        os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)


def command_behind(count: int, command: list[str]) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, str(count), *command] if count else command


if __name__ == "__main__":
    occupy(int(sys.argv[1]))
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvp(sys.argv[2], sys.argv[2:])
