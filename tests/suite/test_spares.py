"""Which processes `--reuse` keeps between cases."""

from types import SimpleNamespace

from conformance.system.spares import Spares


def process(cases_passed, disposed):
    return SimpleNamespace(
        cases_passed=cases_passed,
        has_memory_limit=False,
        dispose=lambda: disposed.append(cases_passed),
    )


def test_the_warmest_are_kept_until_no_case_needs_them():
    spares, disposed = Spares(), []
    for cases_passed in range(10):
        spares.keep("port", process(cases_passed, disposed))
    assert disposed == [0, 1]
    for _ in range(30):
        warmest = spares.take("port", limited=False)
        assert warmest.cases_passed == 9
        spares.keep("port", warmest)
    assert disposed == list(range(9))
