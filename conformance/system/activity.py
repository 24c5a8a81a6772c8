"""Observes from outside whether an adapter's processes are running, and what they hold."""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

# A thread in state R is running or waiting for a core. In state D it is waiting for a disk.
_ACTIVE_STATES = (b"R", b"D")
# A longer gap between samples counts only as this much sleep, since the adapters may have run.
_LONGEST_SAMPLE = 0.02


class Activity:
    """The state and resource use of a set of processes."""

    def __init__(self, members: Iterable[psutil.Process]) -> None:
        self.members = list(members)
        self._last_seconds = 0.0 if sys.platform == "linux" else self.processor_seconds()

    def is_running(self) -> bool:
        """True if any thread has work to do, as opposed to sleeping or waiting for input."""
        if sys.platform == "linux":
            return any(_has_active_thread(member.pid) for member in self.members)
        # macOS reports a sleeping process as running, so compare processor times instead.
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
        """List the processes, as in "4711 (sh), 4712 (java)"."""
        names = []
        for member in sorted(self.members, key=lambda member: member.pid):
            with suppress(psutil.Error):
                names.append(f"{member.pid} ({member.name()})")
        return ", ".join(names)

    def is_only_wrapper_left(self) -> bool:
        """True if a process has died and no survivor has a TCP socket.

        That suggests that the adapter is gone, and that only a wrapper such as a shell is left.
        """
        has_dead_member = False
        for member in self.members:
            try:
                if member.status() == psutil.STATUS_ZOMBIE:
                    has_dead_member = True
                elif member.net_connections("tcp"):
                    return False
            except psutil.NoSuchProcess:
                has_dead_member = True
            except psutil.Error:
                return False
        return has_dead_member


class Idleness:
    """Measures how long some adapters have slept, by sampling their state repeatedly."""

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
        # Threads are read one by one, so a sample can miss work that passes between them. Only the
        # time between two idle samples counts as sleep.
        if self._asleep_since is not None:
            self.slept += min(now - self._asleep_since, _LONGEST_SAMPLE)
        self._asleep_since = now

    def has_computed(self, seconds: float) -> bool:
        """True if the adapters are running, and have used over `seconds` of processor time.

        The time counts from the first call that finds them running.
        """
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
