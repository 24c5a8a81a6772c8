"""Tests when another background case may start beside the running ones."""

import threading
from types import SimpleNamespace

import pytest

from conformance.runner import overlap
from conformance.system import limits


def peak_of(jobs, most_busy, *, steps_aside, connections=0):
    """Return how many jobs were running when one first had to wait, or `jobs` if none had to.

    A running job ends only when the next job finds no room.
    """
    snapshots, ending = [], threading.Semaphore(0)
    scheduler = overlap.Overlap()
    has_room = scheduler._has_room

    def job(slot):
        if steps_aside:
            slot.step_aside()
        ending.acquire()

    def note_room(*arguments):
        if has_room(*arguments):
            return True
        is_settled = not (steps_aside and scheduler._busy)
        running = set(scheduler._running)
        if is_settled and running not in snapshots:
            snapshots.append(running)
            ending.release()
        return False

    scheduler._has_room = note_room
    for _ in range(jobs):
        scheduler.start(job, most_busy, connections)
    ending.release(jobs)
    scheduler.join()
    return len(snapshots[0]) if snapshots else jobs


def test_busy_cases_do_not_pile_up():
    assert peak_of(6, most_busy=2, steps_aside=False) == 2


def test_waiting_cases_overlap_up_to_a_limit(monkeypatch):
    assert peak_of(6, most_busy=1, steps_aside=True) == 6
    monkeypatch.setattr(overlap, "MOST_AT_ONCE", 4)
    assert peak_of(6, most_busy=1, steps_aside=True) == 4


def test_on_a_crowded_host_cases_run_one_at_a_time():
    assert peak_of(3, most_busy=2, steps_aside=True, connections=limits.descriptor_limit()) == 1


@pytest.mark.parametrize(
    ("running", "starting", "ticks"),
    [(False, False, 1), (False, True, None), (True, False, 8), (True, True, None)],
    ids=["asleep", "asleep as it starts", "polling", "starting"],
)
def test_a_case_steps_aside_once_its_adapters_only_wait(running, starting, ticks):
    released = []
    scheduler = SimpleNamespace(release=released.append, raise_if_cancelled=lambda: None)
    world = SimpleNamespace(
        loop=SimpleNamespace(alarms=[], quiet_seconds=1 / 16),
        pool=SimpleNamespace(is_running=lambda: running, is_starting=lambda: starting),
    )
    overlap.RunningSlot(scheduler).watch(world)

    def has_stepped_aside(tick):
        for alarm in world.loop.alarms:
            alarm()
        return released

    assert next(filter(has_stepped_aside, range(1, 100)), None) == ticks


def test_there_is_no_room_without_descriptors_for_the_next_world():
    assert limits.has_room_for_another_world(connections=0)
    assert not limits.has_room_for_another_world(connections=limits.descriptor_limit())


@pytest.mark.parametrize(("limit", "has_room"), [("max", True), (2**33, True), (2**30, False)])
def test_a_containers_memory_limit_counts(tmp_path, monkeypatch, limit, has_room):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text(f"anon {3 * 2**28}\nfile {2**33}\n")
    monkeypatch.setattr(limits, "_CGROUP", tmp_path)
    assert limits.has_room_for_another_world(connections=0) == has_room
