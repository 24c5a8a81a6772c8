"""Train a small network with numpy, each rank on its own share of the data.

    TCPREDUCE_ADDR=127.0.0.1:29600 mpirun -n 2 python examples/data_parallel.py
    torchrun --standalone --nproc-per-node 2 examples/data_parallel.py

The shares are equal, so the average of their gradients is the gradient of the whole set, and
any number of ranks trains the same model.
"""

import argparse
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tcpreduce import TcpAllReduceAggregator, TcpTransport

Array: TypeAlias = NDArray[np.float32]
Model: TypeAlias = dict[str, Array]

SAMPLES = 840  # Every world size up to 8 divides this number.
FEATURES = 4
HIDDEN = 16
STEPS = 300
LEARNING_RATE = 0.1


def make_data() -> tuple[Array, Array]:
    inputs = np.random.default_rng(0).standard_normal((SAMPLES, FEATURES), np.float32)
    return inputs, np.sin(inputs[:, :1]) + inputs[:, 1:2] * inputs[:, 2:3] / 2


def make_model() -> Model:
    random = np.random.default_rng(1)  # A fixed seed gives every rank the same initial weights.
    scale = np.float32(0.4)
    return {
        "hidden.weight": random.standard_normal((FEATURES, HIDDEN), np.float32) * scale,
        "hidden.bias": random.standard_normal(HIDDEN, np.float32) * scale,
        "output.weight": random.standard_normal((HIDDEN, 1), np.float32) * scale,
        "output.bias": np.zeros(1, np.float32),
    }


def loss_and_gradients(model: Model, inputs: Array, targets: Array) -> tuple[float, Model]:
    """Return the mean squared error, and its gradient for each parameter."""
    hidden = np.tanh(inputs @ model["hidden.weight"] + model["hidden.bias"])
    error = hidden @ model["output.weight"] + model["output.bias"] - targets
    at_output = 2 * error / len(inputs)
    at_hidden = at_output @ model["output.weight"].T * (1 - hidden**2)
    return float(np.mean(error**2)), {
        "hidden.weight": inputs.T @ at_hidden,
        "hidden.bias": at_hidden.sum(axis=0),
        "output.weight": hidden.T @ at_output,
        "output.bias": at_output.sum(axis=0),
    }


def train(transport: TcpTransport) -> Model:
    if not transport.world_size or SAMPLES % transport.world_size:
        raise SystemExit(f"the number of ranks must divide {SAMPLES}")
    share = slice(transport.rank, None, transport.world_size)
    inputs, targets = make_data()
    model = make_model()
    aggregator = TcpAllReduceAggregator(transport)
    for _ in range(STEPS):
        _, gradients = loss_and_gradients(model, inputs[share], targets[share])
        aggregator.average(gradients)
        for name, gradient in gradients.items():
            model[name] -= LEARNING_RATE * gradient
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network, data-parallel.")
    parser.add_argument("--save", metavar="FILE", help="write the parameters as one .npy array")
    arguments = parser.parse_args()
    with TcpTransport.from_env() as transport:
        model = train(transport)
    if transport.rank == 0:
        before, _ = loss_and_gradients(make_model(), *make_data())
        after, _ = loss_and_gradients(model, *make_data())
        print(f"{transport.world_size} ranks: loss {before:.4f} -> {after:.4f}")
        if arguments.save:
            np.save(arguments.save, np.concatenate([array.ravel() for array in model.values()]))


if __name__ == "__main__":
    main()
