"""Wherever a picture is decoded, it is a tensor, and it has the crop of its sample."""

import pickle

import numpy as np
import pytest
import torch
import webdataset as wds
from conftest import ROOT
from pictures import encode, noise
from torchvision.transforms import v2

import wds_tfrec as wt

COUNT = 12
CUT = {"size": 8, "crop": "random", "flip": True, "return_box": True}
IMAGE, MASK = wt.Image(**CUT), wt.Image(mode="mask", **CUT)
BYTES, MASKS = wt.Feature("bytes"), {"masks": MASK}
PIXELS = noise("u1", 3, 150, 200)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("pictures") / "shard"
    with wt.TFRecordWriter(path) as writer:
        for _ in range(COUNT):
            writer.write({"image": encode(PIXELS), "masks": [encode(PIXELS[..., 0])] * 2})
    return path


def features(image):
    return {"image": image, "masks": wt.Feature("bytes", (2,))}


def read(path, image):
    return wt.TFRecordDataset(path, features=features(image))


def cuts(items, key):
    """Each sample's box and flip, from samples or batches. Of its masks, that of the last."""
    rows = []
    for item in items:
        both = np.concatenate(
            [item[f"{key}/box"], np.asarray(item[f"{key}/flipped"])[..., None]], -1
        )
        rows += (both[..., -1, :] if key == "masks" else both).reshape(-1, 5).tolist()
    return list(map(tuple, rows))


def twice(sample):
    return [sample, sample]


def keep(sample):
    return True


WAYS = {
    "declared": lambda path, image, _: read(path, image),
    "declared and counted": lambda path, image, counts: read(path, image).counted(counts),
    "mixed": lambda path, image, _: wt.mix([read(path, image), read(path, image)]),
    "late": lambda path, image, _: read(path, BYTES).decode({"image": image}),
    "unbatched": lambda path, image, _: read(path, image).batched(4).unbatched(),
    "indexed": lambda path, image, _: wt.IndexedDataset(path, features=features(image)),
    "stage": lambda path, image, _: wds.DataPipeline(
        wds.SimpleShardList(str(path)),
        wt.tfrecord_to_samples(features=features(BYTES)),
        wt.decode({"image": image}),
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [None, PIXELS.shape[:2]])
def test_torchvision_transforms_the_picture_of_a_sample(path, tmp_path, way, size):
    sample = next(iter(WAYS[way](path, wt.Image(size), tmp_path / "counts")))
    steps = [v2.RandomInvert(1), v2.ToDtype(torch.float32, scale=True)]
    for transform in v2.Compose(steps), v2.Compose([v2.ToImage(), *steps]):
        assert np.allclose(transform(sample["image"]).permute(1, 2, 0), 1 - PIXELS / 255)


BETWEEN = {
    "nothing": lambda d, _: d,
    "map": lambda d, _: d.map(lambda s: {k: v for k, v in s.items() if k != "__key__"}),
    "shuffle": lambda d, _: d.map(dict).shuffle(5),
    "batched": lambda d, _: d.batched(5),
    "padded": lambda d, _: d.batched(5, pad=True),
    "unbatched": lambda d, _: d.batched(5).unbatched(),
    "repeat": lambda d, _: d.repeat(3),
    "with_epoch": lambda d, _: d.shuffle(5).with_epoch(30),
    "with_epoch after a filter": lambda d, _: d.select(keep).with_epoch(30),
    "counted": lambda d, counts: d.select(keep).counted(counts).shuffle(5).with_epoch(30),
    "mix": lambda d, _: wt.mix([d, d.map(dict)], [1, 3]).with_epoch(30),
}


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("first", ["declared", "late"])
def test_masks_get_the_crop_of_their_picture(path, tmp_path, first, between):
    dataset = BETWEEN[between](WAYS[first](path, IMAGE, None), tmp_path / "counts")
    loader = wt.Loader(dataset.decode(MASKS))
    items = [*loader, *loader]
    seen = cuts(items, "image")
    assert cuts(items, "masks") == seen
    assert len(set(seen)) == (2 * COUNT if between == "padded" else len(seen))


@pytest.mark.parametrize("is_counted", [False, True])
def test_items_follow_a_picture_of_their_record(path, tmp_path, is_counted):
    dataset = read(path, IMAGE).flat_map(twice)
    items = list((dataset.counted(tmp_path / "counts") if is_counted else dataset).decode(MASKS))
    assert cuts(items, "masks") == cuts(items, "image")
    assert (len(items), len(set(cuts(items, "image")))) == (2 * COUNT, COUNT)


@pytest.mark.parametrize("make", ["flat_map", "compose"])
def test_new_samples_share_draws_of_their_own(path, make):
    stage = {"flat_map": twice, "compose": lambda samples: (s for o in samples for s in twice(o))}
    dataset = getattr(read(path, BYTES), make)(stage[make])
    items = list(dataset.decode({"image": IMAGE}).repeat(2).batched(5).decode(MASKS))
    assert cuts(items, "masks") == cuts(items, "image")
    assert len(set(cuts(items, "image"))) == 4 * COUNT


@pytest.mark.parametrize(
    "hide",
    [
        lambda d: d.decode({"image": IMAGE}).compose(wds.shuffle(5)),
        lambda d: d.flat_map(twice).decode({"image": IMAGE}).flat_map(twice),
        lambda d: d.decode({"image": IMAGE}).batched(4).map(lambda b: {"masks": b["masks"][::-1]}),
        lambda d: d.decode({"image": IMAGE}).batched(
            4, lambda rows: {"masks": [rows[-1]["masks"]]}
        ),
        lambda d: d.decode({"image": IMAGE}).listed(4).map(lambda rows: rows[::-1]).unlisted(),
    ],
)
def test_a_crop_that_cannot_be_found_again_is_refused(path, hide):
    dataset = hide(read(path, BYTES))
    with pytest.raises(ValueError, match="'masks' can't get the crop.*another seed than 0"):
        dataset.decode(MASKS)
    for cure in wt.Image(mode="mask", seed=1, **CUT), wt.Image(8, mode="mask"):
        assert next(iter(dataset.decode({"masks": cure})))["masks"].shape[-3:] == (1, 8, 8)


@pytest.mark.parametrize("seed", [1, -1, 2**70 + 1])
def test_only_pictures_of_one_seed_share_their_draws(path, seed):
    dataset = read(path, wt.Image(seed=seed, **CUT))
    same = list(dataset.decode({"masks": wt.Image(mode="mask", seed=seed, **CUT)}))
    assert cuts(same, "masks") == cuts(same, "image")
    other = list(dataset.decode(MASKS))
    assert not set(cuts(other, "masks")) & set(cuts(other, "image"))


@pytest.fixture
def from_tar(tmp_path):
    with wds.TarWriter(url := str(tmp_path / "a.tar")) as writer:
        for number in range(COUNT):
            mask = encode(PIXELS[..., 0])
            writer.write({"__key__": str(number), "image": encode(PIXELS), "mask": mask})
    return wds.DataPipeline(wds.SimpleShardList(url), wds.tarfile_to_samples())


@pytest.mark.parametrize("source", ["tar", "tfrecord"])
@pytest.mark.parametrize(
    "between",
    [wds.shuffle(5), wds.batched(5), wds.map(lambda sample: pickle.loads(pickle.dumps(sample)))],
)
def test_webdataset_stages_share_a_crop(path, from_tar, source, between):
    if source == "tar":
        listed = wds.map(lambda sample: {**sample, "masks": [sample["mask"]] * 2})
        stages = [from_tar, listed, wt.decode({"image": IMAGE})]
    else:
        stages = [wds.SimpleShardList(str(path)), wt.tfrecord_to_samples(features=features(IMAGE))]
    without_key = wds.map(lambda sample: {k: v for k, v in sample.items() if k != "__key__"})
    pipeline = wds.DataPipeline(*stages, without_key, between, wt.decode(MASKS))
    items = [*pipeline, *pipeline]
    assert cuts(items, "masks") == cuts(items, "image")
    assert len(set(cuts(items, "image"))) == 2 * COUNT


def test_the_stage_blames_the_data_only_for_bad_pictures(from_tar):
    spoil = wds.map(lambda s: {**s, "image": b"junk"} if s["__key__"] == "3" else s)
    with pytest.raises(wt.DataError, match="a.tar: sample '3': feature 'image': not an image"):
        list(wds.DataPipeline(from_tar, spoil, wt.decode({"image": IMAGE})))
    lenient = wt.decode({"image": IMAGE}, handler=wds.ignore_and_continue)
    keys = [sample["__key__"] for sample in wds.DataPipeline(from_tar, spoil, lenient)]
    assert keys == [str(number) for number in range(COUNT) if number != 3]
    with pytest.raises(ValueError, match="a decode of its own"):
        wt.decode({"image": IMAGE}, "pil")
    with pytest.raises(TypeError, match="takes a dict such as"):
        wt.decode({"image": "pil"})


def test_the_documented_program_aligns_a_list_of_masks(path):
    page = (ROOT / "docs" / "images.md").read_text()
    source = page.split("## Pictures and their masks")[1].split("```")[1].removeprefix("python")
    exec(source, names := {"wt": wt, "urls": path})
    sample = next(iter(names["dataset"]))
    assert sample["masks"].shape == (2, 1, 512, 512)
    assert np.corrcoef(sample["image"][0].ravel(), sample["masks"][1].ravel())[0, 1] > 0.7


@pytest.mark.parametrize(
    "chain",
    [
        lambda d, _: wt.mix([d, d.rename(depth="depth")]).shuffle(4),
        lambda d, counts: d.counted(counts).shuffle(4),
        lambda d, _: d.frames({"depth": [0]}),
    ],
    ids=["mix", "counted", "frames"],
)
def test_16_bit_pictures_pass_through_verbs_that_move_rows(tmp_path, chain):
    depth = noise("u2", 1)[..., 0]
    with wt.TFRecordWriter(path := tmp_path / "shard") as writer:
        for _ in range(COUNT):
            writer.write({"depth": encode(depth)})
    dataset = wt.TFRecordDataset(path, features={"depth": wt.Image(depth.shape, mode="stored")})
    batch = next(iter(chain(dataset, tmp_path / "counts").batched(4)))
    assert batch["depth"].dtype == torch.uint16 and (batch["depth"].numpy() == depth).all()
