"""The hooks behind the `ranks` marker. `conformance.plugin` loads them."""

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*world_sizes, timeout=30): run the test in that many processes, "
        "each with a joined `transport`",
    )
