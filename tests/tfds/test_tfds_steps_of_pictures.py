"""What holds for all the pictures or encoded tensors in an episode's steps."""

import gzip
import zlib

import numpy as np
import PIL.Image
import pytest
import torch
from episodes import encoded, read_episodes, write_folder

import wds_tfrec as wt
from wds_tfrec.stages import decoding
from wds_tfrec.tfds import leaf


def describe(folder, old, new):
    path = folder / "features.json"
    path.write_text(path.read_text().replace(old, new))


def test_float_depth_keeps_its_type_through_frames_and_workers(tmp_path):
    depths = np.random.default_rng(0).random((5, 4, 6, 1), np.float32)
    write_folder(tmp_path, [[{"depth": [encoded(each.view(np.uint8)) for each in depths]}]], "png")
    describe(tmp_path, "uint8", "float32")
    describe(tmp_path, '"3"', '"1"')
    episodes = read_episodes(tmp_path).map(lambda episode: {"z": episode["steps"]["depth"]})
    frames = episodes.frames({"z": [0]}).batched(5)
    image = {"z": wt.Image((4, 6), mode="stored")}
    (batch,) = wt.Loader(frames.decode(image))
    assert torch.equal(batch["z"][:, 0, 0], torch.from_numpy(depths[..., 0]))
    (later,) = wt.decode(image)(b | {"__key__": "0"} for b in wt.Loader(frames, num_workers=1))
    assert torch.equal(later["z"], batch["z"])


@pytest.mark.parametrize(
    "decode",
    [
        lambda folder: read_episodes(folder, decode_images=True),
        lambda folder: read_episodes(folder).decode({"steps/image": wt.Image()}),
        lambda folder: read_episodes(folder, steps="rows").decode("pil"),
    ],
)
def test_the_pixel_limit_holds_for_all_steps_together(tmp_path, monkeypatch, decode):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 200)
    picture = encoded(np.zeros((10, 10, 3), np.uint8))
    write_folder(tmp_path, [[{"image": [picture] * steps} for steps in (16, 17)]], "png")
    episodes = iter(decode(tmp_path))
    next(episodes)
    with pytest.raises(wt.DataError, match="record 1.*1,700 pixels in all, and the limit is 1,600"):
        next(episodes)
    assert len(list(read_episodes(tmp_path).decode({"steps/image": wt.Image(4)}))) == 2


def test_encoded_tensors_share_one_limit(monkeypatch):
    monkeypatch.setattr(leaf, "MAX_RECORD_SIZE", 1000)
    steps = leaf.Leaf(("x",), (-1,), "uint8", (-1,), "zlib")
    step = zlib.compress(bytes(500))
    assert steps.read({"x": [[step] * 2]}, 0).shape == (2, 500)
    with pytest.raises(ValueError, match="more than 1,000 bytes with the values before it"):
        steps.read({"x": [[step] * 3]}, 0)


def test_the_gzip_values_of_a_list_share_one_limit(monkeypatch):
    monkeypatch.setattr(decoding, "_MAX_INFLATED_BYTES", 1000)
    step = gzip.compress(bytes(500))
    fitting = {"a.gz": [step] * 2, "b.gz": [step] * 2}
    assert [sample["b.gz"] for sample in wt.decode()([fitting] * 2)] == [[bytes(500)] * 2] * 2
    with pytest.raises(wt.DataError, match="'a.gz'.*more than 1,000 bytes with the values before"):
        list(wt.decode()([{"a.gz": [step] * 3}]))
