"""Runs real jobs: scripts, torchrun, and the command line."""

import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from conftest import ROOT, skip_outside_ci

HELPERS = Path(__file__).parent
XLA = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "8", "XLA_THREAD_POOL_SIZE": "16"}


def python(*arguments, status=0, packages=(), **environment):
    path = os.pathsep.join(map(str, [ROOT / "tests", HELPERS, HELPERS / "jobs", ROOT, *packages]))
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", **environment}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=380,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def torchrun(ranks, *arguments, **options):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python(
        "-m",
        "torch.distributed.run",
        *rendezvous,
        f"--nproc-per-node={ranks}",
        *arguments,
        **options,
    )


def need(package):
    if not find_spec(package):
        skip_outside_ci(f"{package} is not installed")


def need_xla():
    need("torch_xla")


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
