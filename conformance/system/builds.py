"""Runs a build. If it is interrupted, all its processes are killed; otherwise its daemons stay.

Gradle and sccache leave a server on purpose. The server makes the next build quick, and other
builds on the machine may be using it.
"""

import fcntl
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from conformance.system.reaper import MARK_VARIABLE, Reaper

_SECONDS_TO_TIDY_UP = 2


def run_build(
    command: Sequence[str], folder: Path | str | None, environment: Mapping[str, str]
) -> tuple[int, str]:
    """Run a build command, and return its exit status and its output."""
    # The output goes to a file. A daemon would hold a pipe open, or die when it wrote to a closed
    # one.
    with tempfile.TemporaryFile() as log:
        # Append, because a script's `> /dev/stderr` reopens the file with a position of its own.
        fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)
        reaper = Reaper()
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **environment, MARK_VARIABLE: reaper.mark},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            status = _wait_for(process, reaper)
        finally:
            reaper.dismiss()
        output = os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0)
    return status, output.decode(errors="backslashreplace")


def _wait_for(process: subprocess.Popen[bytes], reaper: Reaper) -> int:
    try:
        reaper.watch_group(process.pid)
        status = process.wait()
    except BaseException:
        # SIGTERM lets make delete a half-written target, which would otherwise look up to date.
        with suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_SECONDS_TO_TIDY_UP)
        process.kill()
        process.wait()
        raise
    # A build that a signal killed counts as interrupted. Any other build keeps its daemons.
    if status >= 0:
        reaper.call_off()
    return status
