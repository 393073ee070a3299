import io
import random
import threading

import numpy as np
import PIL.Image
import pytest
import torch
import webdataset as wds
from episodes import encoded, noise
from shards import assert_resumes_everywhere, plain

import wds_tfrec as wt

COUNT = 11
FEATURES = {
    "id": wt.Feature("int64"),
    "one": wt.Feature("bytes"),
    "clip": wt.Feature("bytes", (3, 2)),
}
CUT = wt.Image((6, 8), crop="random", flip=True, return_box=True)


def pixels_of(data):
    if isinstance(data, list):
        return np.array([pixels_of(each) for each in data])
    return np.array(PIL.Image.open(io.BytesIO(data))).transpose(2, 0, 1)


@pytest.fixture(scope="module", params=["png"])
def path(request, tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("pictures") / "shard", np.random.default_rng(0)
    with wt.TFRecordWriter(path) as writer:
        for number in range(COUNT):
            one, *clip = (noise(rng, (40, 48), request.param) for _ in range(7))
            writer.write({"id": number, "one": one, "clip": clip})
    return path


@pytest.fixture
def samples(path):
    return wt.TFRecordDataset(path, features=FEATURES)


def changed(number, **values):
    return lambda sample: {**sample, **values} if sample["id"] == number else sample


def run(dataset, threads=1, **options):
    dataset.set_epoch(0)
    return [plain(batch) for batch in wt.Loader(dataset, num_threads=threads, **options)]


def boxes_of(dataset, key="one", **options):
    batches = wt.Loader(dataset, **options)
    return [tuple(box) for batch in batches for box in batch[f"{key}/box"].reshape(-1, 4).tolist()]


@pytest.mark.parametrize("threads", [1, 3])
def test_pixels_are_pillows_in_the_shape_of_the_lists(samples, threads):
    images = {"one": wt.Image(), "clip": wt.Image((40, 48))}
    (batch,) = wt.Loader(samples.decode(images).batched(COUNT), num_threads=threads)
    for row, (stored, decoded) in enumerate(zip(samples, samples.decode(images), strict=True)):
        for key in images:
            assert decoded[key].dtype == torch.uint8
            assert np.array_equal(decoded[key], pixels_of(stored[key]))
            assert np.array_equal(batch[key][row], decoded[key])
    assert batch["clip"].shape == (COUNT, 3, 2, 3, 40, 48)


@pytest.mark.parametrize("path", ["png", "jpeg"], indirect=True)
@pytest.mark.parametrize("pad", [False, True])
def test_the_same_on_any_threads_and_either_side_of_batched(samples, pad):
    images = {"one": CUT, "clip": CUT}
    expected = run(samples.decode(images).map(dict).batched(4, pad=pad))
    assert len(expected) == 3
    for threads in 1, 3:
        assert run(samples.decode(images).map(dict).batched(4, pad=pad), threads) == expected
        assert run(samples.decode(images).batched(4, pad=pad), threads) == expected
        assert run(samples.map(dict).batched(4, pad=pad).decode(images), threads) == expected


def test_a_batch_is_shared_among_threads(samples, monkeypatch):
    columns, meeting, seen = wt.Image.columns, threading.Barrier(2, timeout=60), set()

    def watched(image, key, pictures, seeds):
        is_alone = len(pictures) == 1  # the first tells how much room the batch needs
        if not is_alone and threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            meeting.wait()
        return columns(image, key, pictures, seeds)

    monkeypatch.setattr(wt.Image, "columns", watched)
    run(samples.decode({"clip": CUT}).batched(COUNT), threads=2)
    assert len(seen) == 2


def test_the_pictures_of_a_sample_share_their_box_and_flip(samples):
    (batch,) = samples.decode({"clip": CUT}).batched(COUNT)
    boxes, flips = batch["clip/box"].flatten(1, 2), batch["clip/flipped"].flatten(1)
    assert (boxes == boxes[:, :1]).all() and (flips == flips[:, :1]).all()
    assert len(boxes[:, 0].unique(dim=0)) == COUNT and 0 < flips[:, 0].sum() < COUNT


@pytest.mark.parametrize(
    "chain",
    [
        lambda d: d.repeat(2).batched(4),
        lambda d: d.flat_map(lambda sample: [sample] * 2).batched(4),
        lambda d: d.repeat(2).batched(2).batched(1),
        lambda d: d.repeat(2).compose(lambda items: ({"one": s["one"]} for s in items)),
        lambda d: d.repeat(2).batched(4).compose(lambda batches: batches),
        lambda d: d.batched(4).map(lambda batch: {"one": batch["one"] * 2}),
    ],
    ids=["passes", "items", "batches of batches", "compose", "compose of batches", "more rows"],
)
def test_each_sample_gets_a_crop_of_its_own(samples, chain):
    assert len(set(boxes_of(chain(samples).decode({"one": CUT})))) == 2 * COUNT


def test_crops_differ_between_epochs_and_between_ranks_that_lost_their_origins(path):
    def boxes(rank, epoch):
        own = wt.TFRecordDataset(
            path, features=FEATURES, rank=rank, world_size=2, equal_steps=False
        )
        dataset = own.compose(lambda items: ({"one": s["one"]} for s in items)).decode({"one": CUT})
        dataset.set_epoch(epoch)
        return [tuple(sample["one/box"]) for sample in dataset]

    assert len({*boxes(0, 0), *boxes(1, 0), *boxes(0, 1), *boxes(1, 1)}) == 2 * COUNT


def test_crops_repeat_after_a_resume(samples):
    assert_resumes_everywhere(
        lambda: wt.Loader(samples.shuffle(5).decode({"clip": CUT}).batched(3))
    )


def test_threads_leave_the_draws_of_a_function_before_it_alone(samples):
    drawn = samples.map(lambda sample: {**sample, "draw": random.random()})
    dataset = drawn.decode({"clip": CUT}).batched(3)
    assert run(dataset, 3, num_workers=1) == run(dataset, 1, num_workers=1)


def test_batches_that_are_all_padding(samples):
    batches = list(samples.batched(8, pad=True).with_epoch(3).decode({"clip": CUT}))
    assert [int(batch["__mask__"].sum()) for batch in batches] == [8, 3, 0]
    assert {batch["clip"].shape for batch in batches} == {(8, 3, 2, 3, 6, 8)}


def test_paths_and_missing_cameras(samples):
    def nested(sample):
        return {"cameras": {"top": sample["one"], "wrist": [b"", sample["one"]]}}

    images = {"cameras/top": wt.Image(8), "cameras/wrist": wt.Image(4, missing="zeros")}
    (batch,) = wt.Loader(samples.map(nested).decode(images).batched(COUNT), num_threads=2)
    assert batch["cameras"]["top"].shape == (COUNT, 3, 8, 8)
    assert batch["cameras/wrist/present"].tolist() == [[False, True]] * COUNT
    assert batch["cameras"]["wrist"].flatten(2).any(2).tolist() == [[0, 1]] * COUNT


def test_an_empty_list(samples):
    (batch,) = samples.map(lambda _: {"clip": []}).decode({"clip": CUT}).batched(COUNT)
    assert batch["clip"].shape == (COUNT, 0, 3, 6, 8) and batch["clip"].dtype == torch.uint8


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("size", [None, 4])
def test_a_bad_picture_names_its_record(samples, threads, size):
    good = next(iter(samples))["one"]
    dataset = samples.map(changed(6, clip=[[good, good], [good, b"junk"], [good, good]]))
    dataset = dataset.decode({"clip": CUT})
    with pytest.raises(wt.DataError, match="shard, record 6, .*'clip'.*not an image"):
        run(dataset.batched(size) if size else dataset, threads)


def test_the_handler_loses_a_sample_before_batched_and_a_batch_after_it(samples):
    errors = []
    options = {"handler": lambda error: errors.append(error) or True}
    damaged = samples.map(changed(6, one=b"junk"))
    for dataset, lost in [
        (damaged.decode({"one": CUT}, **options).batched(4), [6]),
        (damaged.batched(4).decode({"one": CUT}, **options), [4, 5, 6, 7]),
    ]:
        loader = wt.Loader(dataset)
        found = torch.cat([batch["id"] for batch in loader]).tolist()
        assert found == [number for number in range(COUNT) if number not in lost]
        assert loader.stats()["lost"] == len(lost)
    assert [error.record for error in errors] == [6, 6]
    assert len(list(damaged.decode({"one": CUT}, handler=wds.ignore_and_stop))) == 6


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("image", "message"),
    [(wt.Image(), "give the Image a size"), (wt.Image(4, mode="stored"), "can't share a batch")],
)
def test_pictures_that_cannot_be_stacked(samples, threads, image, message):
    grey = encoded(np.zeros((5, 5), np.uint8))
    dataset = samples.map(lambda s: {**s, "one": grey} if s["id"] >= 8 else s)
    with pytest.raises(wt.DataError, match=f"record 8, .*{message}"):
        run(dataset.decode({"one": image}).batched(COUNT), threads)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {"one": np.zeros((4, 4, 3), np.uint8)}, "decode_images=False"),
        (lambda s: {"one": (s["one"], s["one"])}, "has tuple"),
        (lambda s: {"one": [s["one"]] * (1 + s["id"] % 2)}, "differ in length"),
        (lambda s: {"two": s["one"]}, "no 'one'; the sample has"),
        (lambda s: (s["one"],), "before to_tuple"),
        (lambda s: {**s, "one/box": 0}, "would overwrite"),
    ],
)
def test_values_that_are_not_pictures(samples, change, message):
    with pytest.raises(ValueError, match=message):
        list(samples.map(change).decode({"one": CUT}).batched(2))


@pytest.mark.parametrize("images", [{}, {"one": "pil"}, {0: CUT}])
def test_a_bad_dict_fails_where_it_is_written(samples, images):
    with pytest.raises(TypeError, match="takes a dict such as"):
        samples.decode(images)
