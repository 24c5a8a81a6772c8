"""The suite explains an adapter's misplaced replies, and tolerates slow ones."""

import sys

import pytest

from tests.command import A_MUST, greeting_then, run_command, script

MISTAKES = {
    "glued": (
        "printf 'joining... '; echo @ok",
        "the adapter's reply did not start its line: other output is in front of it",
    ),
    "marked": (
        r"printf '\357\273\277@ok\n'",
        "the adapter prints a byte-order mark before its reply",
    ),
    "unfinished": (
        "printf @ok",
        "the adapter's reply is not finished with a line break and flushed",
    ),
    "stderr": (
        "echo @error no >&2",
        "likely: the adapter replies on standard error instead of standard output",
    ),
    "flood": ("yes log", "the adapter floods its log instead of replying"),
    "endless log": ("yes | tr -d '\\n'", "the adapter writes an endless line instead of a reply"),
    "endless reply": ("printf '@ok '; cat /dev/zero", "the adapter's reply never ends"),
    "twice": ("yes @ok", "the adapter replies more than once to a request"),
}
# This relay forwards each long reply in pieces, so slowly that it takes several timeouts.
SLOW_RELAY = """
import sys, time
for line in sys.stdin.buffer:
    for start in range(0, len(line), 2**18):
        sys.stdout.buffer.write(line[start : start + 2**18])
        sys.stdout.buffer.flush()
        time.sleep(0.05 * (len(line) > 2**18))
"""


@pytest.mark.parametrize(("action", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_a_reply_that_goes_astray_is_explained(tmp_path, action, cause):
    timeout = "--timeout=30" if "never ends" in cause else "--timeout=0.7"
    adapter = greeting_then(tmp_path, action)
    finished = run_command(tmp_path, "run", timeout, "--case", A_MUST, "--", adapter)
    assert (finished.status, finished.problems[0]["diagnosis"]) == (1, cause)


@pytest.mark.parametrize("mark", [r"\357\273\277", r"\377\376"], ids=["utf-8", "utf-16"])
def test_a_byte_order_mark_before_the_greeting_is_named(tmp_path, mark):
    adapter = script(tmp_path, f"printf '{mark}'; exec {greeting_then(tmp_path, 'true')}", "bom.sh")
    finished = run_command(tmp_path, "run", "--timeout=0.5", "--", adapter)
    assert finished.status == 2
    assert "prints a byte-order mark" in finished.output


def test_a_long_reply_that_comes_slowly_but_steadily_is_no_hang(tmp_path):
    (tmp_path / "relay.py").write_text(SLOW_RELAY)
    python = f"'{sys.executable}'"
    adapter = script(
        tmp_path, f"{python} -m conformance.implementations.reference | {python} relay.py"
    )
    case = "range.frame-size/worker/largest-recv"
    finished = run_command(tmp_path, "run", "--timeout=1", "--case", case, "--", adapter)
    assert finished.outcomes == {case: "pass"}
