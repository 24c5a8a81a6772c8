"""An adapter that cannot start or answer `hello` gets one error, with its cause and a hint."""

import sys

import pytest

from conformance.config.file import from_command
from conformance.model.errors import NoVerdictError
from conformance.runner.preflight import preflight
from tests.command import greeting_then, run_command, script

BROKEN = {
    "exits": ("echo 'no such module' >&2; exit 3", r"(?s)exited with status 3.*no such module"),
    "exits after hello": ("read -r line; echo '@ok 1 brief'", "until its input ends"),
    "is killed": ("kill -SEGV $$", "killed by SIGSEGV"),
    "echoes": ("cat", "no line that starts with @ok"),
    "says nothing": ("cat >/dev/null", "printed nothing"),
    "omits the version": ("while read -r line; do echo @ok; done", "it replied `@ok`"),
    "refuses": ("while read -r line; do echo @error no; done", "it replied `@error no`"),
    "is from the future": (
        "while read -r line; do echo @ok 2 x; done",
        "speaks adapter protocol 2",
    ),
    "replies twice": ("read -r line; printf '@ok 1 x\\n@ok\\n@ok\\n'; cat", "more than once"),
    "ends no line": ("read -r line; printf '@ok 1 x'; cat", "line break"),
}


@pytest.mark.parametrize(("body", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_adapter_gets_its_cause_and_a_hint(tmp_path, body, cause):
    with pytest.raises(NoVerdictError, match=cause) as caught:
        preflight(from_command([str(script(tmp_path, body))]), timeout=0.5)
    assert caught.value.hint


def test_an_adapter_that_never_flushes_is_told_so():
    source = "import sys\nfor line in sys.stdin: print('@ok 1 buffered')"
    with pytest.raises(NoVerdictError, match="flush standard output"):
        preflight(from_command([sys.executable, "-E", "-c", source]), timeout=1)


def test_a_file_that_cannot_be_started_says_why(tmp_path):
    path = tmp_path / "adapter"
    for mode, hint in ((None, "check the path"), (0o644, "chmod"), (0o755, "#! line")):
        if mode:
            path.write_text("echo")
            path.chmod(mode)
        with pytest.raises(NoVerdictError, match=hint):
            preflight(from_command([str(path)]), timeout=1)


def test_a_start_may_take_longer_than_the_timeout(tmp_path):
    slow = script(tmp_path, f"sleep 2; exec {greeting_then(tmp_path, 'echo @ok')}", "slow.sh")
    assert preflight(from_command([str(slow)]), timeout=1.5) == "fake"


def test_the_command_gives_one_message_and_no_verdict(tmp_path):
    finished = run_command(tmp_path, "run", "--", "./missing")
    assert finished.status == 2
    assert [line.split(":")[0] for line in finished.output.splitlines()] == ["error", "hint"]
    assert (finished.report["verdict"], finished.report["cases"]) == ("error", [])
