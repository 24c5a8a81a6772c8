import pytest

from conformance.implementations.builtin import RECIPES
from tests.command import run_command
from tests.support import require_program


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["go", "c", "node", "java"])
def test_the_port_passes_every_rule(tmp_path, name):
    require_program(RECIPES[name].tool)
    finished = run_command(tmp_path, "run", name, "--strict")
    assert (finished.status, finished.report["complete"]) == (0, True), finished.output


@pytest.mark.timeout(900)
def test_the_rust_starter_passes_every_rule(tmp_path):
    """The tutorial tests the Python starter, and the other four are the ports above."""
    require_program("rustc")
    assert run_command(tmp_path, "init", "--language=rust", ".").status == 0
    finished = run_command(tmp_path, "run", "my-port", "--strict")
    assert (finished.status, finished.report["complete"]) == (0, True), finished.output
