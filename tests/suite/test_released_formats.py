"""Files that users have kept from release 0.1.0, checked through the command alone.

Never regenerate the fixtures. The release wrote the vectors, the timings and the plain list of
known failures. It writes neither globs nor a configuration with every key, but accepts these.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.command import run_command

FIXTURES = Path(__file__).parent / "fixtures"
LISTED = "info.worker-world-size/worker/5"
UNLISTED = "info.rank/worker/1"
# It passes no case, so an outcome shows only whether the case is listed.
ADAPTER = """\
echo "adapter $PORT_LOG $LEVEL" >> log
while read -r verb rest; do
    case $verb in
        hello) echo "@ok 1 fake" ;;
        close) echo @ok ;;
        *) echo @unsupported ;;
    esac
done
"""


@pytest.fixture
def project(tmp_path):
    """A user's folder, laid out as the stored configuration expects."""
    shutil.copy(FIXTURES / "config-0.1.0.toml", tmp_path / "tcpreduce.toml")
    shutil.copy(FIXTURES / "known-failures-0.1.0.txt", tmp_path / "known-failures.txt")
    (tmp_path / "adapter.sh").write_text(ADAPTER)
    (tmp_path / "port").mkdir()
    return tmp_path


def load(path):
    return json.loads(path.read_text())


def test_every_key_of_a_stored_configuration_takes_effect(project):
    finished = run_command(project, "run", "my-port", "--strict", "--case", LISTED)
    assert (finished.status, finished.outcomes) == (0, {LISTED: "known-failure"})
    log = (project / "port/log").read_text().splitlines()
    assert set(log) == {"build debug 2", "adapter debug 2"}
    assert "17.5" in finished.output  # the JSON report does not hold the timeout


def test_the_other_forms_in_a_stored_configuration_take_effect(project):
    finished = run_command(project, "run", "other-forms", "--strict", "--case", LISTED)
    assert (finished.status, finished.outcomes) == (1, {LISTED: "unsupported"})
    assert (project / "built.sh").read_text() == ADAPTER


@pytest.mark.parametrize(
    ("name", "listed"),
    [
        ("known-failures-0.1.0.txt", [LISTED]),
        (
            "known-failures-0.1.0-globs.txt",
            [LISTED, "info.rank/worker/258", "info.world-size/worker/2"],
        ),
    ],
)
def test_a_stored_list_excuses_the_same_cases(project, name, listed):
    flags = ["--known-failures", FIXTURES / name, *(f"--case={it}" for it in [*listed, UNLISTED])]
    finished = run_command(project, "run", *flags, "--", "sh", "adapter.sh")
    assert finished.outcomes == dict.fromkeys(listed, "known-failure") | {UNLISTED: "unsupported"}


def test_the_timings_keep_every_stored_key(tmp_path):
    flags = ["--ranks=2", "--sizes=16", "--turns=2", "--turn-seconds=0.001", "--json=bench.json"]
    assert run_command(tmp_path, "bench", "reference", *flags).status == 0
    stored, current = load(FIXTURES / "bench-0.1.0.json"), load(tmp_path / "bench.json")
    assert set(stored) <= set(current)
    assert current["schema"] == stored["schema"]
    (old,), (new,) = stored["results"], current["results"]
    assert {key: type(new.get(key)) for key in old} == {key: type(old[key]) for key in old}
    for key in old.keys() - {"microseconds", "time_us", "algbw", "busbw"}:
        assert new[key] == old[key], key
    assert [type(turn) for turn in new["microseconds"]] == [float, float]


def test_the_vectors_keep_every_stored_key_and_entry(tmp_path):
    assert run_command(tmp_path, "vectors", "vectors.json").status == 0
    stored, current = load(FIXTURES / "vectors-0.1.0.json"), load(tmp_path / "vectors.json")
    assert current["schema"] == stored.pop("schema")
    for kind, entries in stored.items():
        for old in entries:
            # An entry may gain keys, and others may come before it.
            assert any(old.items() <= new.items() for new in current[kind]), (kind, old)
