"""Settings for all of the project's own tests."""

import os

from conformance.system.cores import useful_workers

# The tests start hundreds of Pythons. OpenBLAS would start its threads in each, and Hypothesis
# would load trio, which Selenium brings.
os.environ.update(OPENBLAS_NUM_THREADS="1", HYPOTHESIS_NO_PLUGINS="1")


def pytest_xdist_auto_num_workers():
    """Use about twice as many workers as cores, since many tests mostly wait."""
    return 2 * useful_workers() - 1
