"""Tests of `@pytest.mark.ranks`.

The inner pytest sessions run in this process, so that they share its keeper and fork servers.
"""

import importlib
import re

import pytest

from tests.command import ROOT

pytest_plugins = ["pytester"]
# pytester unloads the modules that an inner session imports, and each session would then start new
# fork servers. Importing these first keeps them loaded.
for name in ("conformance.testing.launch", "hypothesis", "numpy.random"):
    importlib.import_module(name)

PRELUDE = "import os, signal, socket, time, unittest, pytest\nranks = pytest.mark.ranks\n"


@pytest.fixture
def session(pytester, monkeypatch):
    """Return a function that runs test source, and gives each test's outcome and text by name."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *options, path="test_inner", plugins=()):
        pytester.makepyfile(**{path: PRELUDE + re.sub(r"(?m)^ {8}", "", source)})
        recorded = pytester.inline_run(
            "-p", "pytest_tcpreduce", "-Werror", *options, plugins=plugins
        )
        assert not recorded.getfailedcollections()
        results = {}
        for report in recorded.getreports("pytest_runtest_logreport"):
            if report.when == "call" or not report.passed:
                outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
                text = "\n".join(
                    [report.longreprtext, *(content for _, content in report.sections)]
                )
                results[report.head_line] = outcome, text
        return results

    return run


def outcomes(results):
    return {name: outcome for name, (outcome, _) in results.items()}


def test_the_body_runs_in_every_rank_of_every_size(session, pytester):
    results = session("""
        def sign(*words):
            open("-".join(map(str, words)) + ".ran", "x").close()

        @pytest.fixture
        def doubled(request):
            return 2 * request.param

        @pytest.fixture
        def transport():
            return "the user's own"

        @ranks(1, 2)
        @pytest.mark.parametrize("doubled", [3], indirect=True)
        @pytest.mark.parametrize("letter", "ab")
        def test_sizes(transport, tmp_path, letter, doubled):
            (tmp_path / str(transport.rank)).touch()
            transport.barrier()
            sign(letter, doubled, len(os.listdir(tmp_path)), transport.rank)

        @ranks(2)
        class TestClass:
            def setup_method(self):
                self.word = "method"

            def test_method(self, transport):
                sign(self.word, transport.rank)

            @staticmethod
            @ranks(1)
            def test_static():
                sign("static")

        @pytest.mark.parametrize("word", [pytest.param("late", marks=ranks(2))])
        def test_marked_parameter(transport, word):
            sign(word, transport.rank)

        def test_unmarked(transport):
            assert transport == "the user's own"
    """)
    assert [*outcomes(results).values()] == ["passed"] * 8
    assert "TestClass.test_method[2ranks]" in results
    assert {path.stem for path in pytester.path.glob("*.ran")} == {
        *(f"{letter}-6-{place}" for letter in "ab" for place in ("1-0", "2-0", "2-1")),
        *("method-0", "method-1", "static", "late-0", "late-1"),
    }


def test_skip_and_xfail(session):
    results = session("""
        from conformance.testing import RankFailure
        pytestmark = ranks(2)

        def then_wait(transport, action):
            action() if transport.rank else transport.barrier()

        @pytest.mark.skip
        def test_skip_mark(): os._exit(1)

        def test_skip(transport): then_wait(transport, lambda: pytest.skip("no GPU"))

        def test_xfail(transport): then_wait(transport, pytest.xfail)

        @pytest.mark.xfail(raises=KeyError)
        def test_raises(transport): then_wait(transport, {}.popitem)

        @pytest.mark.xfail(raises=pytest.fail.Exception)
        def test_raises_failed(): pytest.fail()

        @pytest.mark.xfail(raises=RankFailure)
        def test_raises_any(): [].pop()

        @pytest.mark.xfail(raises=KeyError)
        def test_raises_another(): [].pop()

        @pytest.mark.xfail(strict=True)
        def test_strict(): pass

        def test_returns(): return False
    """)
    assert {name[5:-8]: outcome for name, outcome in outcomes(results).items()} == {
        **dict.fromkeys(["skip_mark", "skip"], "skipped"),
        **dict.fromkeys(["xfail", "raises", "raises_failed", "raises_any"], "xfailed"),
        **dict.fromkeys(["raises_another", "strict", "returns"], "failed"),
    }
    assert re.search(r"test_inner.py', \d+, 'Skipped: no GPU", results["test_skip[2ranks]"][1])


def test_misuse_fails_the_one_test_and_names_the_cause(session, pytester):
    pytester.makeconftest("""
        import pytest

        @pytest.hookimpl(tryfirst=True)
        def pytest_pyfunc_call(pyfuncitem):
            return pyfuncitem.originalname == "test_taken_over" or None
    """)
    results = session("""
        @pytest.fixture
        def listener():
            with socket.socket() as sock:
                yield sock

        @pytest.fixture
        def model(transport): pass

        @ranks
        def test_bare(): pass
        @ranks([2, 4])
        def test_list(): pass
        @ranks(0)
        def test_zero(): pass
        @ranks(2, timout=1)
        def test_keyword(): pass
        @ranks(2, timeout=-1)
        def test_timeout(): pass
        @ranks(2)
        @ranks(3)
        def test_twice(): pass
        @pytest.mark.parametrize("value", [pytest.param(0, marks=ranks(2, 3))])
        def test_late(value): pass
        @ranks(2)
        @pytest.mark.parametrize("transport", [0])
        def test_clash(transport): pass
        @ranks(2)
        async def test_async(): pass
        @ranks(2)
        class TestOld(unittest.TestCase):
            def test_case(self): pass
        @ranks(2)
        def test_socket(tmp_path, listener): pass
        @ranks(2)
        def test_patch(monkeypatch): pass
        @ranks(2)
        @pytest.mark.parametrize("steps", [(step for step in [])])
        def test_parameter(steps): pass
        @ranks(2)
        def test_fixture(model): pass
        def test_unmarked(transport): pass
        @ranks(2)
        def test_taken_over(): pass
    """)
    expected = {
        "test_bare": "needs a world size",
        "test_list": "must be an integer, got [2, 4]",
        "test_zero": "from 1 to 256, got 0",
        "test_keyword": "got timout",
        "test_timeout": "above 0",
        "test_twice": "marked twice",
        "test_late": "only one size",
        "test_clash": "cannot have a parameter of that name",
        "test_async": "cannot run an async function",
        "TestOld.test_case": "needs a plain test function",
        "test_socket": "fixture 'listener' cannot cross",
        "test_patch": "fixture 'monkeypatch' cannot cross",
        "test_parameter": "parameter 'steps' cannot cross",
        "test_fixture": "A fixture cannot use it",
        "test_unmarked": "a test that is marked",
        "test_taken_over": "did not run in its ranks",
    }
    assert [name.partition("[")[0] for name in results] == list(expected)
    for (outcome, text), message in zip(results.values(), expected.values(), strict=True):
        assert outcome == "failed"
        assert message in text


@pytest.mark.parametrize("mode", ["prepend", "append", "importlib"])
def test_asserts_have_their_detail_in_every_import_mode(session, mode):
    class Explainer:
        def pytest_assertrepr_compare(self, left, right):
            return ["shapes differ", f"by {right.size - left.size}"]

    source = """
        class Shape:
            def __init__(self, size):
                self.size = size

        @ranks(1)
        @pytest.mark.parametrize("shape", [Shape(1)])
        def test_shape(shape):
            hidden = 6 * 7
            assert isinstance(shape, Shape)
            assert shape == Shape(5)
    """
    path = "some-folder/deep/test_inner"
    results = session(source, f"--import-mode={mode}", "-l", path=path, plugins=[Explainer()])
    [(outcome, text)] = results.values()
    assert outcome == "failed"
    assert text.startswith("rank 0 of 1 failed: assert shapes differ\n")
    assert re.search(r"(?s)> +assert shape == Shape\(5\).*E +by 4.*hidden += 42", text)


def test_hypothesis_gives_all_ranks_one_example_and_shrinks(session):
    source = """
        import numpy as np
        from hypothesis import assume, given, settings, strategies as st

        quick = settings(max_examples=3, database=None, derandomize=True)

        class TestClass:
            @ranks(1, 2)
            @quick
            @given(st.integers(0, 1000))
            def test_same(self, transport, number):
                data = np.float32([number])
                transport.allreduce_sum(data)
                assert data[0] == number * transport.world_size

        @ranks(2)
        @settings(quick, max_examples=10)
        @given(number=st.integers(0, 7))
        def test_shrinks(transport, number):
            if transport.rank:
                assume(number != 2)
                assert number < 2
            transport.barrier()

        @ranks(1)
        @quick
        @given(st.data())
        def test_draws(data): pass
    """
    results = session(source, "-p", "_hypothesis_pytestplugin")
    assert [*outcomes(results).values()] == ["passed", "passed", "failed", "failed"]
    shrunk = results["test_shrinks[2ranks]"][1]
    assert shrunk.startswith("rank 1 of 2 failed: assert 3 < 2")
    assert "number=3," in shrunk
    assert "argument 'data' cannot cross" in results["test_draws[1ranks]"][1]


def test_pytest_timeout_shows_the_stacks_by_either_method(session, pytester):
    # This hook disables the thread method's real timer, which could end this process.
    pytester.makeconftest("""
        def pytest_timeout_set_timer(settings):
            return settings.method == "thread" or None
    """)
    source = """
        @ranks(1, timeout=None)
        @pytest.mark.timeout(200, method="signal")
        @pytest.mark.parametrize("pytests_pid", [os.getpid()])
        def test_signal(pytests_pid):
            os.kill(pytests_pid, signal.SIGALRM); time.sleep(300)

        @ranks(1, timeout=None)
        @pytest.mark.timeout(0.3, method="thread")
        def test_thread():
            time.sleep(300)
    """
    by_signal, by_thread = session(source, "-p", "pytest_timeout").values()
    assert (by_signal[0], by_thread[0]) == ("failed", "failed")
    assert re.search(r"(?s)from pytest-timeout.*rank 0 was still.*in test_signal", by_signal[1])
    assert re.match(r"(?s)timed out after .*rank 0 was still running", by_thread[1])


def test_the_manuals_example_passes_and_notices_a_missing_broadcast(session):
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/testing.md").read_text())[1]
    example = re.sub(r"(?m)^", " " * 8, example)
    assert [*outcomes(session(example)).values()] == ["passed"] * 3
    broken = session(example.replace("transport.broadcast(weights)", "pass"), "-k", "in_step")
    assert outcomes(broken) == {"test_the_ranks_stay_in_step": "failed"}
