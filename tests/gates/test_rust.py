"""Runs the suite against the unmodified original, from its published crate."""

import pytest

from tests.command import A_MUST, run_command
from tests.support import require_program

CAUSES = {
    ("join.duplicate-rank", "a duplicate rank is accepted"),
    ("join.strays-ignored", "a stray connection ends the join"),
    ("join.strays-ignored", "a stray connection blocks the join"),
    ("info.worker-world-size", "the transport reports a wrong world size"),
    ("mismatch.no-stale-round", "bytes of a failed round are used in the next one"),
    ("stream.close-over-unread", "a close over unread input resets the connection"),
    ("failure.others-told", "a failed round leaves the other workers waiting"),
    ("failure.noticed-promptly", "the coordinator watches only the worker that it is reading"),
    ("limit.huge-count", "memory is allocated from an unchecked count"),
    ("limit.rank", "a rank beyond 32 bits is not refused"),
    ("limit.world-size", "a world size beyond 32 bits is not refused"),
    ("message.names-the-rank", "errors do not name the rank at fault"),
}


@pytest.fixture(autouse=True)
def toolchain():
    require_program("cargo")
    require_program("rustc")


def test_the_original_passes_every_must_case_and_fails_only_as_listed(tmp_path):
    arguments = ["run", "rust", "--strict", "--known-failures=builtin:rust"]
    finished = run_command(tmp_path, *arguments)
    assert (finished.status, finished.report["complete"]) == (0, True), finished.output
    assert {case["level"] for case in finished.problems} == {"should"}
    # With many faults at once, each rule must still get its own cause.
    failures = [case for case in finished.problems if case["kind"] not in (None, "unsupported")]
    assert {(case["rule"], case["diagnosis"]) for case in failures} == CAUSES
    assert "not its distributed.rs" in finished.output


def test_a_strict_run_shows_its_wrong_sums(tmp_path):
    rules = ["--case=join.duplicate-rank", "--case=mismatch.no-stale-round"]
    finished = run_command(tmp_path, "run", "rust", "--strict", *rules)
    assert finished.status == 1
    assert "summed to [101.0]" in finished.output
    assert "returned [2105.0] with no error" in finished.output


def test_two_published_versions_work_together(tmp_path):
    finished = run_command(tmp_path, "interop", "rust@0.1.11", "rust@0.2.0")
    assert (finished.status, finished.report["complete"]) == (0, True), finished.output
    assert finished.outcomes["allreduce.real-processes/pair/rust@0.2.0+rust@0.1.11"] == "pass"


def test_a_given_source_is_the_one_that_is_built(tmp_path):
    (tmp_path / "tcp_transport.rs").write_text('compile_error!("this very file");')
    finished = run_command(tmp_path, "run", "rust", "--rust-source=.", "--case", A_MUST)
    assert finished.status == 2
    assert "this very file" in finished.output
