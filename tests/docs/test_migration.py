"""The snippets of docs/migration.md run, and all give the same samples."""

import io
import json
import os
import re
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
import webdataset as wds
from conftest import ROOT, skip_outside_ci
from tfrecord.tools.tfrecord2idx import create_index

import wds_tfrec as wt

PAGE = (ROOT / "docs" / "migration.md").read_text(encoding="utf-8")
SNIPPETS = {
    f"{section.splitlines()[0]} {number}": code
    for section in PAGE.split("\n## ")
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", section, re.DOTALL))
}
PIXELS = np.random.default_rng(0).integers(0, 256, (32, 4, 5, 3), np.uint8)
REPORT = """
import json, numpy
print(json.dumps([[numpy.asarray(column).tolist() for column in batch] for batch in loader]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("migration")
    for shard in range(4):
        stem = folder / f"train-{shard}"
        with wt.TFRecordWriter(f"{stem}.tfrecord") as ours, wds.TarWriter(f"{stem}.tar") as tar:
            for label in range(shard * 8, shard * 8 + 8):
                image = io.BytesIO()
                PIL.Image.fromarray(PIXELS[label]).save(image, "PNG")
                ours.write({"image": image.getvalue(), "label": label})
                tar.write({"__key__": str(label), "png": image.getvalue(), "cls": label})
        create_index(f"{stem}.tfrecord", f"{stem}.idx")
    return folder


def run_with_old_peers(code):
    """Their releases can't share an environment with today's, so they lie in a folder."""
    peers = os.environ.get("WDS_TFREC_OLD_PEERS")
    if not peers:
        skip_outside_ci("scripts/test installs older loaders and sets WDS_TFREC_OLD_PEERS")
    command, environment = [sys.executable, "-c", code], {**os.environ, "PYTHONPATH": peers}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_snippet_is_found():
    assert len(SNIPPETS) == PAGE.count("```") // 2 > 0


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(name, folder, monkeypatch, request, capsys):
    monkeypatch.chdir(folder)
    code = SNIPPETS[name] + REPORT
    if "import tensorflow" in code:
        output = request.getfixturevalue("tensorflow")(code)
    elif "wds.Dataset(" in code or "from torchdata" in code:
        output = run_with_old_peers(code)
    else:
        exec(code, {})
        output = capsys.readouterr().out
    batches = json.loads(output.splitlines()[-1])
    assert [len(labels) for _, labels in batches] == [8] * 4
    order = [label for _, labels in batches for label in labels]
    assert sorted(order) == list(range(32)) != order
    images = [image for images, _ in batches for image in images]
    assert images == PIXELS[order].transpose(0, 3, 1, 2).tolist()
