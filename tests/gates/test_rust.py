"""The unmodified original, from its published crate."""

import pytest

from tests.command import A_MUST, run_command
from tests.support import require_program


@pytest.fixture(autouse=True)
def toolchain():
    require_program("cargo")
    require_program("rustc")


def test_the_original_passes_every_must_case_and_fails_only_as_listed(tmp_path):
    arguments = ["run", "rust", "--strict", "-n4", "--known-failures=builtin:rust"]
    finished = run_command(tmp_path, *arguments)
    assert (finished.status, finished.report["complete"]) == (0, True), finished.output
    assert {case["level"] for case in finished.problems} == {"should"}
    assert "not its distributed.rs" in finished.output


def test_a_strict_run_shows_its_wrong_sums(tmp_path):
    rules = ["--case=join.duplicate-rank", "--case=mismatch.no-stale-round"]
    finished = run_command(tmp_path, "run", "rust", "--strict", *rules)
    assert finished.status == 1
    assert "summed to [101.0]" in finished.output
    assert "returned [2105.0] with no error" in finished.output


def test_a_given_source_is_the_one_that_is_built(tmp_path):
    (tmp_path / "tcp_transport.rs").write_text('compile_error!("this very file");')
    finished = run_command(tmp_path, "run", "rust", "--rust-source=.", "--case", A_MUST)
    assert finished.status == 2
    assert "this very file" in finished.output
