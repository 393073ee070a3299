"""Environments, data and child processes for the harness, and what /proc says of a process."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import release
from workloads import CACHE, OURS, RELEASE

HERE = Path(__file__).resolve().parent
_ENVIRONMENTS = {
    "tf.data": ("tensorflow", "tensorflow-cpu", "pillow"),
    "DALI": ("dali", "nvidia-dali-cuda120", "numpy"),
    "Grain": ("grain", "grain"),
    "chart": ("chart", "matplotlib"),
}


@functools.cache
def python_for(name: str) -> str:
    if name not in _ENVIRONMENTS:
        return sys.executable
    command = [str(HERE.parent / "environment"), *_ENVIRONMENTS[name]]
    return subprocess.check_output(command, text=True).strip() + "/bin/python"


def overlay(package: str) -> str:
    """A folder with just this package, to put first on PYTHONPATH. It spares a second torch."""
    folder = CACHE / "packages" / sys.implementation.cache_tag / package
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-cache-dir"]
        variables = {**os.environ, "CC": "cc -mavx2"}  # for pillow-simd, which comes as source
        subprocess.run([*pip, "--target", folder, package], env=variables, check=True, stdout=2)
    return str(folder)


def _variables(packages: list[str]) -> dict[str, str]:
    folders = [str(release.FOLDER) if name == RELEASE else overlay(name) for name in packages]
    path = filter(None, [*folders, os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), "TF_CPP_MIN_LOG_LEVEL": "3"}


def prepare(data: str) -> None:
    """Makes a data set if it is missing, and reads it into the page cache."""
    if not (CACHE / data).exists():
        print(f"making {CACHE / data}", file=sys.stderr)
        kind = data.partition("-")[0]
        is_ours = kind in ("robot", "sorted", "store")
        maker, script = (OURS, f"{kind}_data.py") if is_ours else ("tf.data", "make_data.py")
        variables = _variables(["scikit-image"] * (kind in ("robot", "images")))
        subprocess.run([python_for(maker), str(HERE / script), data], env=variables, check=True)
    files = filter(Path.is_file, (CACHE / data).rglob("*"))
    for path in {file.stat().st_ino: file for file in files}.values():  # some are hard links
        path.read_bytes()


class Child:
    """Runs `module.function(**arguments)` on some cores, in a process group of its own."""

    def __init__(
        self, function: str, cores: int, arguments: dict[str, Any], loader: str = OURS
    ) -> None:
        packages = [loader] * (loader in ("tfrecord", "webdataset", RELEASE))
        packages += ["pillow-simd"] * arguments.get("workload", "").endswith("simd")
        self._name = f"{function} {arguments}"

        def set_apart() -> None:  # before any library sizes its thread pool
            os.setpgid(0, 0)
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])

        self.process = subprocess.Popen(
            [python_for(loader), __file__, function, json.dumps(arguments)],
            env=_variables(packages),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            preexec_fn=set_apart,
        )

    def receive(self) -> Any:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self._name} failed")
        return json.loads(line)

    def ask(self) -> Any:
        """The child's answer to a line of input."""
        assert self.process.stdin
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        return self.receive()

    def start(self) -> None:
        """Ends the child's wait for its input."""
        assert self.process.stdin
        self.process.stdin.close()

    def signal_all(self, number: int) -> None:
        os.killpg(self.process.pid, number)

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *error: object) -> None:
        self.signal_all(signal.SIGKILL)  # not waited for yet, so the id is still its own
        self.process.wait()


def call(function: str, cores: int, **arguments: Any) -> Any:
    """The result of a function, from a fresh process."""
    with Child(function, cores, arguments) as child:
        return child.receive()


@contextlib.contextmanager
def served(data: str) -> Iterator[str]:
    """The URL of a data set on a loopback server."""
    with Child("probes.serve", os.cpu_count() or 1, {"data": data}) as server:
        yield server.receive()


def send(message: Any) -> None:
    print(json.dumps(message), flush=True)


def megabytes(field: str, file: str = "self/status") -> float:
    lines = Path("/proc", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def children() -> list[str]:
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # it may end meanwhile
            if int(path.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                found.append(path.parent.name)
    return found


def reset_peak() -> float:
    """Starts the peak of resident memory anew from its present size, and returns that."""
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def peak() -> float:
    """This process's peak of resident memory, plus what its workers now hold on their own."""
    own = (megabytes("Private_Dirty", f"{child}/smaps_rollup") for child in children())
    return megabytes("VmHWM") + sum(own)


if __name__ == "__main__":
    module, function = sys.argv[1].split(".")
    send(getattr(__import__(module), function)(**json.loads(sys.argv[2])))
