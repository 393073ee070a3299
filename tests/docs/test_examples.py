"""The training examples, each run as a real job, and then again from a checkpoint."""

import csv
import importlib
import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from conftest import ROOT, skip_outside_ci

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


def need(package):
    if not find_spec(package):
        skip_outside_ci(f"{package} is not installed")


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, **ENVIRONMENT, **variables}
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            errors = process.communicate()[1]
        except BaseException:  # a timeout must not leave ranks behind
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert process.returncode == 0, errors
    assert "wds_tfrec/" not in errors, "a warning of ours"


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
    ],
)
def test_learns_and_resumes(
    example, shards, tmp_path, name, package, launcher, variables, ranks, checkpoint
):
    need(package)
    command = [*launcher, EXAMPLES / f"train_{name}.py", shards]
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    python(*command, whole, **variables)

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


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize(
    "when",
    [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 48}],
    ids=["epoch end", "validation end", "last batch"],
)
def test_lightning_resumes_between_epochs(example, shards, tmp_path, when):
    need("lightning")
    from lightning.pytorch import Trainer, callbacks

    recipe = example("train_lightning")

    def fit(out, checkpoint=None):
        out.mkdir()
        saving = callbacks.ModelCheckpoint(out, filename="{step}", save_top_k=-1, **when)
        options = {"logger": False, "enable_progress_bar": False, **recipe.FOR_THE_LOADER}
        trainer = Trainer(accelerator="cpu", max_epochs=3, callbacks=[saving], **options)
        trainer.fit(recipe.Classifier(shards, out), ckpt_path=checkpoint)
        return steps_of(out)

    steps = fit(tmp_path / "whole")
    assert len(steps) == 3 * 48
    assert fit(tmp_path / "resumed", tmp_path / "whole" / "step=48.ckpt") == steps[48:]


PREPARED = """
import json, sys, torch, accelerate, wds_tfrec as wt

accelerator = accelerate.Accelerator(cpu=True)
dataset = wt.TFRecordDataset(sys.argv[1] + "/train-*", features={"label": wt.Feature("int64")})
numbers = dataset.map(lambda sample: int(sample["__key__"].replace(":", "000")))
seen = {}
for name, dispatch in {"default": None, "no dispatch": False}.items():
    accelerator.dataloader_config.dispatch_batches = dispatch
    loader = accelerator.prepare(torch.utils.data.DataLoader(numbers, batch_size=16))
    seen[name] = wt.gather(torch.cat(list(loader)).tolist())
loader = accelerator.prepare(wt.Loader(numbers, batch_size=16))
seen["ours"] = wt.gather(torch.cat(list(loader)).tolist())
if accelerator.is_main_process:
    with open(sys.argv[2], "w") as file:
        json.dump({name: len(set(each)) for name, each in seen.items()}, file)
accelerator.end_training()
"""


def test_accelerate_loses_half_of_a_prepared_stock_loader(shards, tmp_path):
    need("accelerate")
    (tmp_path / "prepared.py").write_text(PREPARED)
    python(*TORCHRUN, tmp_path / "prepared.py", shards, tmp_path / "seen.json")
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen == {"default": 384, "no dispatch": 384, "ours": 768}
