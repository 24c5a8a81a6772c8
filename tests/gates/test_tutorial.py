"""Runs the commands of docs/tutorial.md as a reader would, in order and as they are written."""

import os
import re
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


@dataclass
class Step:
    command: str
    shown: list[str]
    status: int = 0


def steps_of(page):
    """A command must exit with 0, unless `echo $?` follows it and shows another status."""
    steps = []
    for block in re.findall(r"^```console\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, *shown = entry.splitlines()
            if command == "echo $?":
                steps[-1].status = int(*shown)
            else:
                steps.append(Step(command, shown))
    return steps


def steadied(line):
    return re.sub(r"127\.0\.0\.1:\d+", "ADDRESS", line.rstrip())


def is_shown(output, shown):
    """`...` alone stands for any lines, and within a line for any text."""
    pattern = "".join(
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in map(steadied, shown)
    )
    return re.fullmatch(pattern, "".join(f"{steadied(line)}\n" for line in output.splitlines()))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("flags", ["", " --reuse"], ids=["as-written", "reusing"])
def test_every_command_does_what_the_page_shows(tmp_path, flags):
    """`flags` go to the page's one whole run, most of whose time is spent starting Python."""
    page = TUTORIAL.read_text(encoding="utf-8")
    steps = steps_of(page)
    assert steps
    assert set(re.findall(r"^```(.+)", page, re.MULTILINE)) == {"console"}
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path}
    environment.pop("FORCE_COLOR", None)
    folder = tmp_path
    for step in steps:
        is_whole_run = "--write-known-failures" in step.command
        finished = subprocess.run(
            step.command + flags if is_whole_run else step.command,
            shell=True,
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        seen = f"$ {step.command}\n{finished.stdout}"
        assert finished.returncode == step.status, seen
        assert is_shown(finished.stdout, step.shown), seen
        if step.command.startswith("cd "):
            folder /= step.command.removeprefix("cd ")
