"""Files that users have kept from releases 0.1.0 and 0.2.0 must still work.

Never regenerate the fixtures. Those releases wrote the vectors (the same in both), the timings and
the plain lists of known failures. The list of globs and the configurations were written separately,
and those releases accept them. The stored reports are opened by test_reports_json.py and
test_replacing.py.
"""

import json
import shutil
from pathlib import Path

import pytest

from conformance.cases.registry import all_cases
from conformance.cli.rewriting import ListRewriter
from conformance.config.file import load_config
from conformance.config.known_failures import read_globs
from conformance.config.settings import Settings
from conformance.model.results import CaseResult
from tests.command import run_command

FIXTURES = Path(__file__).parent / "fixtures"
LISTED = "info.worker-world-size/worker/5"
UNLISTED = "info.rank/worker/1"
# This adapter passes no case, so an outcome shows only whether the case is listed.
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
    """Make a user's folder, laid out as the stored configuration expects."""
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
    # The JSON report does not hold the timeout.
    assert "17.5" in finished.output


def test_the_other_forms_in_a_stored_configuration_take_effect(project):
    finished = run_command(project, "run", "other-forms", "--strict", "--case", LISTED)
    assert (finished.status, finished.outcomes) == (1, {LISTED: "unsupported"})
    assert (project / "built.sh").read_text() == ADAPTER


def test_the_keys_of_the_second_release_are_read(project):
    shutil.copy(FIXTURES / "config-0.2.0.toml", project / "tcpreduce.toml")
    by_class, checkout = load_config(project / "tcpreduce.toml").implementations.values()
    assert (by_class.python, by_class.reuse) == ("tcpreduce:TcpTransport", True)
    assert (checkout.rust_source, checkout.known_failures) == (
        str(project / "port"),
        "builtin:rust",
    )


@pytest.mark.parametrize(
    "stored", sorted(FIXTURES.glob("known-failures-*")), ids=lambda path: path.name
)
def test_a_stored_list_is_rewritten_with_every_line_that_holds(tmp_path, stored):
    path = Path(shutil.copy(stored, tmp_path))
    settings = Settings(known_failures=read_globs(str(path), all_cases()))
    results = [
        CaseResult(case, "fail" if settings.is_known_failure(case) else "pass")
        for case in all_cases()
    ]
    ListRewriter(path, settings, None, is_named=True).write(results)
    assert path.read_text() == "# Known failures of: run reference\n" + stored.read_text()


@pytest.mark.parametrize(
    ("name", "listed"),
    [
        ("known-failures-0.1.0.txt", [LISTED]),
        ("known-failures-0.2.0.txt", [LISTED, "info.worker-world-size/worker/300"]),
        (
            "known-failures-0.1.0-globs.txt",
            [LISTED, "info.rank/worker/258", "info.world-size/worker/2"],
        ),
    ],
)
def test_a_stored_list_excuses_the_same_cases(project, name, listed):
    flags = [
        "--known-failures",
        FIXTURES / name,
        *(f"--case={case}" for case in [*listed, UNLISTED]),
    ]
    finished = run_command(project, "run", *flags, "--", "sh", "adapter.sh")
    assert finished.outcomes == dict.fromkeys(listed, "known-failure") | {UNLISTED: "unsupported"}


def test_the_timings_keep_every_stored_key(tmp_path):
    flags = ["--ranks=2", "--sizes=16", "--turns=2", "--turn-seconds=0.001", "--json=bench.json"]
    assert run_command(tmp_path, "bench", "reference", *flags).status == 0
    current = load(tmp_path / "bench.json")
    for release in ("0.1.0", "0.2.0"):
        stored = load(FIXTURES / f"bench-{release}.json")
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
