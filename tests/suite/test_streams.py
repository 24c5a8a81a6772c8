"""If standard output cannot be written, the command exits with 2 and at most one line of error."""

import io
import os
import subprocess
from contextlib import redirect_stderr, redirect_stdout

import pytest

from conformance.cli import main
from tests.command import A_MUST, COMMAND, greeting_then, kept_handlers


def status_and_complaint(output, *words):
    with kept_handlers(), redirect_stdout(output), redirect_stderr(io.StringIO()) as errors:
        return main(words), errors.getvalue()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")  # noqa: PTH110
@pytest.mark.parametrize("words", [["--help"], ["vectors"], ["run", "--case", A_MUST]], ids=str)
def test_a_full_disk(words):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        said = "error: cannot write to standard output: No space left on device\n"
        assert status_and_complaint(full, *words) == (2, said)


def test_a_reader_that_leaves_in_mid_run_is_no_failure_of_the_port(tmp_path):
    # Only the case requests `pair`. It fails after the reader has gone, so the run then prints.
    action = "[ $verb = pair ] && until [ -e gone ]; do sleep 0.01; done; echo @error"
    case = "--case=allreduce.loopback-pair/world/sum"
    command = [*COMMAND, "run", case, "--timeout=60", "--", greeting_then(tmp_path, action)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as run:
        assert any(b"1 case;" in line for line in run.stdout)
        run.stdout.close()
        (tmp_path / "gone").touch()
        assert (run.stderr.read(), run.wait()) == (b"", 2)


def test_closed_streams(tmp_path):
    def run(closing):
        command = ["sh", "-c", f'exec "$@" {closing}', "-", *COMMAND, "run", "--case", A_MUST]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    without_output = run(">&-")
    said = "error: standard output is closed; to discard it, add >/dev/null\n"
    assert (without_output.returncode, without_output.stderr) == (2, said)
    assert run("<&- 2>&-").returncode == 0
