"""The entry point of a fork server's child. It imports little, since each module slows a fork."""

import gc
import importlib
import os
from multiprocessing.forkserver import get_inherited_fds

from conformance.system.descriptors import occupy


def run(module: str, argument: object, occupied: int, variables: dict[str, str]) -> None:
    """Set up the child's session, descriptors and environment, and call `module.main`."""
    # A garbage collection would write to the server's objects, and so copy their pages.
    gc.freeze()
    os.setsid()
    descriptors = get_inherited_fds() or []
    for target, stream in enumerate(descriptors[:3]):
        os.dup2(stream, target)
        os.close(stream)
    occupy(occupied)
    os.environ.update(variables)
    importlib.import_module(module).main(argument, *descriptors[3:])
