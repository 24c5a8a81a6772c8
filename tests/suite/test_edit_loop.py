"""Tests `--lf`, `-s` and `--debug`."""

import re
import subprocess
from dataclasses import replace

import psutil
import pytest

from conformance.cases.registry import all_cases
from conformance.config.file import from_command
from conformance.config.settings import Settings
from conformance.harness.output import AdapterOutput
from conformance.implementations.cache import CACHE_VARIABLE
from conformance.model.results import CaseResult
from conformance.runner.last_failed import LastFailed
from conformance.system.log import Log
from tests.command import A_MUST, A_SHOULD, COMMAND, mutant_command, run_command, script

CASES = {case.id: case for case in all_cases()}
ANOTHER = "frame.empty/worker/send"
SETTINGS = Settings([from_command(["./adapter"])])


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv(CACHE_VARIABLE, str(folder))
    return folder


def record(outcomes, settings=SETTINGS):
    results = [CaseResult(CASES[case_id], outcome) for case_id, outcome in outcomes.items()]
    LastFailed(settings).update(settings, results)


def narrowed(settings=SETTINGS):
    return LastFailed(settings).narrow(settings, print)


def test_a_case_stays_on_record_until_it_passes():
    record({A_MUST: "fail", A_SHOULD: "unsupported", ANOTHER: "known-failure"})
    assert narrowed().case_ids == [A_MUST, A_SHOULD]
    assert narrowed(replace(SETTINGS, case_globs=["info.*"])).case_ids == [A_SHOULD]
    record({A_MUST: "pass"})
    assert narrowed().case_ids == [A_SHOULD]
    record({A_SHOULD: "pass"})
    assert narrowed() == SETTINGS


def test_a_failure_of_reuse_is_rerun_with_the_cases_before_it():
    reusing = Settings([replace(SETTINGS.implementations[0], reuse=True)])
    failure = CaseResult(CASES[A_MUST], "fail", is_only_when_reused=True, needs_reuse=True)
    LastFailed(reusing).update(reusing, [failure])
    assert narrowed(reusing) == reusing
    assert narrowed().case_ids == [A_MUST]


def test_each_implementation_and_folder_has_its_own_record():
    record({A_MUST: "fail"})
    for change in ({"name": "other"}, {"folder": "/elsewhere"}):
        other = Settings([replace(SETTINGS.implementations[0], **change)])
        assert narrowed(other) == other


def test_a_failure_is_rerun_with_the_seed_and_the_depth_that_found_it():
    record({A_MUST: "fail"}, replace(SETTINGS, seed=7, thorough=True))
    assert (narrowed().seed, narrowed().thorough) == (7, True)


@pytest.mark.parametrize("damage", [b"", b"\xff{", b"[1]", b'[{"case": "gone"}]'])
def test_a_damaged_record_leaves_no_case_out(cache, damage):
    record({A_MUST: "fail"})
    (path,) = cache.glob("*/*")
    path.write_bytes(damage)
    assert narrowed() == SETTINGS


def test_a_cache_that_cannot_be_written_is_no_error(cache):
    (cache / "last-failed").touch()
    record({A_MUST: "fail"})
    assert narrowed() == SETTINGS


def test_lf_reruns_a_warning_and_keeps_nothing_in_the_users_folder(tmp_path):
    name = "mutant:worker-says-two"
    assert run_command(tmp_path, "run", name, "--case", A_MUST, "--case", A_SHOULD).status == 0
    again = run_command(tmp_path, "run", name, "--lf")
    assert (again.outcomes, again.report["complete"]) == ({A_SHOULD: "fail"}, False)
    assert list(tmp_path.iterdir()) == []


def test_a_live_log_has_whole_lines_and_no_reply():
    lines = []
    output = AdapterOutput(log := Log())
    log.restart(lines.append)
    output.feed(b"a long line of standard out")
    output.feed_errors(b"caf\xc3")
    output.feed(b"put\r\n@ok 1\n")
    output.feed_errors(b"\xa9\nlast words")
    assert lines == ["a long line of standard output", "café"]
    log.flush()
    assert lines[2:] == ["last words"]


def talkative_adapter(folder, then=""):
    adapter = subprocess.list2cmdline(mutant_command("plain"))
    return script(folder, f"echo '##[error] pid' $$ >&2\n{then}\nexec {adapter}\n")


def test_s_shows_the_log_of_a_passing_case_as_text(tmp_path):
    finished = run_command(
        tmp_path, "run", "-s", "--case", A_MUST, "--", talkative_adapter(tmp_path), command=COMMAND
    )
    assert finished.status == 0
    assert re.search(rf"{A_MUST} rank 1 \| .*error\] pid \d+\n", finished.output)
    assert "##[" not in finished.output


def test_debug_names_the_process_waits_for_enter_and_has_no_deadline(tmp_path):
    # Without --debug, the adapter's start-up would take far longer than this timeout allows.
    flags = ["--debug", "--timeout=0.001", "--case", A_MUST]
    with subprocess.Popen(
        [*COMMAND, "run", *flags, "--", talkative_adapter(tmp_path, "sleep 0.2")],
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as run:
        logged, prompt = run.stderr.readline(), run.stderr.readline()
        pid = int(logged.split()[-1])
        assert f"rank 1 is process {pid} (" in prompt
        assert psutil.Process(pid).net_connections("tcp") == []
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(0.5)
        print(file=run.stdin, flush=True)
        assert run.wait() == 0
    assert not psutil.pid_exists(pid)
