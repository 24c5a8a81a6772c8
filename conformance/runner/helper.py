"""A Python process that works beside this one, tells its news, and stops when its input ends."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from conformance.runner.channels import packed, unpacked

# The path is not passed in PYTHONPATH, which the adapters would inherit.
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import conformance.system.lean_numpy;"
    "from {} import main; main()"
)


class Helper:
    """The starting side. A thread of its own calls `on_news`, and at last `on_exit`."""

    def __init__(
        self,
        module: str,
        orders: object,
        on_news: Callable[[Any], None],
        on_exit: Callable[[int], None] = lambda status: None,
    ) -> None:
        self._on_news, self._on_exit = on_news, on_exit
        # Not its standard output, to which anything that Python loads as it starts may print.
        lines, its_end = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START.format(module), json.dumps(sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[its_end],
                encoding="ascii",
                start_new_session=True,
            )
        finally:
            os.close(its_end)
        self._reader = threading.Thread(target=self._collect, args=[lines], daemon=True)
        self._reader.start()
        print(json.dumps([orders, its_end]), file=self._process.stdin, flush=True)

    def stop(self) -> int:
        """Wait for its last news, and return its exit status."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._reader.join()
        return self._process.wait()

    def _collect(self, descriptor: int) -> None:
        with open(descriptor, encoding="ascii") as lines:
            for line in lines:
                if line.endswith("\n"):
                    self._on_news(unpacked(line))
        self._on_exit(self._process.wait())


class ParentProcess:
    """The process that has started this helper."""

    def __init__(self) -> None:
        self.orders, self._output = json.loads(sys.stdin.readline())
        self._printing = threading.Lock()

    def on_stop(self, action: Callable[[], None]) -> None:
        def await_end_of_input() -> None:
            # Not through `sys.stdin`, whose lock would be held as the interpreter exits.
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
