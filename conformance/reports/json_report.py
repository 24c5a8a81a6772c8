"""Renders the JSON report. Within a schema number, keys may be added, never changed or removed."""

import json
from typing import Any

from conformance.model.capture import CapturedWorld
from conformance.model.results import CaseResult, Cell, Run
from conformance.reports.escaping import without_commands
from conformance.reports.summary import matrix, worst_outcome
from conformance.reports.transcript import transcript

SCHEMA = 1


def render(run: Run) -> str:
    report: dict[str, Any] = {
        "schema": SCHEMA,
        "implementation": run.implementation,
        "suite_version": run.suite_version,
        "platform": run.platform,
        "verdict": run.verdict,
        "complete": run.complete,
        "error": run.error,
        "strict": run.strict,
        "seed": run.seed,
        "seconds": round(run.seconds, 3),
        "adapters": run.greetings,
        "not_run": run.total - len(run.results),
        "cases": [_case(run, result) for result in run.results],
    }
    optional = {
        "reused": run.reused,
        "sources": run.sources,
        "unjudged": run.unjudged,
        "notes": run.remarks,
    }
    report |= {key: value for key, value in optional.items() if value}
    if run.capture:
        worlds = [_world(world) for world in run.capture.worlds]
        report["capture"] = {"packets": run.capture.packets, "worlds": worlds}
    if run.members:
        report["interop"] = {
            "implementations": run.members,
            "left_out": run.left_out,
            "cells": [_cell(cell) for row in matrix(run).values() for cell in row],
        }
    # The report may be printed to a CI log. JSON escapes disarm commands, and parse to the same
    # text.
    text = json.dumps(_without_surrogates(report), indent=2)
    return without_commands(text, "\\u{:04x}") + "\n"


def _case(run: Run, result: CaseResult) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "id": result.case.id,
        "rule": result.rule.id,
        "level": result.rule.level,
        "outcome": result.outcome,
        "gates": run.gates(result),
        "seconds": round(result.seconds, 3),
    }
    if result.note:
        entry["note"] = result.note
    if result.outcome != "pass":
        entry |= {
            "message": result.full_message or None,
            "diagnosis": result.diagnosis,
            "trigger": result.trigger,
            "kind": result.kind,
            "expected": result.expected,
            "seen": result.seen,
            "example": result.example,
            "at_fault": result.at_fault,
            "scenario": result.scenario,
            "transcript": transcript(result),
            "log": result.log,
            "rerun": result.rerun,
        }
    return entry


def _cell(cell: Cell) -> dict[str, Any]:
    return {
        "coordinator": cell.coordinator,
        "worker": cell.worker,
        "outcome": worst_outcome(cell.results),
        "at_fault": cell.at_fault,
        "cases": [result.case.id for result in cell.results],
    }


def _world(world: CapturedWorld) -> dict[str, Any]:
    return {
        "port": world.port,
        "ranks": [
            {
                "rank": member.rank,
                "address": member.address,
                "joined": _rounded(member.joined),
                "left": _rounded(member.left),
                "rounds_slowest": member.rounds_slowest,
                "wait_caused": _rounded(member.wait_caused),
            }
            for member in world.members
        ],
        "round_count": world.round_count,
        "rounds": [
            {
                "number": round_.number,
                "kind": round_.kind,
                "length": round_.length,
                "start": _rounded(round_.start),
                "seconds": _rounded(round_.end - round_.start),
                "slowest": round_.slowest,
                "wait": _rounded(round_.wait),
            }
            for round_ in world.rounds
        ],
    }


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 6)


def _without_surrogates(value: object) -> object:
    """Spell out lone surrogates as text, since strict parsers refuse them as JSON escapes."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, list):
        return [_without_surrogates(element) for element in value]
    if isinstance(value, dict):
        return {
            _without_surrogates(key): _without_surrogates(element) for key, element in value.items()
        }
    return value
