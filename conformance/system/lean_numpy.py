"""Importing this loads numpy without OpenBLAS's threads, which spin on every core as they start.

Only the suite's own processes import it, and adapters still get the user's environment.
"""

import importlib

from conformance.system.environment import changed_environment

with changed_environment({"OPENBLAS_NUM_THREADS": "1"}):
    importlib.import_module("numpy")
