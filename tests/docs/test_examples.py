"""The training examples, each run as a real job, and then again from a checkpoint."""

import csv
import importlib
import os
import re
import signal
import subprocess
import sys
from collections import Counter

import pytest
import torch
from conftest import ROOT
from processes import need

import wds_tfrec as wt

EXAMPLES = ROOT / "scripts" / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "OMP_NUM_THREADS": "1",
    "USE_TORCH_XLA": "0",  # or Accelerate imports it
}
XLA_CPUS = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "8", "XLA_THREAD_POOL_SIZE": "18"}
# Quick compiling, since a collective on CPU devices aborts if one of them comes late.
XLA_CPUS["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)
TRAIN_IDS = [f"train/{number:04d}" for number in range(768)]
TEST_IDS = [f"test/{number:04d}" for number in range(203)]
STEPS = 24  # in each of 3 epochs


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def shards(example, tmp_path):
    example("toy").write_shards(tmp_path / "data")
    return tmp_path / "data"


def python(*arguments, status=0, **variables):
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, **ENVIRONMENT, **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, env=environment, **pipes, text=True, start_new_session=True
    ) as process:
        try:
            output, errors = process.communicate()
        except BaseException:  # a timeout must not leave ranks behind
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert process.returncode == status, errors
    assert "wds_tfrec/" not in errors, "a warning of ours"
    return output


def steps_of(out):
    """For each step, each rank's ids."""
    logs = [path.read_text().splitlines() for path in sorted(out.glob("ids-*.txt"))]
    return [[line.split() for line in step] for step in zip(*logs, strict=True)]


def predictions_of(out):
    with open(out / "predictions.csv", newline="") as file:
        return list(csv.DictReader(file))


def scores_of_one_process(toy, shards, steps):
    """The test scores after plain training on all ranks' batches joined."""
    (data,) = wt.TFRecordDataset(f"{shards}/*", features=toy.FEATURES).batched(1000)
    row_of = {name: row for row, name in enumerate(data["id"])}
    model = toy.make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in steps:
        rows = [row_of[name] for ids in step for name in ids]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(data["x"][rows]), data["label"][rows]).backward()
        optimizer.step()
    return model(data["x"][[row_of[name] for name in TEST_IDS]]).softmax(1).amax(1).tolist()


@pytest.mark.parametrize(
    ("name", "package", "launcher", "variables", "ranks", "checkpoint"),
    [
        pytest.param("xla", "torch_xla", [], XLA_CPUS, 8, "step-30.pt", id="xla"),
        pytest.param("ddp", "torch", TORCHRUN, {}, 2, "step-30.pt", id="ddp"),
        pytest.param("lightning", "lightning", TORCHRUN, {}, 2, "step-30.ckpt", id="lightning"),
        pytest.param("accelerate", "accelerate", TORCHRUN, {}, 2, "step-30", id="accelerate"),
        pytest.param("transformers", "transformers", TORCHRUN, {}, 2, "checkpoint-30", id="hf"),
    ],
)
def test_learns_and_resumes(
    example, shards, tmp_path, name, package, launcher, variables, ranks, checkpoint
):
    need(package)
    command = [*launcher, EXAMPLES / f"train_{name}.py", shards]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    assert "768 records were trained on 3 times." in python(*command, whole, **variables)

    steps = steps_of(whole)
    assert [len(step) for step in steps] == [ranks] * 3 * STEPS
    epochs = [
        tuple(name for step in steps[start : start + STEPS] for ids in step for name in ids)
        for start in range(0, len(steps), STEPS)
    ]
    assert [sorted(epoch) for epoch in epochs] == [TRAIN_IDS] * 3
    assert len(set(epochs)) == 3

    rows = predictions_of(whole)
    assert [row["id"] for row in rows] == TEST_IDS
    assert sum(row["label"] == row["prediction"] for row in rows) > 0.9 * len(rows)  # chance: 0.25
    # Only gradients that were averaged over the ranks give these.
    expected = scores_of_one_process(example("toy"), shards, steps)
    assert [float(row["score"]) for row in rows] == pytest.approx(expected, abs=1e-4)

    python(*command, resumed, "--resume", whole / checkpoint, **variables)
    assert steps_of(resumed) == steps[30:]
    assert predictions_of(resumed) == rows


def test_a_packed_mix_is_killed_on_two_ranks_and_goes_on_with_three(example, tmp_path):
    need("transformers")
    example("train_packed_mix").write_corpora(tmp_path)
    job = [EXAMPLES / "train_packed_mix.py", tmp_path, tmp_path / "out"]
    killed = re.findall("step .*", python(*TORCHRUN, *job, "--kill-at=25", status=1))
    resumed = re.findall("step .*", python(*TORCHRUN, "--nproc-per-node=3", *job))
    steps = [line.split() for line in killed[:20] + resumed]
    assert len(killed) == 25 and [int(step[1]) for step in steps] == [*range(1, 61)]

    rows = [row for step in steps for row in step[5:]]
    assert len(rows) == len(set(rows)) == 20 * 10 + 40 * 15
    shares = Counter(row.partition("/")[0] for row in rows)
    assert shares == pytest.approx({"web": 560, "code": 160, "books": 80}, abs=3)
    losses = [float(step[3]) for step in steps]
    assert losses[0] > 4 and losses[20] < 2 and losses[-1] < 1.2  # chance: 4.16
