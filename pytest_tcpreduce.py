"""The small pytest plugin that every session loads. It loads the full plugin if a test needs it.

This module is outside both packages, because importing `tcpreduce` would load numpy, and because a
project may have its own package called `conformance`.
"""

import sys
from importlib.util import find_spec
from pathlib import Path
from random import getstate

import pytest

_PLUGIN = "conformance.testing.plugin"
# `conformance.testing.seeds` uses these two to tell whether a conftest.py has set a seed.
FIRST_RANDOM_STATE = getstate()
_GENERATORS = pytest.StashKey[tuple[object, bool]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*world_sizes, timeout=30): run the test in that many processes, "
        "each with a joined `transport`",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session: pytest.Session) -> None:
    _note_generators(session.config)


def pytest_plugin_registered(plugin_name: str, manager: pytest.PytestPluginManager) -> None:
    if plugin_name.endswith("conftest.py") and (config := manager.get_plugin("pytestconfig")):
        _note_generators(config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker("ranks") and _load(metafunc.config):
        sys.modules[_PLUGIN].parametrize_sizes(metafunc)


def pytest_collection_finish(session: pytest.Session) -> None:
    is_marked = any(item.get_closest_marker("ranks") for item in session.items)
    if (is_marked or "conformance.testing" in sys.modules) and _load(session.config):
        sys.modules[_PLUGIN].begin(session, *session.config.stash[_GENERATORS])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if item.get_closest_marker("ranks") and not item.config.pluginmanager.has_plugin(_PLUGIN):
        problem = _name_clash() or "the marker was added after the tests had been collected"
        pytest.fail(f"@pytest.mark.ranks: {problem}", pytrace=False)


def _note_generators(config: pytest.Config) -> None:
    """Record the global random generators as the conftest.py files have left them.

    They are not read after collection, because one test module's seed is not meant for the others.
    """
    # `numpy.random.seed` removes the generator's seed sequence.
    generator = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    is_numpy_seeded = generator is not None and generator._bit_generator._seed_seq is None
    config.stash[_GENERATORS] = getstate(), is_numpy_seeded


def _load(config: pytest.Config) -> bool:
    """Load the full plugin if that is possible, and return whether it is loaded."""
    if not config.pluginmanager.has_plugin(_PLUGIN) and not _name_clash():
        config.pluginmanager.import_plugin(_PLUGIN)
    return config.pluginmanager.has_plugin(_PLUGIN)


def _name_clash() -> str | None:
    """Return an error message if another `conformance` hides this project's package."""
    spec = find_spec("conformance")
    origin = spec.origin if spec else None
    if origin and Path(origin).resolve().parent.parent == Path(__file__).resolve().parent:
        return None
    return f"the marker needs tcpreduce's package `conformance`, which {origin} hides"
