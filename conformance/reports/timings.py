"""Formats benchmark measurements, as a table with the columns of nccl-tests and as JSON."""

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


def row(measurement: Measurement) -> str:
    wrong = "N/A" if measurement.wrong is None else measurement.wrong
    return (
        f"{measurement.ranks:>7}{measurement.size:>12}{measurement.count:>12}"
        f"{measurement.time:>13.1f}{measurement.algbw:>9.3f}{measurement.busbw:>9.3f}"
        f"{wrong:>8}{'ok' if measurement.checksum_ok else 'WRONG':>10}"
        f"  {printable(measurement.implementation)}"
    )


def as_json(measurements: Sequence[Measurement], suite_version: str, platform: str) -> str:
    results = [
        asdict(measurement)
        | {
            "size": measurement.size,
            "time_us": measurement.time,
            "algbw": measurement.algbw,
            "busbw": measurement.busbw,
        }
        for measurement in measurements
    ]
    document = {"schema": SCHEMA, "suite_version": suite_version, "platform": platform}
    return json.dumps({**document, "results": results}, indent=2) + "\n"
