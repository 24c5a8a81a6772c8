"""Chooses how many processes to run at once."""

import os
import sys

_MOST_WORKERS = 8


def useful_workers() -> int:
    """Return one more than the usable cores, up to a limit, since a waiting case needs no core."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores + 1, _MOST_WORKERS)
