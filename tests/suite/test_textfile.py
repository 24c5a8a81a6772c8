"""Oversized and deeply nested files give a clear error, and no traceback."""

from pathlib import Path

import pytest

from conformance.config.textfile import MOST_BYTES, parse_toml, read_text
from conformance.model.errors import NoVerdictError
from tests.command import refusal_of

HUGE_HEXADECIMAL = "0x" + "f_f" * 5000
EXCESSES = {
    "arrays": ("a = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
    "arrays on lines": ("a = " + "[ # ]\n" * 5000, "nested too deeply"),
    "tables": ("a = " + "{b = " * 5000 + "1" + "}" * 5000, "nested too deeply"),
    "key": ("a." * 30_000 + "a = 1", "more than 200 parts"),
    "quoted heading": ("[" + '"a" . ' * 30_000 + "a]", "more than 200 parts"),
    "quoted key": ('\'=\' . "\\"," . ' * 5000 + "a = 1", "more than 200 parts"),
    "integer": ("a = " + "9" * 5000, "an integer has too many digits"),
    "hexadecimal": (f"a = {HUGE_HEXADECIMAL}", "an integer has too many digits"),
}


@pytest.mark.parametrize(("text", "said"), EXCESSES.values(), ids=EXCESSES)
def test_toml_that_python_cannot_handle_is_refused_in_one_line(text, said):
    with pytest.raises(NoVerdictError, match=rf"\Ac\.toml: .*{said}\Z"):
        parse_toml(text, Path("c.toml"))


@pytest.mark.parametrize("key", ["command", "python", "timeout", "environment.LEVEL"])
@pytest.mark.parametrize(
    "assignment", [f" = {HUGE_HEXADECIMAL}", ".a" * 1100 + " = 1"], ids=["hexadecimal", "dotted"]
)
def test_an_unprintable_value_gives_no_traceback(tmp_path, monkeypatch, key, assignment):
    monkeypatch.chdir(tmp_path)
    command = "" if key in ("command", "python") else 'command = "x"'
    Path("tcpreduce.toml").write_text(f"[implementations.mine]\n{command}\n{key}{assignment}")
    assert refusal_of("run").startswith(f"error: {Path.cwd()}/tcpreduce.toml:")


def test_a_long_class_path_is_not_taken_for_a_dotted_key():
    jars = ":".join(["lib/a-1.2.jar"] * 1000)
    assert parse_toml(f'path = "{jars}"', Path("c.toml")) == {"path": jars}


def test_a_file_may_be_as_large_as_the_limit(tmp_path):
    (tmp_path / "large").write_text("#" * MOST_BYTES)
    assert len(read_text(tmp_path / "large")) == MOST_BYTES


def test_an_endless_file_is_refused():
    with pytest.raises(NoVerdictError, match="/dev/zero: it is larger than the limit of 1 MiB"):
        read_text(Path("/dev/zero"))
