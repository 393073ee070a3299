"""Usage: chart.py FILE, with the rates as JSON on standard input. Draws a panel per workload."""

from __future__ import annotations

import json
import sys
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from report import cores_label, rounded
from workloads import OURS


def panel(axes: Axes, results: list[dict[str, Any]], cores: list[int], slots: int) -> None:
    loaders = list(dict.fromkeys(result["loader"] for result in results))
    height = 0.8 / len(cores)
    for result in results:
        rates, step = result["rates"], cores.index(result["cores"])
        place = loaders.index(result["loader"]) - 0.4 + (step + 0.5) * height
        colour = "#1565c0" if result["loader"] == OURS else "#616161"
        axes.barh(place, median(rates), height, color=colour, alpha=1 / (1 + 1.5 * step))
        axes.hlines(place, min(rates), max(rates), color="black", linewidth=0.8)
        axes.text(max(rates), place, f" {rounded(median(rates))}", va="center", size=8)
    axes.set_title(results[0]["workload"], loc="left", weight="bold", size=10)
    axes.set_yticks(range(len(loaders)), loaders, size=9)
    axes.set(xticks=[], ylim=(slots - 0.5, -0.5), xmargin=0.15)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: list[dict[str, Any]], file: str) -> None:
    names = list(dict.fromkeys(result["workload"] for result in results))
    cores = sorted({result["cores"] for result in results})
    groups = [[result for result in results if result["workload"] == name] for name in names]
    slots = [max(map(len, groups[i : i + 2])) // len(cores) for i in range(0, len(groups), 2)]
    figure = Figure(
        (10, 1 + 0.4 * len(slots) + 0.25 * len(cores) * sum(slots)), dpi=130, layout="constrained"
    )
    grid = figure.add_gridspec(len(slots), 2, height_ratios=slots)
    for number, group in enumerate(groups):
        panel(figure.add_subplot(grid[number]), group, cores, slots[number // 2])
    figure.suptitle("Records per second: median and range, each workload on its own scale")
    keys = [Patch(color="#1565c0", alpha=1 / (1 + 1.5 * step)) for step in range(len(cores))]
    labels = list(map(cores_label, cores))
    figure.legend(keys, labels, loc="outside lower center", ncols=len(cores), frameon=False)
    figure.savefig(file)


if __name__ == "__main__":
    draw(json.load(sys.stdin), sys.argv[1])
