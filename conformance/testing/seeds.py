"""Gives the ranks the state of a global random generator, but only if the test seeded it.

Otherwise each rank has its own state: the same random weights in all ranks would hide a missing
broadcast.

A state does not show whether it came from a seed, so this module watches the calls that seed
`random` and `numpy.random`. Each seed is *claimed* by an owner: the session, a fixture or the
current test. The seed counts until that owner ends and is *released*.
"""

import _random
import ast
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy.random

from conformance.testing import startup
from conformance.testing.startup import imported

# A generator counts as seeded if drawing this many bytes does not lead from its old state to its
# new state.
_MOST_DRAWN = 2**20
# The seed that PyTorch chooses for itself is far above this.
_LARGEST_TORCH_SEED = 2**32
_SEEDING_CALLS = {
    **dict.fromkeys(["random.seed", "random.setstate"], "random"),
    **dict.fromkeys(["np.random.set_state", "numpy.random.set_state"], "numpy.random"),
}

# The names of the seeded generators, by owner.
_seeded: dict[object, set[str]] = {}
_unclaimed: set[str] = set()
# The result of `setters` as the test's body began, before Hypothesis could seed anything.
_before_the_body: dict[str, Callable[[], object]] = {}


class _Watcher(_random.Random):
    def seed(self, value: object = None, /) -> None:
        if value is None:
            _unclaimed.discard("random")
        else:
            _unclaimed.add("random")
        super().seed(value)

    def setstate(self, state: Any, /) -> None:
        _unclaimed.add("random")
        super().setstate(state)


class _WatchedRandom(random.Random, _Watcher):  # type: ignore[misc]
    """The class that the global generator is given, so that `_Watcher` sees each seed.

    `random.Random` calls `_Watcher` through `super()`. So this works even for a function that was
    bound earlier, as by `from random import seed`.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return random.Random, (), self.getstate()


def _watch() -> None:
    """Start watching for seeds, and note any seed that was set before this module was imported."""
    vars(random)["_inst"].__class__ = _WatchedRandom
    if _was_seeded_before(random.getstate()):
        _unclaimed.add("random")
    _unclaimed.update(_seeded_by(sys.modules["__main__"]))
    set_state = numpy.random.set_state

    def watched_set_state(state: Any) -> None:
        _unclaimed.add("numpy.random")
        set_state(state)

    numpy.random.set_state = watched_set_state


def _seeded_by(script: object) -> set[str]:
    """Return the generators that a script or a conftest.py seeds at the top level of its source.

    That code may have run before `_watch`.
    """
    return {
        _SEEDING_CALLS[name]
        for statement in startup.statements_in(getattr(script, "__file__", None))
        if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call)
        if (name := ast.unparse(call.func)) in _SEEDING_CALLS
        if not ast.unparse(call).endswith(("seed()", "seed(None)"))
    }


def _was_seeded_before(state: Any) -> bool:
    """True if `random` must have been seeded to get from its state at pytest's start to `state`."""
    first_state = getattr(sys.modules.get("pytest_tcpreduce"), "FIRST_RANDOM_STATE", state)
    if first_state == state:
        return False
    then, now = random.Random(), random.Random()
    then.setstate(first_state)
    now.setstate(state)
    return was_seeded(then, now)


def was_seeded(then: Any, now: Any) -> bool:
    """True if drawing from the generator `then` does not lead to `now`. This may advance both."""
    # `random.Random` has `randbytes`, and numpy's `RandomState` has `seed`.
    if hasattr(now, "randbytes"):
        return now.randbytes(16) not in then.randbytes(_MOST_DRAWN)
    if hasattr(now, "seed"):
        return now.bytes(16) not in then.bytes(_MOST_DRAWN)
    # No draw changes the increment of numpy's default generator.
    states = [getattr(copy, "bit_generator", copy).state["state"] for copy in (then, now)]
    return bool(states[0].get("inc") != states[1].get("inc"))


def begin(session: object, random_state: object, is_numpy_seeded: bool) -> None:
    """Give the session the seeds that the conftest.py files set, but none of a test module's."""
    claim(session)
    is_seeded = {"random": _was_seeded_before(random_state), "numpy.random": is_numpy_seeded}
    _seeded[session] = {name for name in is_seeded if is_seeded[name]}
    for name in [name for name in sys.modules if name.endswith("conftest")]:
        _seeded[session] |= _seeded_by(sys.modules[name])


def claim(owner: object) -> None:
    """Give this owner the seeds that have been set since the last claim."""
    module: Any = numpy.random
    # `numpy.random.seed` removes the generator's seed sequence.
    if module.get_bit_generator().seed_seq is None:
        # Move the state to a new generator, which has a sequence, so the next seed shows too.
        state = module.get_state(legacy=False)
        module.set_bit_generator(type(module.get_bit_generator())())
        module.set_state(state)
        _unclaimed.add("numpy.random")
    _seeded.setdefault(owner, set()).update(_unclaimed)
    _unclaimed.clear()


def release(owner: object) -> None:
    _seeded.pop(owner, None)


def note_start_of_body() -> None:
    _before_the_body.clear()
    _before_the_body.update(setters())


def setters() -> dict[str, Callable[[], object]]:
    """Return, for each seeded generator, a function that gives a rank the generator's state."""
    claim("test")
    by_name = {}
    hypothesis = imported("hypothesis")
    is_example = hypothesis and hypothesis.currently_in_test_context()
    for name in sorted(set[str]().union(*_seeded.values())):
        module = sys.modules[name]
        # Hypothesis seeds each example with 0, which is not the test's own choice.
        if is_example and _has_seed_zero(module):
            if name in _before_the_body:
                by_name[name] = _before_the_body[name]
        else:
            state = random.getstate() if module is random else module.get_state(legacy=False)
            by_name[name] = partial(_set_state, name, state)
    torch = imported("torch")
    if torch and torch.initial_seed() < _LARGEST_TORCH_SEED:
        by_name["torch"] = partial(_set_state, "torch", torch.get_rng_state())
    return by_name


def reseed() -> None:
    """Give a new rank its own random state. Python itself reseeds `random` after a fork."""
    numpy.random.seed()
    if torch := imported("torch"):
        torch.default_generator.seed()


def _has_seed_zero(module: Any) -> bool:
    if module is random:
        return random.getstate() == random.Random(0).getstate()
    return bool((module.get_state()[1] == module.RandomState(0).get_state()[1]).all())


def _set_state(name: str, state: Any) -> None:
    module = sys.modules[name]
    setter = {"random": "setstate", "numpy.random": "set_state", "torch": "set_rng_state"}[name]
    getattr(module, setter)(state)


_watch()
