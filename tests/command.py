"""Helpers that run `tcpreduce-conformance` as a user does, and that write small fake adapters."""

import io
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from conformance.cli import main
from conformance.system.environment import changed_environment

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-P", "-m", "conformance"]
# These are the ids of a quick `must` case and a quick `should` case.
A_MUST = "frame.values-little-endian/worker/send"
A_SHOULD = "info.worker-world-size/worker/5"


@dataclass
class Finished:
    status: int
    output: str
    report: dict | None

    @property
    def outcomes(self):
        return {case["id"]: case["outcome"] for case in self.report["cases"]}

    @property
    def problems(self):
        return [case for case in self.report["cases"] if case["outcome"] != "pass"]


def run_command(folder, *arguments, environment=None, command=None):
    """Run the command in `folder`, and return its status, output and report.

    It runs in this process, which is much quicker, unless `command` or `environment` is given.
    `run`, `interop` and `probe` also write a JSON report, which is read and removed.
    """
    words = [str(argument) for argument in arguments]
    report_path = Path(folder, "the-report.json")
    if words[0] in ("run", "interop", "probe") and "--json" not in words:
        words[1:1] = ["--json", str(report_path)]
    variables = {"PYTHONWARNINGS": "error", **(environment or {})}
    if command or environment:
        finished = subprocess.run(
            [*(command or COMMAND), *words],
            cwd=folder,
            env={**os.environ, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        status, output = finished.returncode, finished.stdout
    else:
        screen = io.StringIO()
        with chdir(folder), changed_environment(variables):
            status, output = _status_of(words, screen, screen), screen.getvalue()
    report = json.loads(report_path.read_text()) if report_path.exists() else None
    report_path.unlink(missing_ok=True)
    assert not re.search(r"Traceback|\wWarning: ", output), output
    return Finished(status, output, report)


def _status_of(words, output, errors):
    with kept_handlers(), redirect_stdout(output), redirect_stderr(errors):
        try:
            return main(words)
        except SystemExit as ending:
            return ending.code


@contextmanager
def kept_handlers():
    """Restore the signal handlers, which the command replaces when it runs in this process."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def refusal_of(*arguments):
    """Return the command's error output. Check that it exits with 2 and changes no file here."""

    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before, errors = contents(), io.StringIO()
    status = _status_of(list(map(str, arguments)), io.StringIO(), errors)
    assert status == 2, errors.getvalue()
    assert "Traceback" not in errors.getvalue()
    assert contents() == before
    return errors.getvalue()


def pytest_session(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def script(folder, body, name="adapter.sh"):
    path = Path(folder, name)
    path.write_text("#!/bin/sh\n" + textwrap.dedent(body))
    path.chmod(0o755)
    return path


def greeting_then(folder, action):
    """Write an adapter that answers `hello` and `close`, and runs `action` for other requests."""
    return script(
        folder,
        f"""
        while read -r verb rest; do
            case $verb in
                hello) echo "@ok 1 fake" ;;
                close) echo @ok ;;
                *) {action} ;;
            esac
        done
        """,
    )


def mutant_command(name):
    return [sys.executable, "-m", "conformance.implementations.mutants.adapter", name]
