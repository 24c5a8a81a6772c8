"""Runs a module's `main` in a helper process that sends messages back to its parent.

The parent uses `Helper`, and the helper uses `ParentProcess`. The parent writes the helper's
arguments (its *orders*) to standard input as one line of JSON, and closes that input to stop the
helper. The helper writes one packed message a line to a separate pipe.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from conformance.runner.channels import packed, unpacked

# sys.path is passed as an argument, because the adapters would inherit PYTHONPATH.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import conformance.system.lean_numpy;"
    "from {} import main; main()"
)


class Helper:
    """Starts a helper. A thread calls `on_news` with each message, and finally `on_exit`."""

    def __init__(
        self,
        module: str,
        orders: object,
        on_news: Callable[[Any], None],
        on_exit: Callable[[int], None] = lambda status: None,
    ) -> None:
        self._on_news, self._on_exit = on_news, on_exit
        # Standard output cannot carry the messages, because a sitecustomize.py may print there.
        read_end, write_end = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START.format(module), json.dumps(sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[write_end],
                encoding="ascii",
                start_new_session=True,
            )
        finally:
            os.close(write_end)
        self._reader = threading.Thread(target=self._collect, args=[read_end], daemon=True)
        self._reader.start()
        print(json.dumps([orders, write_end]), file=self._process.stdin, flush=True)

    def stop(self) -> int:
        """Tell the helper to stop, wait for its last message, and return its exit status."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._reader.join()
        return self._process.wait()

    def _collect(self, descriptor: int) -> None:
        with open(descriptor, encoding="ascii") as lines:
            for line in lines:
                # A helper that is killed may leave half a line.
                if line.endswith("\n"):
                    self._on_news(unpacked(line))
        self._on_exit(self._process.wait())


class ParentProcess:
    """The helper's connection to the process that started it."""

    def __init__(self) -> None:
        self.orders, self._output = json.loads(sys.stdin.readline())
        self._printing = threading.Lock()

    def on_stop(self, action: Callable[[], None]) -> None:
        def await_end_of_input() -> None:
            # `sys.stdin.read` would hold the stream's lock while the interpreter exits.
            os.read(sys.stdin.fileno(), 1)
            action()

        threading.Thread(target=await_end_of_input, daemon=True).start()

    def tell(self, news: object) -> None:
        with (
            self._printing,
            suppress(BrokenPipeError),
            open(self._output, "w", closefd=False) as output,
        ):
            print(packed(news), file=output)
