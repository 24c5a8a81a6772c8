"""Which processes `--reuse` keeps between cases."""

from types import SimpleNamespace

from conformance.system.spares import Spares


def test_the_warmest_are_kept_until_no_case_needs_them(monkeypatch):
    spares, retired = Spares(), []
    monkeypatch.setattr(
        "conformance.system.spares.retire",
        lambda process, is_due: retired.append(process.cases_passed),
    )
    for cases_passed in range(10):
        spares.keep(
            SimpleNamespace(
                implementation="port", cases_passed=cases_passed, has_memory_limit=False
            )
        )
    assert retired == [0, 1]
    for _ in range(30):
        warmest = spares.take("port", limited=False)
        assert warmest.cases_passed == 9
        spares.keep(warmest)
    assert retired == list(range(9))
