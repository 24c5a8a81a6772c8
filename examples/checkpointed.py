"""Fit a linear model for each of several tasks, and share a checkpoint.

    TCPREDUCE_ADDR=127.0.0.1:29600 mpirun -n 2 python examples/checkpointed.py model.npz
    torchrun --standalone --nproc-per-node 2 examples/checkpointed.py model.npz

Each rank starts from its own random weights, so `broadcast` first gives all of them rank 0's.
A batch trains only one task, so a rank passes zeros as the gradients of the other tasks.
A `barrier` keeps the ranks from reading the checkpoint before rank 0 has written it.
The ranks must share a file system.
"""

import argparse
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tcpreduce import TcpAllReduceAggregator, TcpTransport

Model: TypeAlias = dict[str, NDArray[np.float32]]

TRUE_WEIGHTS = {"height": [1.0, -2.0, 0.5], "width": [3.0, 0.0, -1.0]}
BATCH = 32
STEPS = 200
LEARNING_RATE = 0.1


def batch_gradients(model: Model, random: np.random.Generator) -> Model:
    """Return the gradients of the mean squared error, on a batch of one randomly chosen task."""
    task = str(random.choice(list(model)))
    inputs = random.standard_normal((BATCH, model[task].size), np.float32)
    error = inputs @ (model[task] - np.array(TRUE_WEIGHTS[task], np.float32))
    # Every rank must pass gradients of the same names and shapes, so the other tasks get zeros.
    unused = {name: np.zeros_like(weights) for name, weights in model.items()}
    return unused | {task: (2 * inputs.T @ error / BATCH).astype(np.float32)}


def train(transport: TcpTransport) -> Model:
    random = np.random.default_rng(transport.rank)
    model = {task: random.standard_normal(3, np.float32) for task in TRUE_WEIGHTS}
    aggregator = TcpAllReduceAggregator(transport)
    aggregator.check_layout(model)
    for task in sorted(model):
        transport.broadcast(model[task])
    for _ in range(STEPS):
        gradients = batch_gradients(model, random)
        aggregator.average(gradients)
        for task, gradient in gradients.items():
            model[task] -= LEARNING_RATE * gradient
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Train, save a checkpoint, and read it back.")
    parser.add_argument("checkpoint", type=Path, help="the .npz file that rank 0 writes")
    checkpoint = parser.parse_args().checkpoint
    with TcpTransport.from_env() as transport:
        model = train(transport)
        if transport.rank == 0:
            with checkpoint.open("wb") as file:
                np.savez(file, height=model["height"], width=model["width"])
        transport.barrier()
    with np.load(checkpoint) as saved:
        is_same = all(np.array_equal(saved[task], model[task]) for task in model)
    print(f"rank {transport.rank} {'matches' if is_same else 'differs from'} the checkpoint")


if __name__ == "__main__":
    main()
