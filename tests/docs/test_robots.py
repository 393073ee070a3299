"""The programs of the guide to robot episodes, the example, and both sides of the benchmark."""

import importlib
import json
import re
import runpy
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT
from episodes import make_episodes, noise, write_folder

import wds_tfrec as wt

GUIDE = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "robots.md").read_text(), re.S)
BENCHMARKS, EXAMPLES = ROOT / "scripts" / "benchmarks", ROOT / "scripts" / "examples"
LENGTHS = (30, 0, 1, 2, 40, 9)


def run(defining, names):
    exec(next(program for program in GUIDE if defining in program), names)
    return names


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    episodes = make_episodes(LENGTHS)
    for episode in episodes:
        episode["language_instruction"] = episode.pop("language")
    episodes[0]["action"][5:17] = episodes[4]["action"][-3:] = 0  # idle
    write_folder(tmp_path / "bridge", [episodes[:3], episodes[3:]], "png")
    return episodes


@pytest.fixture
def first(stored):
    return run("wt.statistics(", {})


def frames_of(project, first):
    """By episode and step, with the actions as they are stored."""
    episodes = wt.from_tfds("bridge", "train", steps="columns", decode_images=False)
    frames = run(f"def {project}", first)[project](episodes.map(first["standardise"]))
    return {(int(frame["language"].split()[1]), frame["__step__"]): frame for frame in frames}


def test_the_first_program(stored, first):
    actions = np.concatenate([episode["action"] for episode in stored])
    low, high = np.quantile(actions, [0.01, 0.99], axis=0)
    batches, found = list(first["loader"]), {}
    assert batches[0]["image"].shape == (64, 2, 3, 224, 224)
    assert (batches[0]["action"].shape, batches[0]["action"].dtype) == ((64, 8, 7), torch.float32)
    for batch in batches:
        names = zip(batch["language"], batch["__step__"].tolist(), strict=True)
        found.update(zip(names, batch["action"][:, 0].tolist(), strict=True))
    assert sum(len(batch["action"]) for batch in batches) == len(found) == sum(LENGTHS)
    expected = np.clip((actions - low) / (high - low) * 2 - 1, -1, 1)
    np.testing.assert_allclose([found[name] for name in sorted(found)], expected, atol=1e-5)


def test_the_mix(stored, first, tmp_path):
    write_folder(tmp_path / "kitchen", [stored[4:] * 2], "png")  # so there are 180 frames in all
    loader = run("wt.mix(", first)["loader"]
    sources = [name for batch in loader for name in batch["__source__"]]
    assert (len(loader), sources.count("bridge"), sources.count("kitchen")) == (3, 126, 54)
    assert (tmp_path / "bridge.counts").exists()


def test_openvla(stored, first):
    frames = frames_of("openvla", first)
    assert len(frames) == sum(LENGTHS)
    for (number, step), frame in frames.items():
        actions, images = stored[number]["action"].tolist(), stored[number]["observation/image"]
        padded = actions[:1] + actions + [[0] * 6 + actions[-1][6:]] * 7
        assert frame["action"].tolist() == padded[step : step + 9]
        assert frame["action"].dtype == np.float32
        assert frame["image"] == (images[:1] + images)[step : step + 2]
        assert frame["image/mask"].tolist() == [step > 0, True]


def test_octo(stored, first):
    frames = frames_of("octo", first)
    assert len(frames) == sum(LENGTHS)
    for (number, step), frame in frames.items():
        assert frame["action"].shape == (2, 8, 7)
        for slot, start in enumerate([step - 1, step]):
            chunk = stored[number]["action"][start : start + 8].tolist() if start >= 0 else []
            assert frame["action"][slot][frame["loss_mask"][slot]].tolist() == chunk


def test_openpi(stored, first):
    frames = frames_of("openpi", first)
    steps = {(number, step) for number, length in enumerate(LENGTHS) for step in range(length)}
    idle = {(0, step) for step in range(5, 10)} | {(4, 37), (4, 38), (4, 39)}
    assert frames.keys() == steps - idle
    for (number, step), frame in frames.items():
        actions = stored[number]["action"].tolist()
        assert frame["action"].tolist() == (actions + actions[-1:] * 15)[step : step + 16]
        assert frame["image"] == stored[number]["observation/image"][step]


def test_the_example_learns_to_steer(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["train_robot.py", str(tmp_path / "reach")])
    example = runpy.run_path(str(EXAMPLES / "train_robot.py"), run_name="__main__")
    output = capsys.readouterr().out
    steps = sum(len(episode["steps"]) for episode in wt.from_tfds(tmp_path / "reach", "train"))
    assert re.findall(r"(\d+) frames", output) == [str(steps)] * example["EPOCHS"]
    assert int(re.search(r"reaches (\d+) of 20", output)[1]) >= 18

    untrained, rng = example["Policy"](), np.random.default_rng(1)
    assert sum(example["reaches_goal"](untrained, 0.04, rng) for _ in range(20)) <= 2


TF_DATA = """
import json, pathlib, sys
sys.path.insert(0, sys.argv[1])
from robot_pipelines import SOURCES, tf_frames

folder = pathlib.Path(sys.argv[2])
for name, count in json.loads(sys.argv[3]).items():
    frames = tf_frames(folder / name, SOURCES[name], None).take(count).as_numpy_iterator()
    texts = lambda f: {"text": f["text"].decode(), "image": [each.hex() for each in f["image"]]}
    numbers = lambda f: {key: f[key].tolist() for key in f.keys() - {"text", "image"}}
    print(json.dumps([texts(frame) | numbers(frame) for frame in frames]))
"""


def test_both_sides_of_the_benchmark_give_the_same_frames(tmp_path, monkeypatch, tensorflow):
    monkeypatch.syspath_prepend(BENCHMARKS)
    data, pipelines = map(importlib.import_module, ["robot_data", "robot_pipelines"])
    rng, ours = np.random.default_rng(0), {}
    films = [[noise(rng, (2, 2)) for _ in range(18)] for _ in range(9)]
    for name, source in data.SOURCES.items():
        small = source._replace(episodes=6, steps=12, shards=2)
        data.write_source(tmp_path / name, small, films, "png", rng)
        frames = pipelines.our_frames(wt, tmp_path / name, source)
        (ours[name],) = frames.batched(1000).map(pipelines.still_after_the_end)

    counts = json.dumps({name: len(batch["text"]) for name, batch in ours.items()})
    lines = tensorflow(TF_DATA, BENCHMARKS, tmp_path, counts).splitlines()
    for batch, theirs in zip(ours.values(), map(json.loads, lines), strict=True):
        order = sorted(range(len(theirs)), key=batch["text"].__getitem__)
        theirs.sort(key=lambda frame: frame["text"])  # both sorts keep an episode's steps in order
        assert [batch["text"][row] for row in order] == [frame["text"] for frame in theirs]
        images = [[each.hex() for each in batch["image"][row]] for row in order]
        assert images == [frame["image"] for frame in theirs]
        for key in "state", "action", "image/mask", "action/mask":
            expected = np.array([frame[key] for frame in theirs], float)
            np.testing.assert_allclose(batch[key][order].double(), expected, atol=1e-6, err_msg=key)
