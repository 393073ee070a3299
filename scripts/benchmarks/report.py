"""Results as Markdown."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Collection
from statistics import median
from typing import Any

from workloads import OURS, RELEASE, WORKLOADS

Row = dict[str, str]


def chosen(cases: Collection[str], options: Namespace) -> list[str]:
    """The rows of a section that `--cases` leaves."""
    if not (names := [name for name in cases if name in (options.cases or cases)]):
        raise SystemExit(f"--cases names none of {', '.join(cases)}.")
    return names


def spread(rates: list[float]) -> str:
    return f"{rounded(median(rates))} ({rounded(min(rates))}-{rounded(max(rates))})"


def rounded(rate: float) -> str:
    digits = float(f"{rate:.3g}")
    return f"{digits / 1000:,g}k" if digits >= 10_000 else f"{digits:,g}"


def verdict(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else '**missed**'}"


def against(ratio: float, target: float | None) -> str:
    return f"{ratio:.2f}x" + (f" ({verdict(f'{target:g}x', ratio >= target)})" if target else "")


def cores_label(cores: int) -> str:
    return "1 core" if cores == 1 else f"{cores} cores"


def table(rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def rate_tables(results: list[dict[str, Any]]) -> tuple[list[Row], list[Row]]:
    """The speeds, and what they cost in memory and start-up."""
    rates = {(r["workload"], r["loader"], r["cores"]): median(r["rates"]) for r in results}
    speeds: dict[tuple[str, str], Row] = {}
    costs: dict[tuple[str, str], Row] = {}
    for result in results:
        name, loader, cores = key = result["workload"], result["loader"], result["cores"]
        work, label = WORKLOADS[name], cores_label(cores)
        speed = speeds.setdefault((name, loader), {"workload": name, "loader": loader})
        speed[f"records/s, {label}"] = spread(result["rates"])
        ours, ratio = rates.get((name, OURS, cores)), f"{OURS} / peer, {label}"
        if any(other != OURS for _, other, _ in rates):
            speed[ratio] = ""  # so that the column stands beside its rates
        if ours and loader != OURS:
            target = work.over_release if loader == RELEASE else work.peers[loader]
            speed[ratio] = against(ours / rates[key], target if cores == 1 else None)
        if cores > 1 and (alone := rates.get((name, loader, 1))):
            target = work.gain if (loader, cores) == (OURS, 2) else None
            speed[f"gain from {label}"] = against(rates[key] / alone, target)
        cost = costs.setdefault((name, loader), {"workload": name, "loader": loader})
        above = result["peak_mb"] - result["import_mb"]
        cost[f"peak MB (above import), {label}"] = f"{result['peak_mb']:,.0f} ({above:,.0f})"
        cost[f"first batch, s, {label}"] = f"{result['first_batch_s']:.2f}"
    return list(speeds.values()), list(costs.values())


def markdown(results: dict[str, Any]) -> str:
    parts = [f"`{results['command']}` on {results['hardware']}.", *results.get("notes", [])]
    if rates := results["rates"]:
        speeds, costs = rate_tables(rates)
        versions = ", ".join(dict.fromkeys(each for r in rates for each in r["versions"]))
        clock = ", by processor time" * (results.get("clock") == "cpu")
        parts += [
            "## rates",
            f"Median (lowest-highest) of {results['runs']} runs of {results['seconds']:g} s, taken "
            f"in turns from endless streams, with a warm cache{clock}. Versions: {versions}.",
            table(speeds),
            "Memory is the main process's resident peak plus its workers' private pages. The time "
            "to the first batch is one measurement, from the end of the imports.",
            table(costs),
        ]
    for name, (caption, rows) in results["sections"].items():
        parts += [f"## {name}", caption, table(rows)]
    return "\n\n".join(parts)
