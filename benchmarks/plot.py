"""Plot the JSON that compare.py or `bench` writes: python plot.py RESULTS.json PLOT.svg"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot


def size_label(size: int) -> str:
    for unit, scale in (("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:g} {unit}"
    return f"{size} B"


def main(source: str, target: str) -> None:
    results = json.loads(Path(source).read_text())["results"]
    worlds = sorted({row["ranks"] for row in results})
    sizes = sorted({row["size"] for row in results})
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (panels,) = pyplot.subplots(
        ncols=len(worlds), figsize=(4 * len(worlds), 4), sharey=True, squeeze=False
    )
    for panel, ranks in zip(panels, worlds, strict=True):
        for name in dict.fromkeys(row["implementation"] for row in results):
            line = [
                row for row in results if (row["implementation"], row["ranks"]) == (name, ranks)
            ]
            times = [row["time_us"] / 1000 for row in line]
            panel.loglog([row["size"] for row in line], times, marker="o", markersize=3, label=name)
        panel.set_xticks(sizes, [size_label(size) for size in sizes], rotation=45)
        panel.minorticks_off()
        panel.set_title(f"{ranks} ranks")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("one all-reduce, ms (lower is better)")
    panels[0].legend()
    figure.tight_layout()
    figure.savefig(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
