"""Rates over whole passes by processor time, for loaders whose batches differ in what they hold."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from processes import Child, send


def take_turns(
    function: str, entries: list[dict[str, Any]], options: Namespace
) -> list[dict[str, Any]]:
    """Each entry holds the arguments of `function`, and comes back with its facts and rates."""
    with ExitStack() as stack:
        runners, results = [], []
        for entry in entries:
            arguments = {**entry, "seconds": options.seconds}
            runners.append(stack.enter_context(Child(function, 1, arguments, entry["loader"])))
            results.append({**entry, **runners[-1].receive(), "rates": []})
        if len({result["sum"] for result in results}) > 1:
            raise SystemExit("The loaders did not deliver the same tokens.")
        for _ in range(options.runs):
            for runner, result in zip(runners, results, strict=True):
                result["rates"].append(runner.ask())
    return results


def time_passes(batches: Iterable[Any], amount: int, seconds: float) -> None:
    """In a runner: sends the `amount` of a pass per second, for each line of its input."""
    for _ in sys.stdin:
        start, passes = time.process_time(), 0
        while (spent := time.process_time() - start) < seconds:
            for _ in batches:
                pass
            passes += 1
        send(passes * amount / spent)
