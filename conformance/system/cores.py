"""How many processes are worth running at once."""

import os
import sys

_MOST = 8


def useful_workers() -> int:
    """One more than the cores that we may use, since a case that waits needs none."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores + 1, _MOST)
