"""`from_env`, and the training examples that use it."""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tcpreduce import TcpTransport, TransportError, TransportTimeoutError
from tcpreduce.launchers import find_address, find_rank_and_size, may_lack_srun
from tests.support import require_program

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE = str(EXAMPLES / "data_parallel.py")
SLURM = {"SLURM_PROCID": "0", "SLURM_NTASKS": "9"}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, (0, 2)),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}, (2, 3)),
        ({"PMI_RANK": "3", "PMI_SIZE": "4"}, (3, 4)),
        ({"WORLD_SIZE": "2"}, (0, 9)),
    ],
)
def test_a_launcher_inside_a_slurm_job_comes_first(environ, expected):
    assert find_rank_and_size(SLURM | environ) == expected


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"TCPREDUCE_ADDR": "a:1", "MASTER_ADDR": "b", "MASTER_PORT": "2"}, "a:1"),
        ({"MASTER_ADDR": "node0", "MASTER_PORT": "29500"}, "node0:30500"),
        ({"MASTER_ADDR": "::1", "MASTER_PORT": "65000"}, "[::1]:64000"),
    ],
)
def test_the_address_is_ours_or_beside_torchruns(environ, expected):
    assert find_address(environ) == expected


@pytest.mark.parametrize(
    ("find", "environ", "message"),
    [
        (find_rank_and_size, {}, "torchrun, mpirun or srun"),
        (find_rank_and_size, {"RANK": "x", "WORLD_SIZE": "2"}, "RANK must be an integer, got 'x'"),
        (find_address, SLURM, "set TCPREDUCE_ADDR"),
    ],
)
def test_a_missing_or_bad_variable_is_named(find, environ, message):
    with pytest.raises(TransportError, match=message):
        find(environ)


def variables(text):
    return dict(pair.split("=") for pair in text.split())


def open_mpi(rank, size):
    return f" OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={size}"


def srun(rank, size, step=0, job=None):
    settings = f" SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS={size} SLURM_NTASKS={job or size}"
    return f"{settings} SLURM_STEP_ID={step}"


def torchrun(rank, size, local_size=1):
    return f" RANK={rank} WORLD_SIZE={size} LOCAL_WORLD_SIZE={local_size} TORCHELASTIC_RUN_ID=none"


ALONE = " RANK=0 WORLD_SIZE=1"
BATCH = " SLURM_PROCID=0 SLURM_NTASKS=4"
INTERACTIVE = srun(0, 1, step=4294967290, job=4)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (ALONE + open_mpi(3, 4), "RANK=0 and WORLD_SIZE=1, but that contradicts .*_SIZE=4"),
        (ALONE + open_mpi(0, 4), "OMPI_COMM_WORLD_SIZE=4"),
        (ALONE + " PMI_RANK=1 PMI_SIZE=2", "PMI_RANK=1 and PMI_SIZE=2"),
        (ALONE + srun(0, 4), "SLURM_STEP_NUM_TASKS=4"),
        (ALONE + srun(0, 4) + " PMI_RANK=0 PMI_SIZE=4", "SLURM_STEP_NUM_TASKS=4"),
        (ALONE + " SLURM_PROCID=3 SLURM_NTASKS=4", "SLURM_NTASKS=4"),
        (ALONE + BATCH + " SLURM_STEP_ID=0", "SLURM_NTASKS=4"),
        ("RANK=0 WORLD_SIZE=4 PMI_RANK=3 PMI_SIZE=4", "PMI_RANK=3"),
        ("RANK=0 WORLD_SIZE=4" + srun(3, 4), "SLURM_PROCID=3"),
        ("RANK=1 WORLD_SIZE=2" + open_mpi(1, 4), "OMPI_COMM_WORLD_SIZE=4"),
        ("RANK=3 SLURM_PROCID=0 SLURM_NTASKS=1", "RANK=3"),
        ("WORLD_SIZE=4" + open_mpi(0, 1), "contradicts WORLD_SIZE=4"),
        ("PMI_RANK=0 PMI_SIZE=1" + srun(2, 4), "SLURM_PROCID=2"),
        (open_mpi(0, 1) + srun(2, 4), "SLURM_PROCID=2"),
        (open_mpi(0, 1) + " PMI_RANK=1 PMI_SIZE=2", "PMI_SIZE=2"),
        (torchrun(0, 1, local_size=4), "LOCAL_WORLD_SIZE=4"),
        (INTERACTIVE, "only this process, in a job of SLURM_NTASKS=4; start it with srun"),
        (BATCH + " SLURM_STEP_ID=4294967290", "start it with srun"),
    ],
)
def test_variables_that_cannot_all_be_right_are_refused(monkeypatch, settings, named):
    monkeypatch.setattr(os, "environ", variables(settings))
    with pytest.raises(TransportError, match=named):
        TcpTransport.from_env()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (srun(0, 4), (0, 4)),
        (srun(0, 1), (0, 1)),
        (srun(1, 2, job=4), (1, 2)),  # srun was given --preserve-env.
        (BATCH + " SLURM_STEP_ID=0", (0, 4)),
        ("SLURM_PROCID=0 SLURM_NTASKS=1", (0, 1)),
        ("PMI_RANK=2 PMI_SIZE=4" + srun(2, 4), (2, 4)),
        ("RANK=2 WORLD_SIZE=4" + srun(2, 4), (2, 4)),
        ("RANK=9 WORLD_SIZE=16" + srun(1, 2), (9, 16)),
        (torchrun(9, 16, 8) + srun(1, 2), (9, 16)),
        (torchrun(0, 2) + srun(1, 2), (0, 2)),  # torchrun puts the machines in its own order.
        (torchrun(0, 1) + srun(3, 4), (0, 1)),
        (torchrun(0, 1) + open_mpi(3, 4), (0, 1)),
        (torchrun(1, 2, 2) + BATCH, (1, 2)),
        (open_mpi(3, 4) + BATCH, (3, 4)),
        (open_mpi(1, 2) + BATCH, (1, 2)),
        (open_mpi(0, 1) + BATCH, (0, 1)),
        (open_mpi(1, 2) + INTERACTIVE, (1, 2)),
        (open_mpi(1, 2) + srun(2, 3), (1, 2)),  # The step is that of mpirun's helpers.
        # mpirun was started inside `srun --pty bash`.
        (open_mpi(1, 2) + srun(0, 4) + " PMI_RANK=0 PMI_SIZE=4", (1, 2)),
        (ALONE + BATCH, (0, 1)),
        (ALONE + INTERACTIVE, (0, 1)),
        ("RANK=1 WORLD_SIZE=2 PMI_RANK=none", (1, 2)),
    ],
)
def test_the_usual_nestings_of_launchers_raise_no_doubt(settings, expected):
    assert find_rank_and_size(variables(settings)) == expected
    assert not may_lack_srun(variables(settings))


def test_a_batch_script_without_srun_is_told_before_and_after_its_wait(lab, monkeypatch, caplog):
    settings = f"SLURM_PROCID=0 SLURM_NTASKS=4 TCPREDUCE_ADDR={lab.address}"
    monkeypatch.setattr(os, "environ", variables(settings))
    with pytest.raises(TransportTimeoutError, match=r"rank 3 to join.*SLURM_NTASKS=4.*with srun"):
        TcpTransport.from_env(join_timeout=0.01)
    assert "start it with srun" in caplog.text


def test_a_world_of_one_needs_no_address(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "0", "WORLD_SIZE": "1", "TCPREDUCE_ADDR": ""})
    assert repr(TcpTransport.from_env()) == "<TcpTransport rank=0 world_size=1>"


@pytest.fixture(scope="module")
def trained_alone():
    """The example's parameters after plain gradient descent, with no transport."""
    example = runpy.run_path(EXAMPLE)
    model, data = example["make_model"](), example["make_data"]()
    losses = []
    for _ in range(example["STEPS"]):
        loss, gradients = example["loss_and_gradients"](model, *data)
        losses.append(loss)
        for name in model:
            model[name] -= example["LEARNING_RATE"] * gradients[name]
    assert losses[-1] < losses[0] / 10
    return np.concatenate([array.ravel() for array in model.values()])


def test_the_example_matches_training_in_one_process(lab, tmp_path, trained_alone):
    command = [sys.executable, EXAMPLE, "--save", tmp_path / "model.npy"]
    ranks = [lab.start(*command, RANK=str(rank), WORLD_SIZE="3") for rank in range(3)]
    assert [lab.output_of(rank)[:7] for rank in ranks] == ["3 ranks", "", ""]
    np.testing.assert_allclose(np.load(tmp_path / "model.npy"), trained_alone, atol=1e-4)


def test_the_example_runs_under_mpirun(lab, tmp_path, trained_alone):
    process = lab.start(
        *[require_program("mpirun"), "-n", "2"],
        *[sys.executable, EXAMPLE, "--save", tmp_path / "model.npy"],
        # These are variables and not flags, so that an MPI other than Open MPI ignores them.
        OMPI_ALLOW_RUN_AS_ROOT="1",
        OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
        OMPI_MCA_rmaps_base_oversubscribe="1",
        PRTE_MCA_rmaps_default_mapping_policy=":oversubscribe",
    )
    assert "2 ranks" in lab.output_of(process)
    np.testing.assert_allclose(np.load(tmp_path / "model.npy"), trained_alone, atol=1e-4)


def test_the_second_example_gives_every_rank_the_fitted_weights(lab, tmp_path):
    example, checkpoint = str(EXAMPLES / "checkpointed.py"), tmp_path / "model.npz"
    command = [sys.executable, example, checkpoint]
    ranks = [lab.start(*command, RANK=str(rank), WORLD_SIZE="3") for rank in range(3)]
    for number, rank in enumerate(ranks):
        assert lab.output_of(rank) == f"rank {number} matches the checkpoint"
    with np.load(checkpoint) as saved:
        for task, weights in runpy.run_path(example)["TRUE_WEIGHTS"].items():
            np.testing.assert_allclose(saved[task], weights, atol=1e-3)
