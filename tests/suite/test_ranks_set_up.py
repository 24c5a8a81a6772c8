"""Tests that a test's set-up is in force in its ranks, and that no patch breaks the harness."""

import datetime
import decimal
import functools
import logging
import multiprocessing.util
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time
import types
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import freezegun
import numpy as np
import pytest
import time_machine

from conformance.testing import RankFailure, run_ranks
from tests.command import ROOT
from tests.suite import trainer


@pytest.fixture
def undo():
    with ExitStack() as stack:
        yield stack


def assign(undo, owner, name, value):
    """Make a plain assignment, which neither monkeypatch nor mock records, and undo it later."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def test_monkeypatches_are_in_force_until_they_are_undone(monkeypatch, tmp_path):
    real_save, real_time = trainer.save, time.time

    @functools.wraps(real_save)
    def save():
        return "around " + real_save()

    def look(_):
        return [
            *(trainer.FOLDER, trainer.save(), trainer.OPTIONS, hasattr(trainer, "MASK")),
            *(trainer.MODEL.fit(), trainer.CONFIG.rate, trainer.settings().rate),
            *(time.time() > 1e11, np.pi, Path.home(), getattr(sys.modules.get("gpu"), "count", 0)),
        ]

    gpu = types.ModuleType("gpu")
    gpu.count = 8
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "FOLDER", tmp_path)
        patch.setattr(trainer, "save", save)
        patch.setitem(trainer.OPTIONS["optimizer"], "name", "adam")
        patch.delitem(trainer.OPTIONS, "resume")
        patch.delattr(trainer, "MASK")
        patch.setattr(trainer.Perceptron, "fit", lambda _: "fake")
        patch.setattr(trainer.CONFIG, "rate", 2)
        patch.setattr(trainer.settings(), "rate", 3)
        patch.setattr(time, "time", lambda: real_time() + 1e11)
        patch.setattr(np, "pi", 3)
        patch.setattr(Path, "home", lambda: "nowhere")
        patch.setitem(sys.modules, "gpu", gpu)
        assert run_ranks(look, 1) == [look(None)]
    assert run_ranks(look, 1) == [look(None)]


def test_assignments_and_mutations_are_in_force(undo):
    def look(_):
        return [
            *(trainer.SHAPE.width, trainer.DEFAULT_SHAPE.width, trainer.CONFIG.rate),
            *(trainer.MODEL.layers, trainer.MASK[1], trainer.STEP.get(), trainer.OWNER),
            *(socket.gethostname(), os.getpid() == trainer.PID, trainer.save.format),
        ]

    run_ranks(look, 1)
    assign(undo, trainer, "SHAPE", trainer.LayerShape(2))
    assign(undo, trainer.CONFIG, "rate", 3)
    assign(undo, trainer.Perceptron, "layers", 4)
    assign(undo, trainer, "OWNER", 7)
    assign(undo, trainer.save, "format", "npz")
    assign(undo, socket, "gethostname", lambda: "node")
    undo.callback(trainer.MASK.fill, 0)
    trainer.MASK[1] = 5
    undo.callback(trainer.STEP.reset, trainer.STEP.set(6))
    assert run_ranks(look, 1) == [[2, 1, 3, 4, 5, 6, 7, "node", True, "npz"]]


def test_mocks_cross_and_their_calls_come_back(undo):
    save = undo.enter_context(mock.patch.object(trainer, "save", side_effect=["first"]))
    fit = undo.enter_context(mock.patch.object(trainer.Perceptron, "fit", autospec=True))
    undo.enter_context(mock.patch.dict(trainer.OPTIONS, {"only": 1}, clear=True))
    undo.enter_context(mock.patch("builtins.open", mock.mock_open(read_data="text")))
    fit.return_value = "fake"

    def train(transport, given):
        assert trainer.save(transport.rank) == "first"
        given.assert_called_once_with(transport.rank)
        given.session().close(transport, force=True)
        with open("missing") as file:  # noqa: PTH123
            return trainer.MODEL.fit(), trainer.OPTIONS, file.readline()

    assert run_ranks(train, 2, save) == [("fake", {"only": 1}, "text")] * 2
    assert save.call_args_list == [mock.call(0), mock.call(1)]
    save.session().close.assert_called_with(mock.ANY, force=True)
    assert fit.call_count == 2


def test_a_patch_that_has_the_name_of_what_it_replaces_is_in_force(undo, monkeypatch):
    def patch(name):
        return undo.enter_context(mock.patch.object(trainer, name, autospec=True))

    save, config_for, dataset = patch("save"), patch("config_for"), patch("Dataset")
    save.return_value = config_for.return_value = dataset.return_value = "fake"
    wrapper = functools.wraps(multiprocessing.util.get_temp_dir)(lambda: "fake")
    monkeypatch.setattr(multiprocessing.util, "get_temp_dir", wrapper)

    def look(_):
        folder = multiprocessing.util.get_temp_dir()
        return {trainer.save(), trainer.config_for("test"), trainer.Dataset(), folder}

    assert run_ranks(look, 1) == [{"fake"}]
    save.assert_called_once_with()


def test_a_patch_of_a_replacement_with_a_lock_leaves_the_original_alone(monkeypatch):
    monkeypatch.setattr(trainer, "CONFIG", trainer.TrainingConfig())
    monkeypatch.setattr(trainer.CONFIG, "rate", 2)

    def look(_):
        with trainer.CONFIG.lock:
            return trainer.CONFIG.rate, trainer.FIRST_CONFIG.rate

    assert run_ranks(look, 1) == [(2, 0.1)]


@pytest.mark.ranks(1)
@mock.patch.object(trainer, "save", return_value="fake")
def test_a_patching_decorator(save):
    assert trainer.save() == "fake"
    save.assert_called_once()


def test_the_settings_of_the_process_are_in_force(undo, tmp_path):
    def look(_):
        logging.getLogger("trainer").error("logged")
        return [
            *(np.geterr(), str(np.array([1 / 3])), decimal.Decimal(1) / 3, os.umask(0o027)),
            *(resource.getrlimit(resource.RLIMIT_NOFILE), socket.getdefaulttimeout()),
            signal.getsignal(signal.SIGUSR1)(),
        ]

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[0] - 1, limits[1]))
    undo.enter_context(np.errstate(all="raise"))
    undo.enter_context(np.printoptions(precision=2))
    undo.enter_context(decimal.localcontext(prec=3))
    undo.callback(os.umask, os.umask(0o027))
    undo.callback(socket.setdefaulttimeout, socket.setdefaulttimeout(99))
    undo.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, lambda: "handled"))
    handler = logging.FileHandler(tmp_path / "log")
    undo.callback(handler.close)
    undo.callback(logging.getLogger("trainer").removeHandler, handler)
    logging.getLogger("trainer").addHandler(handler)
    assert run_ranks(look, 1) == [look(None)]
    assert (tmp_path / "log").read_text() == "logged\n" * 2


def draw(_):
    return random.random(), np.random.random(), trainer.SHUFFLER.random(), trainer.NOISE.random()


@pytest.fixture
def seed(request, undo):
    undo.callback(trainer.SHUFFLER.setstate, trainer.SHUFFLER.getstate())
    assign(undo, trainer.NOISE.bit_generator, "state", trainer.NOISE.bit_generator.state)
    if request.param:
        random.seed(1)
        trainer.SHUFFLER.seed(1)
        trainer.NOISE.bit_generator.state = np.random.PCG64(1).state
    if request.param == "seed":
        np.random.seed(1)
    if request.param == "state":
        np.random.set_state(np.random.RandomState(1).get_state())
    draw(None)
    return request.param


@pytest.mark.parametrize("seed", ["seed", "state", None], indirect=True)
def test_ranks_share_a_seed_only_if_this_tests_set_up_chose_it(seed):
    first, second = run_ranks(draw, 2)
    if seed:
        assert first == second == draw(None)
    else:
        assert not {*first} & {*second}


def test_pythonhashseed_is_obeyed(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    assert len({*run_ranks(lambda _: hash("text"), 2)}) == 1


def test_a_patch_that_cannot_cross_is_refused_by_name(monkeypatch, undo):
    sock = undo.enter_context(socket.socket())
    with monkeypatch.context() as patch:
        patch.setitem(trainer.OPTIONS, "sink", sock)
        with pytest.raises(TypeError, match=r"patch of .*trainer.OPTIONS\['sink'\] cannot cross"):
            run_ranks(lambda _: None, 1)
    with (
        mock.patch.object(trainer.config_for("test"), "rate"),
        pytest.raises(TypeError, match=r"TrainingConfig>\.rate"),
    ):
        run_ranks(lambda _: None, 1)

    # No rank could see this object, so its patch does not matter.
    monkeypatch.setattr(trainer.TrainingConfig(), "rate", sock)

    def swallow(_):
        try:
            trainer.FOLDER.close()
        except TypeError:
            return

    assign(undo, trainer, "FOLDER", sock)
    with pytest.raises(RankFailure, match=r"patch of .*trainer.FOLDER cannot cross"):
        run_ranks(swallow, 1)


@pytest.mark.parametrize("is_later", [False, True])
def test_a_cache_that_an_earlier_test_filled_stays_behind(is_later):
    if not is_later:
        assert trainer.worker_name() == f"worker {os.getpid()}"
    else:
        [(name, pid)] = run_ranks(lambda _: (trainer.worker_name(), os.getpid()), 1)
        assert name == f"worker {pid}"


def test_a_cache_that_cannot_cross_is_filled_again(undo):
    assign(undo, trainer, "_pool", None)
    undo.enter_context(trainer.pool()).submit(int).result()
    assert run_ranks(lambda _: trainer.pool().submit(abs, -1).result(), 1) == [1]


@pytest.mark.parametrize(
    "stop",
    [lambda day: freezegun.freeze_time(day), lambda day: time_machine.travel(day, tick=False)],
    ids=["freezegun", "time-machine"],
)
def test_a_stopped_clock_is_in_force_and_the_timeout_still_passes(stop):
    def hang(transport):
        transport.barrier()
        print(datetime.datetime.now().year, time.gmtime().tm_year)
        signal.pause()

    with (
        stop(datetime.datetime(2001, 6, 1, tzinfo=datetime.UTC)),
        pytest.raises(RankFailure, match=r"(?s)timed out after 0.5 s.*2001 2001"),
    ):
        run_ranks(hang, 2, timeout=0.5)


def test_no_patch_disables_the_harness():
    # The patches would also break coverage.py, so they run in a process that it does not measure.
    unmeasured = {
        name: value for name, value in os.environ.items() if not name.startswith("COVERAGE_")
    }
    command = [sys.executable, "-m", "pytest", "tests/programs/under_broken_patches.py"]
    subprocess.run(command, cwd=ROOT, env=unmeasured, check=True)
