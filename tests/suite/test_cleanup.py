"""No process outlives a run, however the run ends."""

import json
import os
import signal
import subprocess
import time
import uuid
from contextlib import suppress
from itertools import product

import psutil
import pytest

from conformance.reports import json_report
from tests.command import A_MUST, COMMAND, greeting_then, run_command
from tests.suite.fixtures.report_runs import result, run_of

FROM_A_TERMINAL = (signal.SIGINT, signal.SIGHUP)
TAG = "TCPREDUCE_TEST_TAG"
# This starts one child in the process group, one outside it and one with a cleared environment, and
# then hangs.
UNRULY = (
    "sleep 300 & "
    "python3 -c 'import os, time; os.setsid(); time.sleep(300)' </dev/null >/dev/null 2>&1 & "
    f"env -i {TAG}=${TAG} sleep 300 & "
    "touch hanging; sleep 300"
)


@pytest.fixture
def tag():
    """A value that marks every descendant of a run. Marked processes are killed after the test."""
    value = uuid.uuid4().hex
    yield value
    for process in tagged(value):
        process.kill()


def tagged(tag):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(TAG) == tag:
                found.append(process)
    return found


def wait_for(condition):
    deadline = time.monotonic() + 60
    # The condition is not checked again once it holds, since it may hold only for a moment.
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return holds


def start(folder, tag, *arguments):
    def restore_signals():
        for number in FROM_A_TERMINAL:
            signal.signal(number, signal.SIG_DFL)

    (folder / "tmp").mkdir()
    return subprocess.Popen(
        [*COMMAND, "run", "--timeout=100", "--json=report.json", *arguments],
        cwd=folder,
        env={**os.environ, TAG: tag, "TMPDIR": str(folder / "tmp")},
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=restore_signals,
    )


def test_nothing_is_left_after_a_hang(tmp_path, tag):
    adapter = greeting_then(tmp_path, UNRULY)
    arguments = ["run", "--timeout=1", "--case", A_MUST, "--", adapter]
    assert run_command(tmp_path, *arguments, environment={TAG: tag}).status == 1
    assert (tmp_path / "hanging").exists()
    assert wait_for(lambda: not tagged(tag))


@pytest.mark.parametrize(
    ("ending", "workers"),
    [*product([signal.SIGINT, signal.SIGTERM, signal.SIGKILL], "01"), (signal.SIGHUP, "2")],
    ids=str,
)
def test_nothing_is_left_after_a_signal(tmp_path, tag, ending, workers):
    earlier = json_report.render(run_of(result("pass")))
    (tmp_path / "report.json").write_text(earlier)
    run = start(tmp_path, tag, "-n", workers, "--", greeting_then(tmp_path, UNRULY))
    assert wait_for((tmp_path / "hanging").exists)
    # A terminal signals the whole group. A CI system or the kernel signals one process.
    send_signal = os.killpg if ending in FROM_A_TERMINAL else os.kill
    send_signal(run.pid, ending)
    status = run.wait(60)
    assert wait_for(lambda: not tagged(tag))
    assert list((tmp_path / "tmp").iterdir()) == []
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["verdict"], report["complete"]) == ("error", False)
    if ending != signal.SIGKILL:
        assert (status, report["error"]) == (2, "interrupted")


def test_multiprocessing_ranks_do_not_outlive_a_sigkill(tmp_path, tag):
    run = start(tmp_path, tag, "mutant:ignores-bad-ranks", "--case=join.rank-in-range")

    def listens(process):
        with suppress(psutil.Error):
            return any(connection.status == "LISTEN" for connection in process.net_connections())
        return False

    with run:
        has_listened = wait_for(lambda: any(map(listens, tagged(tag))))
        early_status = run.poll()
        run.kill()
    assert (has_listened, early_status) == (True, None)
    assert wait_for(lambda: not tagged(tag))
