"""Where a forked adapter begins. It is kept small, since each loaded module slows a fork."""

import gc
import importlib
import os
from multiprocessing.connection import Connection

from conformance.system.descriptors import occupy


def run(
    module: str, arguments: list[str], carriers: "list[Connection[bytes, bytes]]", descriptors: int
) -> None:
    # A collection would write to the server's objects, and so copy their pages.
    gc.freeze()
    os.setsid()
    for target, carrier in enumerate(carriers):
        os.dup2(carrier.fileno(), target)
        carrier.close()
    occupy(descriptors)
    importlib.import_module(module).main(arguments)
