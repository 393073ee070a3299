"""Run the loader on every core, and check that no sample arrives twice or goes missing."""

from __future__ import annotations

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

from ..errors import printable
from ..storage import Storage
from .common import add_data_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_data_arguments(parser, required=False)
    add = parser.add_argument
    add("--backend", choices=["xla", "torch"], help="default: xla, if torch_xla is installed")
    add("--spmd", action="store_true", help="one process drives all XLA cores of each host")
    add("--num-cores", type=int, metavar="N", help="default: all TPU cores, or else 8")
    add("--num-workers", type=int, default=2, metavar="N", help="for each core (default: 2)")
    add("--batch-size", type=int, default=32, metavar="N", help="for each rank (default: 32)")
    add("--num-iters", type=int, metavar="N", help="stop after N steps, and not after an epoch")
    identity = parser.add_mutually_exclusive_group().add_argument
    identity("--id-feature", metavar="NAME", help="know a sample by this feature, not by position")
    identity("--by-content", action="store_true", help="find records that are stored twice")
    add("--pipeline", metavar="MODULE:FUNCTION", help="check the loader or dataset that it returns")
    add("--no-split-per-core", action="store_true", help="break the split, to see the check fail")
    add("--no-split-per-worker", action="store_true", help="likewise for workers")


def run(arguments: Namespace) -> int:
    _validate(arguments)
    if arguments.urls and not arguments.pipeline:
        Storage(storage_options=arguments.storage_options).expand(arguments.urls)  # fail early

    with _only_the_report_on_stdout():
        try:
            result, speaks = _launch(arguments)
        except (ValueError, OSError):
            raise
        except Exception as error:  # such as a rank's death, which must not pass for duplicates
            result, speaks = f"the ranks did not finish: {error}", True
    if isinstance(result, str):
        if speaks:
            _say("wds-tfrec check: " + "\n".join(map(printable, result.splitlines())))
        return 2
    if speaks:
        print(json.dumps(result.to_dict(), indent=2) if arguments.json else result)
    return 0 if result.ok else 1


def _launch(arguments: Namespace) -> tuple[Any, bool]:
    """What the ranks found, and whether this process is the one to print it."""
    from ..backends import launching
    from ..check.job import check_on_rank

    work = partial(check_on_rank, arguments)
    if arguments.spmd:
        return launching.on_spmd_host(work, arguments.num_cores, _say), True
    if launching.is_under_torchrun() and arguments.backend != "xla":
        return launching.in_process_group(work), os.environ["RANK"] == "0"
    if arguments.backend != "torch" and find_spec("torch_xla"):
        if launching.is_under_torchrun():
            raise ValueError("--backend xla starts its own replicas: run it without torchrun.")
        return launching.on_xla_cores(work, arguments.num_cores, _say), True
    if arguments.backend == "xla":
        raise ValueError("torch_xla is not installed. Install it, or use --backend torch.")
    ranks = arguments.num_cores or 8
    _say(f"{'' if arguments.backend else 'No torch_xla. '}Using {ranks} gloo ranks.")
    return launching.on_gloo_ranks(work, ranks), True


@contextmanager
def _only_the_report_on_stdout() -> Iterator[None]:
    """gloo prints from C++, and a user's pipeline may print too."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _validate(arguments: Namespace) -> None:
    for name, least in {"num_cores": 1, "num_workers": 0, "batch_size": 1, "num_iters": 1}.items():
        if (value := getattr(arguments, name)) is not None and value < least:
            raise ValueError(f"--{name.replace('_', '-')} must be at least {least}, not {value}.")
    breaks_split = arguments.no_split_per_core or arguments.no_split_per_worker
    if not arguments.pipeline and not arguments.urls:
        raise ValueError("Give the URLS of the shards, or --pipeline MODULE:FUNCTION.")
    if arguments.pipeline and ":" not in arguments.pipeline:
        raise ValueError(f"--pipeline takes MODULE:FUNCTION, not {arguments.pipeline!r}.")
    if arguments.pipeline and (breaks_split or arguments.by_content):
        raise ValueError("--by-content and the --no-split flags don't apply to a --pipeline.")
    if arguments.spmd and arguments.backend == "torch":
        raise ValueError("--spmd runs on XLA, so leave --backend torch out.")
    if arguments.no_split_per_core and arguments.num_cores == 1:
        raise ValueError("--no-split-per-core shows nothing on one core.")
    if arguments.no_split_per_worker and arguments.num_workers < 2:
        raise ValueError("--no-split-per-worker shows nothing with fewer than 2 workers.")
