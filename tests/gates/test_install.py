"""Installs the package as users do, and checks that it works outside the checkout."""

import subprocess
import venv

import pytest

from conformance.implementations.starter import STARTERS
from tests.command import A_MUST, ROOT, run_command
from tests.support import require_program


def test_a_wheel_built_from_a_git_url_works_outside_the_checkout(tmp_path):
    require_program("git")
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env/bin"
    subprocess.run([programs / "pip", "install", "-q", f"git+{ROOT.as_uri()}"], check=True)
    command = [programs / "tcpreduce-conformance"]
    reports = ["--html=report.html", "--junit=report.xml", "--markdown=report.md"]
    judging = ["run", "--case", A_MUST, "--known-failures=builtin:rust", *reports]
    assert run_command(tmp_path, *judging, command=command).status == 0
    for language in STARTERS:
        starting = ["init", "--language", language, language]
        assert run_command(tmp_path, *starting, command=command).status == 0
