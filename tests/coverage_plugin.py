"""Lets adapter processes save their coverage, which the harness's SIGKILL would lose."""

import os
import signal
import time
from contextlib import suppress

import psutil

_SAVING_SECONDS = 2


def coverage_init(registry, options):
    kill_group = os.killpg

    def terminate_first(leader, number):
        if number == signal.SIGKILL:
            with suppress(psutil.Error):
                process, deadline = psutil.Process(leader), time.monotonic() + _SAVING_SECONDS
                process.terminate()
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.002)
        kill_group(leader, number)

    os.killpg = terminate_first
