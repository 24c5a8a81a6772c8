"""An example of a user's module, with each kind of state that a test may patch."""

import abc
import contextvars
import dataclasses
import functools
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np


@dataclasses.dataclass
class TrainingConfig:
    rate: float = 0.1
    lock: object = dataclasses.field(default_factory=threading.Lock)


@dataclasses.dataclass(frozen=True, slots=True)
class LayerShape:
    width: int = 1


class Perceptron:
    layers = 1

    def fit(self):
        return "real"


class Dataset(abc.ABC):
    @abc.abstractmethod
    def load(self): ...


FOLDER = Path("checkpoints")
CONFIG, MODEL = TrainingConfig(), Perceptron()
FIRST_CONFIG = CONFIG
SHAPE = DEFAULT_SHAPE = LayerShape()
OPTIONS = {"optimizer": {"name": "sgd"}, "resume": True}
SAVED = []
SHUFFLER = random.Random()
NOISE = np.random.default_rng()
MASK = np.zeros(2)
STEP = contextvars.ContextVar("step", default=0)
PID = OWNER = os.getpid()
_pool = _name = None


def save(name="model"):
    SAVED.append(name)
    return "real"


save.format = "npy"


def pool():
    global _pool
    if _pool is None:
        _pool = ThreadPoolExecutor(1)
    return _pool


@functools.cache
def config_for(name):
    return TrainingConfig()


def worker_name():
    global _name
    if _name is None:
        _name = f"worker {os.getpid()}"
    return _name


@functools.cache
def settings():
    return TrainingConfig()
