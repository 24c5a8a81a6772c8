"""Tests the GitHub Action's inputs and outputs, and runs its shell steps as a runner would."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from tests.command import ROOT, mutant_command
from tests.support import require_program

ACTION = yaml.safe_load((ROOT / "action.yml").read_text(encoding="utf-8"))
STEPS = {step["id"]: step for step in ACTION["runs"]["steps"]}
EXPRESSION = re.compile(r"\$\{\{ (\S+) \}\}")
STAR = "allreduce.star/coordinator/size-2"
NARROW = f"--case '{STAR}'"


def mutant(name):
    return shlex.join(mutant_command(name))


@pytest.fixture
def use_action(tmp_path):
    """Return a function that runs the steps after `install`, using these tests' own venv."""
    home = tmp_path / "runner temp"
    (home / "venv").mkdir(parents=True)
    (home / "venv" / "bin").symlink_to(sysconfig.get_path("scripts"))
    output, summary = tmp_path / "output", tmp_path / "summary"
    summary.write_text("earlier\n")

    def run_step(step, context):
        def fill(text):
            return EXPRESSION.sub(lambda found: context[found[1]], text)

        variables = {name: fill(value) for name, value in step["env"].items()}
        variables |= {"GITHUB_OUTPUT": str(output), "GITHUB_STEP_SUMMARY": str(summary)}
        return subprocess.run(
            [
                require_program("bash"),
                "--noprofile",
                "--norc",
                "-eo",
                "pipefail",
                "-c",
                step["run"],
            ],
            cwd=tmp_path / fill(step.get("working-directory", ".")),
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def use(**given):
        inputs = {name: spec.get("default", "") for name, spec in ACTION["inputs"].items()}
        inputs |= {name.replace("_", "-"): value for name, value in given.items()}
        context = {f"inputs.{name}": value for name, value in inputs.items()}
        context["steps.venv.outputs.home"] = str(home)
        judged, published = (run_step(STEPS[name], context) for name in ("judge", "publish"))
        return SimpleNamespace(
            status=judged.returncode or published.returncode,
            log=judged.stdout + published.stdout,
            outputs=dict(line.split("=", 1) for line in output.read_text().splitlines()),
            summary=summary.read_text(encoding="utf-8"),
        )

    return use


def json_report(used):
    return json.loads(Path(used.outputs["json"]).read_text())


def test_only_the_adapter_is_required():
    inputs = ACTION["inputs"]
    assert [name for name in inputs if inputs[name].get("required")] == ["adapter"]
    assert [name for name in inputs if "default" not in inputs[name]] == ["adapter"]


def test_every_input_is_used_and_none_is_pasted_into_a_script():
    used = set(EXPRESSION.findall(json.dumps(STEPS)))
    used_inputs = {expression for expression in used if "inputs." in expression}
    assert used_inputs == {f"inputs.{name}" for name in ACTION["inputs"]}
    assert not [name for name, step in STEPS.items() if "${{" in step.get("run", "")]


def test_the_jobs_python_and_path_stay_as_they_are():
    assert STEPS["python"]["with"]["update-environment"] is False
    assert not re.search("GITHUB_(PATH|ENV)", json.dumps(STEPS))


@pytest.fixture
def moved_python(tmp_path):
    """Build a Python that needs LD_LIBRARY_PATH to start, as setup-python's does in a container."""
    prefix = tmp_path / "tool cache"
    (prefix / "bin").mkdir(parents=True)
    (prefix / "lib").mkdir()
    library = Path(sysconfig.get_path("stdlib"))
    (prefix / "lib" / library.name).symlink_to(library)
    real = json.dumps(os.path.realpath(sys.executable))
    sources = {
        "-shared -fPIC -o lib/libpython0.so": (
            f"#include <unistd.h>\nint start(char **words) {{ return execv({real}, words); }}"
        ),
        "-o bin/python -Llib -lpython0": (
            "int start(char **); int main(int count, char **words) { return start(words); }"
        ),
    }
    for flags, source in sources.items():
        command = [require_program("cc"), "-xc", "-", *flags.split()]
        subprocess.run(command, input=source, text=True, cwd=prefix, check=True)
    assert subprocess.run([prefix / "bin/python", "-V"], capture_output=True).returncode == 127
    return prefix / "bin/python"


@pytest.mark.skipif(sys.platform != "linux", reason="container jobs run on Linux only")
@pytest.mark.parametrize("job_variables", [{}, {"LD_LIBRARY_PATH": "/the job's"}])
def test_python_starts_in_a_container_and_adapters_see_no_change(
    tmp_path, moved_python, job_variables
):
    job = {"PATH": os.environ["PATH"], **job_variables}
    runner = {
        "RUNNER_TEMP": tmp_path,
        "GITHUB_OUTPUT": tmp_path / "output",
        "GITHUB_ACTION_PATH": ROOT,
        "TCPREDUCE_PYTHON": moved_python,
    }
    subprocess.run(["bash", "-ec", STEPS["venv"]["run"]], env=job | runner, check=True)
    venv = Path((tmp_path / "output").read_text().strip().removeprefix("home="), "venv")
    # The suite starts Python workers, which start the adapters.
    worker = "import os, sys; print(sys.prefix, flush=True); os.execvp('env', ['env'])"
    suite = f"import subprocess, sys; subprocess.run([sys.executable, '-I', '-c', {worker!r}])"
    output = subprocess.check_output([venv / "bin/python", "-c", suite], env=job, text=True)
    prefix, *lines = output.splitlines()
    seen = dict(line.split("=", 1) for line in lines)
    assert prefix == str(venv)
    # Any shell sets PWD, SHLVL and _, and Python sets LC_CTYPE.
    assert {key: seen[key] for key in seen.keys() - {"PWD", "SHLVL", "_", "LC_CTYPE"}} == job


def test_outputs_come_from_a_step_that_runs_after_a_failure():
    assert STEPS["publish"]["if"] == "always()"
    assert not any("continue-on-error" in step for step in STEPS.values())
    for name, output in ACTION["outputs"].items():
        assert EXPRESSION.findall(output["value"]) == [f"steps.publish.outputs.{name}"]


@pytest.mark.parametrize(
    ("adapter", "status", "verdict", "words"),
    [
        (mutant("plain"), 0, "pass", "PASS"),
        (mutant("averages"), 1, "fail", "divided by the world size"),
        ("read -r hello; exit 3", 2, "error", "NO VERDICT"),
    ],
    ids=["pass", "fail", "error"],
)
def test_status_outputs_and_summary_follow_the_verdict(use_action, adapter, status, verdict, words):
    used = use_action(adapter=adapter, arguments=NARROW)
    assert used.status == status, used.log
    assert set(used.outputs) == set(ACTION["outputs"])
    assert used.outputs["verdict"] == json_report(used)["verdict"] == verdict
    reports = {Path(used.outputs[name]) for name in ("json", "junit", "markdown", "html")}
    assert reports == set(Path(used.outputs["reports"]).iterdir())
    assert used.summary == "earlier\n" + Path(used.outputs["markdown"]).read_text(encoding="utf-8")
    assert words in used.summary


def test_optional_inputs_reach_the_suite_with_their_spaces(use_action, tmp_path):
    folder = tmp_path / "my port"
    folder.mkdir()
    (folder / "known $failures.txt").write_text(f"{STAR}\n")
    (folder / "start it.sh").write_text(f"exec {mutant('averages')}\n")
    used = use_action(
        adapter="sh 'start it.sh'\n",
        working_directory="my port",
        known_failures="known $failures.txt",
        strict="true",
        arguments=f"{NARROW}\n--seed 7\n",
    )
    assert used.status == 0, used.log
    report = json_report(used)
    assert (report["strict"], report["seed"]) == (True, 7)
    assert {case["outcome"] for case in report["cases"]} == {"known-failure"}


def test_interop_with_pairs_the_adapter_with_others(use_action):
    narrow = "--case 'join.*/pair/command+reference'"
    used = use_action(adapter=mutant("plain"), interop_with="reference", arguments=narrow)
    assert used.status == 0, used.log
    assert json_report(used)["interop"]["implementations"] == ["reference", "command"]


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ({"adapter": " "}, "adapter is empty"),
        ({"strict": "yes"}, "strict must be true or false"),
        ({"arguments": "--case 'sum.*"}, "unclosed quote"),
        ({"arguments": "--seed=$(pwd);*"}, "invalid int value: '$(pwd);*'"),
    ],
)
def test_a_bad_input_is_no_verdict(use_action, inputs, complaint):
    used = use_action(**{"adapter": mutant("plain")} | inputs)
    assert (used.status, used.outputs) == (2, {"verdict": "error"})
    assert complaint in used.log
    assert "NO VERDICT" in used.summary
