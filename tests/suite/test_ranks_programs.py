"""Tests of ranks whose caller is a separate program: a script, or pytest with its plugins."""

import os
import signal
import subprocess
import sys
import textwrap

import coverage
import psutil
import pytest

from tests.command import A_MUST
from tests.suite.test_cleanup import wait_for
from tests.suite.test_ranks import is_running


def write(path, source):
    path.write_text(textwrap.dedent(source).lstrip())


def plain_environment():
    """Return the environment without pytest's variables, the hash seed or the coverage settings.

    This project's coverage settings would measure the ranks by another route than the one tested.
    """
    ours = "COV", "PYTEST", "PYTHONHASHSEED"
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}


def python(folder, *arguments):
    finished = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=plain_environment(),
        capture_output=True,
        text=True,
    )
    assert (finished.returncode, finished.stderr) == (0, ""), finished.stdout
    return finished.stdout


def test_a_plain_script_is_measured_and_keeps_its_multiprocessing(tmp_path):
    write(
        tmp_path / "library.py",
        """
        def role(rank):
            if rank == 0:
                return "coordinator"
            if rank == 1:
                return WORKER
            return "never"
        WORKER = str(__import__("os").getpid())
        """,
    )
    write(
        tmp_path / "script.py",
        """
        import dataclasses, multiprocessing, os, random
        random.seed(1)
        from conformance.testing import run_ranks

        @dataclasses.dataclass
        class Answer:
            role: str

        def answer(transport):
            from library import role
            print("hello", random.random() == random.Random(1).random())
            return Answer(role(transport.rank))

        def has_our_preloads():
            raise SystemExit("tcpreduce" in __import__("sys").modules)

        if __name__ == "__main__":
            import library
            library.WORKER = "worker"
            os.chdir("/")
            assert run_ranks(answer, 2) == [Answer("coordinator"), Answer("worker")]
            multiprocessing.set_start_method("forkserver")
            child = multiprocessing.Process(target=has_our_preloads)
            child.start()
            child.join()
            assert child.exitcode == 0
        """,
    )
    output = python(tmp_path, "-m", "coverage", "run", "--branch", "--source=.", "script.py")
    assert sorted(output.splitlines()) == ["[rank 0] hello True", "[rank 1] hello True"]
    data = coverage.CoverageData(str(tmp_path / ".coverage"))
    data.read()
    assert sorted(data.lines(str(tmp_path / "library.py"))) == [1, 2, 3, 4, 5, 7]
    assert {(2, 3), (2, 4)} <= set(data.arcs(str(tmp_path / "library.py")))
    assert 12 in data.lines(str(tmp_path / "script.py"))
    data.close()


def test_ranks_share_an_xdist_worker_with_the_conformance_cases(tmp_path):
    write(
        tmp_path / "test_mine.py",
        """
        import pytest

        @pytest.mark.ranks(2)
        def test_passes(transport):
            transport.barrier()

        @pytest.mark.ranks(2)
        @pytest.mark.xfail(raises=KeyError, strict=True)
        def test_fails(transport):
            {}.popitem()

        @pytest.mark.ranks(2)
        @pytest.mark.xfail(strict=True)
        def test_world(world):
            pass
        """,
    )
    output = python(
        *(tmp_path, "-m", "pytest", "-p", "conformance.plugin", "-n1", "-Werror", "--xfail-tb"),
        *(tmp_path, "--pyargs", "conformance.cases.test_frame", f"--tcpreduce-case={A_MUST}"),
    )
    assert "2 passed, 2 xfailed" in output
    assert "of 2 failed: KeyError" in output
    assert "fixture 'world' cannot cross" in output


def test_plain_pytest_runs_ranks_under_what_conftest_did(tmp_path):
    write(
        tmp_path / "trainer.py",
        """
        import os, wandb
        FOLDER, RUN, OPTIONS, PLUGINS = "real", os.getpid(), {"steps": 100}, []
        LOG = None
        PLACES = {name: place for place, name in enumerate(set("abcdefghijklmnopqrstuvwxyz"))}
        """,
    )
    write(tmp_path / "extra.py", "import trainer; trainer.PLUGINS.append('extra')")
    write(
        tmp_path / "job.py",
        """
        import os, pathlib, trainer
        for name in (trainer.OPTIONS.get("out"), trainer.LOG, os.environ.get("OUT")):
            pathlib.Path(__file__).with_name(name or "real").touch()
        pathlib.Path("written here").touch()
        """,
    )
    write(tmp_path / "test_other.py", "import numpy; numpy.random.seed(0)")
    write(
        tmp_path / "conftest.py",
        """
        import json, multiprocessing, random, sys, time
        from unittest import mock
        sys.modules["wandb"] = mock.Mock(version=7)
        import extra, trainer
        trainer.FOLDER, trainer.RUN = "fake", "one run"
        time.sleep = lambda seconds: "not slept"
        multiprocessing.cpu_count = lambda: -1
        random.seed(1)
        mock.patch("shutil.copy").start()

        def pytest_configure():
            trainer.OPTIONS["steps"] = 1
            sys._is_under_test = json.decoder.NaN = True
        """,
    )
    if sys.version_info >= (3, 12):
        with (tmp_path / "conftest.py").open("a") as conftest:
            conftest.write("type Steps = int\n")
    write(
        tmp_path / "test_mine.py",
        """
        import json, multiprocessing, pathlib, random, sys, time, numpy as np, pytest, trainer
        import shutil
        pathlib.Path(trainer.FOLDER).touch()
        shutil.copy(__file__, "real")

        @pytest.fixture
        def job(tmp_path):
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(tmp_path)
                patch.setenv("OUT", "fake")
                patch.setitem(trainer.OPTIONS, "out", "fake")
                trainer.LOG = "fake"
                import job
                trainer.LOG = None
            return job

        def differs(transport, number):
            data = np.float32([number])
            transport.allreduce_sum(data)
            return data[0] != 2 * np.float32(number)

        @pytest.mark.ranks(2)
        def test_set_up(transport, job):
            assert trainer.LOG is job.os.environ.get("OUT") is None
            assert (trainer.FOLDER, trainer.RUN, trainer.wandb.version) == ("fake", "one run", 7)
            assert (trainer.OPTIONS, trainer.PLUGINS) == ({"steps": 1}, ["extra"])
            assert time.sleep(60) == "not slept"
            assert sys._is_under_test is json.decoder.NaN is True
            assert multiprocessing.cpu_count() == -1
            assert random.random() == random.Random(1).random()
            assert differs(transport, np.random.random())
            assert list(trainer.PLACES.values()) == list(range(26))
            assert differs(transport, random.Random("".join(trainer.PLACES)).random())
        """,
    )
    assert "1 passed" in python(tmp_path, "-m", "pytest", "-Werror")
    assert not (tmp_path / "real").exists()
    assert not (tmp_path / "written here").exists()


def test_a_session_without_ranks_loads_nothing_and_keeps_its_own_names(tmp_path):
    write(tmp_path / "conformance.py", "IS_MINE = True")
    write(
        tmp_path / "test_mine.py",
        """
        import sys, pytest, conformance

        @pytest.fixture
        def transport():
            return "mine"

        def test_plain(transport, request):
            assert conformance.IS_MINE and transport == "mine"
            assert not {"numpy", "tcpreduce"} & sys.modules.keys()
            with pytest.raises(pytest.FixtureLookupError):
                request.getfixturevalue("world")

        @pytest.mark.ranks(2)
        @pytest.mark.xfail(strict=True)
        def test_marked():
            pass
        """,
    )
    output = python(tmp_path, "-m", "pytest", "-Werror", "--xfail-tb")
    assert "1 passed, 1 xfailed" in output
    assert "conformance.py hides" in output


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_no_process_outlives_a_parent_that_is_interrupted_or_killed(tmp_path, ending):
    write(
        tmp_path / "script.py",
        """
        import signal, subprocess
        from conformance.testing import run_ranks

        def hang(transport):
            child = subprocess.Popen(["sleep", "300"], start_new_session=True)
            transport.barrier()
            print("hanging")
            child.wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        run_ranks(hang, 2, timeout=60)
        """,
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command, environment = [sys.executable, "script.py"], plain_environment()
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes) as parent:
        try:
            assert parent.stdout.readline().endswith("hanging\n")
            family = psutil.Process(parent.pid).children(recursive=True)
            names = [member.name() for member in family]
        finally:
            parent.send_signal(ending)
        _, errors = parent.communicate(timeout=60)
    assert names.count("sleep") == 2
    assert wait_for(lambda: not any(is_running(member.pid) for member in family))
    if ending == signal.SIGINT:
        assert "--- rank 1 was still running" in errors
        assert "in hang" in errors
