"""Draw the JSON of compare.py or `bench`: python plot.py RESULTS.json PLOT.svg"""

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
    worlds = sorted({it["ranks"] for it in results})
    sizes = sorted({it["size"] for it in results})
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (panels,) = pyplot.subplots(
        ncols=len(worlds), figsize=(4 * len(worlds), 4), sharey=True, squeeze=False
    )
    for panel, ranks in zip(panels, worlds, strict=True):
        for name in dict.fromkeys(it["implementation"] for it in results):
            line = [it for it in results if (it["implementation"], it["ranks"]) == (name, ranks)]
            times = [it["time_us"] / 1000 for it in line]
            panel.loglog([it["size"] for it in line], times, marker="o", markersize=3, label=name)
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
