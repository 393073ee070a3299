"""Samples which part of this process's processor time more cores could not share."""

from __future__ import annotations

import ctypes
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


class Ticks(NamedTuple):
    with_gil: int
    outside_tasks: int  # without the GIL, but not in a task that any thread could have taken
    in_tasks: int


def sampled(work: Callable[[], Any]) -> Ticks:
    from wds_tfrec.stages.threads import _Task

    library, run = _build(), _Task.run

    def marked(task: _Task) -> bool:
        library.add_task_depth(1)
        try:
            return run(task)
        finally:
            library.add_task_depth(-1)

    _Task.run = marked
    library.sample_every(1000)
    try:
        work()
    finally:
        library.sample_every(0)
        _Task.run = run
    return Ticks(*(ctypes.c_long * len(Ticks._fields)).in_dll(library, "ticks"))


def _build() -> ctypes.PyDLL:
    source, headers = Path(__file__).with_suffix(".c"), sysconfig.get_path("include")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/gil_sampler.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, source, "-o", library], check=True)
        return ctypes.PyDLL(library)  # whose calls keep the GIL
