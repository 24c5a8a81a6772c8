"""The example of a user's tox matrix, run on the Python starter."""

import os
import re
import shutil
import subprocess
import sys

from tests.command import ROOT, run_command
from tests.support import require_program

EXAMPLE = ROOT / "examples/matrix/tox.ini"
PYTHON = f"py{sys.version_info.major}{sys.version_info.minor}"


def test_the_docs_show_the_example():
    assert EXAMPLE.read_text() in (ROOT / "docs/ci.md").read_text(encoding="utf-8")


def test_one_pythons_row_of_the_matrix_passes(tmp_path):
    require_program("cc")
    assert run_command(tmp_path, "init", "--language=python", ".").status == 0
    shutil.copy(EXAMPLE, tmp_path)
    tox = [require_program("tox"), "run", "-f", PYTHON]
    output = subprocess.check_output(
        [*tox, "--", "--case=frame.values-little-endian"],
        cwd=tmp_path,
        env=os.environ | {"TCPREDUCE": str(ROOT)},
        text=True,
    )
    subjects = re.findall(r"^my-port \(.*?\)(?:, (\w+) .*)?$", output, re.MULTILINE)
    assert subjects == ["", "reference", "c"], output
    assert output.count("PASS (incomplete): 4 pass") == 3
