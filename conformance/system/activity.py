"""What an adapter's processes are doing and holding, as far as it shows from outside."""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

# Running or waiting for a core, and waiting for a disk.
_ACTIVE_STATES = (b"R", b"D")
# Between samples that are further apart, the adapters may have done anything.
_LONGEST_SAMPLE = 0.02


class Activity:
    def __init__(self, members: Iterable[psutil.Process]) -> None:
        self.members = list(members)
        self._last_seconds = 0.0 if sys.platform == "linux" else self.processor_seconds()

    def is_running(self) -> bool:
        """Whether any thread has work to do, as opposed to sleeping or waiting for input."""
        if sys.platform == "linux":
            return any(_has_active_thread(member.pid) for member in self.members)
        # macOS reports a sleeping process as running.
        before, self._last_seconds = self._last_seconds, self.processor_seconds()
        return self._last_seconds > before

    def processor_seconds(self) -> float:
        total = 0.0
        for member in self.members:
            with suppress(psutil.Error):
                times = member.cpu_times()
                total += times.user + times.system
        return total

    def holdings(self) -> dict[str, int]:
        descriptors = threads = memory = 0
        for member in self.members:
            with suppress(psutil.Error):
                descriptors += member.num_fds()
                threads += member.num_threads()
                memory += member.memory_info().rss
        return {"descriptors": descriptors, "threads": threads, "memory": memory}

    def roster(self) -> str:
        """Such as "4711 (sh), 4712 (java)"."""
        names = []
        for member in sorted(self.members, key=lambda it: it.pid):
            with suppress(psutil.Error):
                names.append(f"{member.pid} ({member.name()})")
        return ", ".join(names)

    def is_only_a_wrapper(self) -> bool:
        """Whether a process has died, and none of the others has a TCP socket."""
        has_lost_one = False
        for member in self.members:
            try:
                if member.status() == psutil.STATUS_ZOMBIE:
                    has_lost_one = True
                elif member.net_connections("tcp"):
                    return False
            except psutil.NoSuchProcess:
                has_lost_one = True
            except psutil.Error:
                return False
        return has_lost_one


class Idleness:
    """For how long some adapters have slept, to judge by repeated samples."""

    def __init__(self, activities: list[Activity]) -> None:
        self._activities = activities
        self.restart()

    def restart(self) -> None:
        self.slept = 0.0
        self._asleep_since: float | None = None
        self._computed_before: float | None = None

    def sample(self) -> None:
        now = time.monotonic()
        if any(activity.is_running() for activity in self._activities):
            self._asleep_since = None
            return
        # Threads are looked at one by one, so one sample can miss work that is being handed over.
        if self._asleep_since is not None:
            self.slept += min(now - self._asleep_since, _LONGEST_SAMPLE)
        self._asleep_since = now

    def has_computed(self, seconds: float) -> bool:
        """Counted from the first time that this is asked while they run."""
        if self._asleep_since is not None:
            return False
        computed = sum(activity.processor_seconds() for activity in self._activities)
        if self._computed_before is None:
            self._computed_before = computed
        return computed - self._computed_before > seconds


def _has_active_thread(pid: int) -> bool:
    # psutil gives the state of the main thread only.
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208 - this is a hot path
            if _state_of(f"/proc/{pid}/task/{thread}/stat") in _ACTIVE_STATES:
                return True
    return False


def _state_of(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 512).rpartition(b") ")[2][:1]
        finally:
            os.close(descriptor)
    except OSError:
        return b""
