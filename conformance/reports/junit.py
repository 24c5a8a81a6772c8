"""Renders the JUnit report, which has a failure or an error exactly if the exit status is not 0."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from conformance.model.results import CaseResult, Run
from conformance.reports.escaping import printable
from conformance.reports.summary import by_group, outcome_word, why_incomplete, why_no_verdict
from conformance.reports.text import describe

_TAG_BY_STATUS = ("skipped", "failure", "error")
_COUNTED_TAGS = {
    "tests": "testcase",
    "failures": "failure",
    "errors": "error",
    "skipped": "skipped",
}


def render(run: Run) -> str:
    root = Element("testsuites", name="tcpreduce-conformance")
    if cases := _cases_about_the_run(run):
        root.append(_suite(run, "run", cases, 0.0))
    for group, results in by_group(run).items():
        cases = [_case(run, result) for result in results]
        root.append(_suite(run, group, cases, sum(result.seconds for result in results)))
    _count(root, run.seconds)
    # The schema of Jenkins's xUnit plugin allows `skipped` on a suite, but not on the root.
    del root.attrib["skipped"]
    _make_printable(root)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _cases_about_the_run(run: Run) -> list[Element]:
    """Return pseudo test cases for facts about the whole run, such as a missing verdict.

    Most CI systems show neither properties nor an empty suite.
    """
    notes = [
        ("run/verdict", "error", "no verdict", why_no_verdict(run)),
        ("run/complete", "skipped", "incomplete", why_incomplete(run)),
        *((f"run/{name}", "skipped", "left out", why) for name, why in run.left_out.items()),
        *((f"run/{rule}", "skipped", "not judged", why) for rule, why in run.unjudged.items()),
    ]
    cases = []
    for name, tag, label, reason in notes:
        if reason:
            case = Element("testcase", classname="run", name=name, time="0.000")
            SubElement(case, tag, message=f"{label}: {reason}").text = reason
            cases.append(case)
    return cases


def _case(run: Run, result: CaseResult) -> Element:
    case = Element(
        "testcase", classname=result.case.rule.id, name=result.case.id, time=f"{result.seconds:.3f}"
    )
    if result.outcome != "pass":
        tag = _TAG_BY_STATUS[result.exit_status(strict=run.strict)]
        detail = SubElement(case, tag, message=_reason(run, result))
        if tag != "skipped":
            detail.set("type", result.kind or result.outcome)
        # The details stay out of system-out, where Jenkins and GitLab act on [[ATTACHMENT|path]].
        detail.text = "\n".join(describe(result))
    elif result.note:
        SubElement(case, "system-out").text = f"note: {result.note}"
    return case


def _reason(run: Run, result: CaseResult) -> str:
    parts = [outcome_word(run, result), result.diagnosis, result.trigger, result.full_message]
    return ": ".join(filter(None, parts))


def _suite(run: Run, name: str, cases: list[Element], seconds: float) -> Element:
    suite = Element("testsuite", name=f"{run.implementation}: {name}")
    facts = {
        "implementation": run.implementation,
        "suite_version": run.suite_version,
        "platform": run.platform,
        "verdict": run.verdict,
        "complete": str(run.complete).lower(),
        "strict": str(run.strict).lower(),
        "seed": str(run.seed),
        **({"reused": "true"} if run.reused else {}),
        **{f"adapter.{name}": greeting for name, greeting in run.greetings.items()},
        **{
            f"source.{name}.{key}": value
            for name, source in run.sources.items()
            for key, value in source.items()
        },
    }
    properties = SubElement(suite, "properties")
    for key, value in facts.items():
        SubElement(properties, "property", name=key, value=value)
    suite.extend(cases)
    _count(suite, seconds)
    return suite


def _count(parent: Element, seconds: float) -> None:
    for attribute, tag in _COUNTED_TAGS.items():
        parent.set(attribute, str(len(list(parent.iter(tag)))))
    parent.set("time", f"{seconds:.3f}")


def _make_printable(root: Element) -> None:
    """Escape CI commands, and the characters that XML forbids but ElementTree would write."""
    for element in root.iter():
        element.text = element.text and printable(element.text)
        element.attrib = {key: printable(value) for key, value in element.attrib.items()}
