"""Measurements in the columns of nccl-tests, and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from conformance.model.measurement import Measurement
from conformance.reports.escaping import printable

SCHEMA = 1
HEADER = (
    "# ranks        size       count         time    algbw    busbw  #wrong  checksum  name\n"
    "#               (B)  (elements)         (us)   (GB/s)   (GB/s)"
)


def row(it: Measurement) -> str:
    wrong = "N/A" if it.wrong is None else it.wrong
    return (
        f"{it.ranks:>7}{it.size:>12}{it.count:>12}"
        f"{it.time:>13.1f}{it.algbw:>9.3f}{it.busbw:>9.3f}"
        f"{wrong:>8}{'ok' if it.checksum_ok else 'WRONG':>10}"
        f"  {printable(it.implementation)}"
    )


def as_json(measurements: Sequence[Measurement], suite_version: str, platform: str) -> str:
    results = [
        asdict(it) | {"size": it.size, "time_us": it.time, "algbw": it.algbw, "busbw": it.busbw}
        for it in measurements
    ]
    document = {"schema": SCHEMA, "suite_version": suite_version, "platform": platform}
    return json.dumps({**document, "results": results}, indent=2) + "\n"
