"""Phrases and groupings that several reports share, so that all describe a run alike."""

from collections import Counter
from collections.abc import Iterable

from conformance.model.capture import CapturedWorld
from conformance.model.results import CaseResult, Cell, Outcome, ProblemGroup, Run
from conformance.reports.capture import SHOWN_WORLDS
from conformance.spec.rules import GROUPS, RULES, Rule

_NAMED_RULES = 3
_WORST_FIRST: tuple[Outcome, ...] = (
    "error",
    "fail",
    "unsupported",
    "unexpected-pass",
    "known-failure",
    "pass",
    "skipped",
)


def verdict_words(run: Run) -> str:
    verdict = "NO VERDICT" if run.verdict == "error" else run.verdict.upper()
    return verdict if run.complete else f"{verdict} (incomplete)"


def why_no_verdict(run: Run) -> str | None:
    """Return why the run as a whole has no verdict, or None.

    A case that ended in `error` is no such reason, since it has its own message.
    """
    if run.error or run.has_evidence:
        return run.error
    return "every case was skipped" if run.results else "no case ran"


def why_incomplete(run: Run) -> str | None:
    if run.complete or not run.results:
        return None
    if run.unjudged and not run.error:
        return f"{len(run.unjudged)} of the {len(RULES)} rules could not be judged"
    if len(run.results) == run.total:
        return "the run did not end normally"
    return f"only {len(run.results)} of {run.total} cases ran"


def outcome_word(run: Run, result: CaseResult) -> str:
    return "warning" if result.is_problem and not run.gates(result) else result.outcome


def outcome_counts(run: Run) -> list[tuple[str, int]]:
    return Counter(outcome_word(run, result) for result in run.results).most_common()


def suite_words(run: Run) -> str:
    return f"tcpreduce {run.suite_version} on {run.platform}"


def gating_words(run: Run) -> str:
    """Return a phrase that says which results fail the run."""
    if run.unjudged:
        return "warnings fail the run too" if run.strict else "only certain faults fail the run"
    return "must and should rules are required" if run.strict else "only must rules are required"


def source_lines(sources: dict[str, dict[str, str]]) -> list[str]:
    return [
        f"{name} is built from {source['origin']} (SHA-256 {source['sha256']})"
        for name, source in sources.items()
    ]


def count_of_cases(count: int) -> str:
    return "1 case" if count == 1 else f"{count} cases"


def extent(cause: ProblemGroup) -> str:
    """Say which cases share a cause, such as "24 cases of sum.rank-order, sum.float32"."""
    rules = list(dict.fromkeys(result.rule.id for result in cause.results))
    named = ", ".join(rules[:_NAMED_RULES])
    more = f" and {len(rules) - _NAMED_RULES} more" if len(rules) > _NAMED_RULES else ""
    count = count_of_cases(len(cause.results))
    is_named_in_title = len(rules) == 1 and cause.title.startswith(f"{named}:")
    return count if is_named_in_title else f"{count} of {named}{more}"


def notes(run: Run) -> list[str]:
    """Return the remarks on the run, and what passing cases tolerated or may have missed."""
    lines = []
    if run.reused:
        lines.append("processes were reused, which can hide a fault of their first use")
    lines += run.remarks[:SHOWN_WORLDS] if run.capture else run.remarks
    hidden = len(run.capture.worlds) - SHOWN_WORLDS if run.capture else 0
    if hidden > 0:
        lines.append(f"{hidden} more worlds were judged, and only the JSON report lists them")
    for note, results in run.notes.items():
        lines.append(f"{note} ({extent(ProblemGroup(note, results, gates=False))})")
    return lines


def shown_worlds(run: Run) -> list[CapturedWorld]:
    """Return the captured worlds to show, starting with those in which something went wrong."""
    worlds = run.capture.worlds if run.capture else []
    return sorted(worlds, key=lambda world: world.trouble_time is None)[:SHOWN_WORLDS]


def unjudged(run: Run) -> dict[str, str]:
    """Map each reason to the rules that it left unjudged. A whole group is written as `group.*`."""
    names: dict[str, list[str]] = {}
    for rule_id, reason in run.unjudged.items():
        group = RULES[rule_id].group
        is_whole = all(
            run.unjudged.get(rule.id) == reason for rule in RULES.values() if rule.group == group
        )
        names.setdefault(reason, []).append(f"{group}.*" if is_whole else rule_id)
    return {reason: ", ".join(dict.fromkeys(rules)) for reason, rules in names.items()}


def worst_outcome(results: Iterable[CaseResult]) -> Outcome | None:
    return min((result.outcome for result in results), key=_WORST_FIRST.index, default=None)


def tone(run: Run, results: list[CaseResult]) -> str:
    """Rate the results as "good", "quiet", "warn" or "bad", which are also classes in page.css."""
    if any(map(run.gates, results)):
        return "bad"
    worst = worst_outcome(results)
    if worst in (None, "skipped"):
        return "quiet"
    return "good" if worst == "pass" else "warn"


def not_passed_words(run: Run, results: list[CaseResult]) -> str:
    """Count the results that did not pass, such as "2 fail, 1 skipped"."""
    counts = Counter(outcome_word(run, result) for result in results if result.outcome != "pass")
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())


def score(results: list[CaseResult]) -> str:
    return f"{sum(result.outcome == 'pass' for result in results)}/{len(results)}"


def by_group(run: Run) -> dict[str, list[CaseResult]]:
    """Group the results by their rule's group, in the order of the rules. Omit empty groups."""
    groups: dict[str, list[CaseResult]] = {group: [] for group in GROUPS}
    for result in run.results:
        groups[result.case.rule.group].append(result)
    return {group: results for group, results in groups.items() if results}


def by_rule(results: Iterable[CaseResult]) -> dict[Rule, list[CaseResult]]:
    rules: dict[Rule, list[CaseResult]] = {}
    for result in results:
        rules.setdefault(result.case.rule, []).append(result)
    return rules


def by_level(results: list[CaseResult]) -> list[list[CaseResult]]:
    """Return the results of `must` rules, and then the results of `should` rules."""
    return [
        [result for result in results if result.rule.level == level] for level in ("must", "should")
    ]


def matrix(run: Run) -> dict[str, list[Cell]]:
    """Return each coordinator's interop row: a cell for each worker, then the mixed world."""
    return {
        coordinator: [run.cell(coordinator, worker) for worker in (*run.members, None)]
        for coordinator in run.members
    }


def tally_words(run: Run) -> str:
    """Count the outcomes, such as "640 pass, 3 fail, 2 not run"."""
    parts = [f"{count} {outcome}" for outcome, count in outcome_counts(run)]
    if run.selected > len(run.results):
        parts.append(f"{run.selected - len(run.results)} not run")
    if run.total > run.selected > 0:
        parts.append(f"{run.total - run.selected} filtered out")
    return ", ".join(parts) or "no case ran"
