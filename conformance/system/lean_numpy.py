"""Importing this module loads numpy without OpenBLAS's threads, which spin as they start.

Only the suite's own processes import it. Adapters still get the user's environment.
"""

import importlib

from conformance.system.environment import changed_environment

with changed_environment({"OPENBLAS_NUM_THREADS": "1"}):
    importlib.import_module("numpy")
