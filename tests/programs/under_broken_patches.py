"""A user's test that breaks every library function that the harness might call."""

import pkgutil
from contextlib import ExitStack
from unittest import mock

import pytest

from conformance.testing import RankFailure, run_ranks


def test_ranks_return_and_fail_as_usual():
    def broken(*_, **__):
        raise RuntimeError

    def fail(_):
        assert [1] == [2]

    names = {
        "os": "environ kill killpg read write pipe close getpid getcwd stat waitpid _exit",
        "time": "monotonic sleep",
        "select": "select poll",
        "socket": "socket socketpair",
        "subprocess": "Popen",
        "threading": "Thread",
        "pickle": "dumps loads",
        "builtins": "open print",
    }
    modules = {module: pkgutil.resolve_name(module) for module in names}
    with ExitStack() as patches:
        for module, attributes in names.items():
            for name in attributes.split():
                patches.enter_context(mock.patch.object(modules[module], name, broken))
        values = run_ranks(lambda transport: transport.rank, 2)
        with pytest.raises(RankFailure) as caught:
            run_ranks(fail, 1)
    assert values == [0, 1]
    assert str(caught.value).startswith("rank 0 of 1 failed: assert [1] == [2]")
