"""The README's programs, run as a new user would: inspect, train, get killed, resume, evaluate."""

import io
import re

import numpy as np
import PIL.Image
import pytest
import torch
from conftest import ROOT

import wds_tfrec as wt
from wds_tfrec.cli import main

TRAIN, EVALUATE, MIXED, UNDECLARED = re.findall(
    r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S
)


class Killed(Exception):
    pass


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split, count in (("train", 200), ("test", 70)):
        with wt.ShardWriter(f"data/{split}-%d", maxcount=60) as writer:
            for label in range(count):
                PIL.Image.new("RGB", (40, 30), (label,) * 3).save(
                    jpeg := io.BytesIO(), "JPEG", quality=100
                )
                writer.write({"image": jpeg.getvalue(), "label": label})


def test_inspect_train_resume_and_evaluate(capsys):
    assert main(["inspect", "data/train-*"]) == 0
    assert "features" in capsys.readouterr().out
    seen, names = [], {"device": "cpu", "epochs": 2, "checkpoint": None}

    def train_step(images, labels):
        assert images.shape[1:] == (3, 224, 224)
        seen.append(labels.tolist())
        if len(seen) == 2:
            names["checkpoint"] = {"loader": names["loader"].state_dict()}
            raise Killed

    names.update(train_step=train_step, predict=lambda images: images[:, 0, 0, 0])
    with pytest.raises(Killed):
        exec(TRAIN, names)
    exec(TRAIN + EVALUATE, names)
    assert [sorted(np.concatenate(epoch)) for epoch in (seen[:4], seen[4:])] == [[*range(200)]] * 2
    assert names["correct"] == [True] * 70


def test_a_packed_mix():
    for token, name in enumerate(["web", "code"], 1):
        with wt.ShardWriter(f"{name}/%d") as writer:
            for _ in range(160):
                writer.write({"input_ids": [token] * 1024})
    names = {"wt": wt}
    exec(MIXED, names)
    rows = torch.cat([batch["input_ids"] for batch in wt.Loader(names["rows"])])
    assert rows.shape == (160, 2048)
    assert [int((rows == token).all(1).sum()) for token in (1, 2)] == [128, 32]


def test_without_declarations():
    names = {"wt": wt, "np": np, "augment": lambda image: torch.tensor(image.size)}
    exec(UNDECLARED, names)
    assert [(sizes.shape, labels.shape) for sizes, labels in names["loader"]] == [
        ((64, 2), (64,))
    ] * 3
