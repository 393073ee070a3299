"""The programs that open training.md, tpu.md and storage.md, run on the examples' shards."""

import importlib
import re

import pytest
import torch
from conftest import ROOT
from processes import XLA, need_xla, python, torchrun

from wds_tfrec.cli import main


def programs_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "scripts" / "examples")
    importlib.import_module("toy").write_shards(tmp_path / "data")
    assert main(["index", "data/train-*", "-o", "train.json"]) == 0


def test_the_plain_loop_trains_resumes_and_evaluates(tmp_path):
    loop, save, resume, evaluate, *others = programs_of("training.md")
    (dcp,) = [program for program in others if "dcp.save" in program]
    end = "assert loader.epoch == 4\ndist.destroy_process_group()\n"
    (tmp_path / "train.py").write_text(loop + save + resume + evaluate + dcp + end)
    scores = re.findall(r"(\d+) of (\d+) are right", torchrun(2, "train.py").stdout)
    assert [(int(right) > 180, total) for right, total in scores] == [(True, "203")] * 2


def test_the_program_for_a_tpu_on_one_cpu_device(tmp_path):
    need_xla()
    (tmp_path / "train.py").write_text(programs_of("tpu.md")[0])
    python("train.py", PJRT_DEVICE="CPU")
    assert torch.load("checkpoint.pt")["loader"]["epoch"] == 3


def test_the_lines_for_spmd_shard_each_tensor_by_rows():
    need_xla()
    program, spmd, _ = programs_of("tpu.md")
    show = "for name in features: print(torch_xla._XLAC._get_xla_sharding_spec(batch[name]))"
    source = f"{program.partition('def main')[0]}{spmd}*_, batch = loader\n{show}"
    assert re.findall(r"devices=\[(.*?)\]", python("-c", source, **XLA).stdout) == ["8,1", "8"]


def test_the_evaluation_for_spmd_gives_each_record_once():
    need_xla()
    program, spmd, evaluate = programs_of("tpu.md")
    model = "model = torch.nn.Linear(16, 4).to('xla')\n"
    show = "print(len(keys), len(set(keys)), len(guesses))"
    source = f"{program.partition('def main')[0]}{spmd}{model}{evaluate}{show}"
    assert python("-c", source, **XLA).stdout.split() == ["203"] * 3


def test_training_from_a_manifest():
    names = {}
    exec(programs_of("storage.md")[0], names)
    assert (len(names["train"]), len(names["batch"]["id"])) == (12, 64)
