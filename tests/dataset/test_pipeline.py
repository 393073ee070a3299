"""The verbs, decoding, hooks, and our stages inside webdataset's own pipelines."""

import gzip
import io
import json
import pickle
import random
from itertools import islice

import numpy as np
import PIL.Image
import pytest
import torch
import webdataset as wds
from shards import ID, flat, ids, plain, steps, write_shards
from torch.utils.data import DataLoader, get_worker_info

import wds_tfrec as wt


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("even"), [10] * 12)


def picture(number, kind="PNG"):
    stream = io.BytesIO()
    pixels = np.random.default_rng(number).integers(0, 256, (12, 16, 3), np.uint8)
    PIL.Image.fromarray(pixels).save(stream, kind)
    return stream.getvalue()


def written(path, samples):
    with wt.TFRecordWriter(path) as writer:
        for sample in samples:
            writer.write(sample)
    return path


def test_samples_come_in_file_order_with_their_origin(urls):
    samples = list(wt.TFRecordDataset(urls))
    assert flat(steps(samples)) == list(range(120))
    assert (samples[23]["__key__"], samples[23]["__url__"], samples[23]["name"]) == (
        "2:3",
        urls[2],
        b"n23",
    )
    shuffled = {ids(s)[0]: s["__key__"] for s in wt.TFRecordDataset(urls).shuffle(9)}
    assert shuffled == {n: f"{n // 10}:{n % 10}" for n in range(120)}


def test_verbs_return_new_datasets_and_act_as_webdatasets_do(urls):
    def chain(source):
        return (
            source.select(lambda s: s["id"] % 2)
            .map(lambda s: {**s, "double": s["id"] * 2})
            .map_dict(name=bytes.decode)
            .rename(text="title;name")
            .to_tuple("text double __key__")
            .map_tuple(str.upper, int)
        )

    base = wt.TFRecordDataset(urls, features={**ID, "name": wt.Feature("bytes")})
    assert list(chain(base)) == list(chain(wds.FluidWrapper(list(base))))
    assert next(iter(chain(base))) == ("N1", 2, "0:1")
    assert len(list(base)) == 120


def test_collation(urls):
    def vary(sample):
        return {
            "n": int(sample["id"]),
            "deep": {"x": np.ones(2, np.float32), "s": "t"},
            "t": torch.ones(1),
        }

    batch = next(iter(wt.TFRecordDataset(urls, features=ID).map(vary).batched(2)))
    assert plain(batch) == {
        "n": ("torch.int64", [0, 1]),
        "deep": {"x": ("torch.float32", [[1, 1], [1, 1]]), "s": ["t", "t"]},
        "t": ("torch.float32", [[1], [1]]),
        "__key__": ["0:0", "0:1"],
    }
    *_, last = wt.TFRecordDataset(urls[0]).to_tuple("name").batched(4, pad=True)
    assert plain(last) == ([b"n8", b"n9", b"n9", b"n9"], ("torch.bool", [True, True, False, False]))


@pytest.mark.parametrize("features", [None, {"v": wt.Feature("int64", (-1,))}])
def test_ragged_values_say_what_to_declare(tmp_path, features):
    dataset = wt.TFRecordDataset(
        written(tmp_path / "r", [{"v": [1]}, {"v": [1, 2]}]), features=features
    )
    with pytest.raises(ValueError, match=r"\['v'\].*\(1,\) to \(2,\).*pad_to"):
        list(dataset.batched(2))
    [batch] = dataset.pad_to({"v": 3}, value=-1).batched(2)
    assert (batch["v"].tolist(), batch["v/length"].tolist()) == ([[1, -1, -1], [1, 2, -1]], [1, 2])
    with pytest.raises(wt.DataError, match="record 1.*'v'"):
        list(dataset.pad_to({"v": 1}).batched(2))


def test_values_of_every_kind_fail_to_batch_with_advice(data, public):
    for path in (data / "values.tfrecord", public / "tfx/taxi/data_tfrecord-00000-of-00012.gz"):
        with pytest.raises(ValueError, match="Feature"):
            list(wt.TFRecordDataset(path).batched(200))


FEATURES = {
    "id": wt.Feature("int32"),
    "name": wt.Feature("str"),
    "tokens": wt.Feature("int64", (-1,)),
    "weight": wt.Feature("bfloat16", (2,), default=0.5),
    "image": wt.Image(8, crop="random", flip=True),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    "before, after",
    [
        (lambda d: d, lambda d: d.batched(8)),
        (
            lambda d: d.rename(x="image").to_tuple("x", "tokens", "__key__"),
            lambda d: d.batched(8, pad=True),
        ),
        (lambda d: d.repeat(2), lambda d: d.batched(7, partial=False)),
        (lambda d: d.with_epoch(75), lambda d: d.batched(8)),
    ],
)
def test_the_fast_path_gives_the_general_paths_batches(tmp_path, threads, ranks, before, after):
    samples = [
        {"id": n, "name": f"é{n}", "tokens": list(range(n % 5 + 1)), "image": picture(n, "JPEG")}
        for n in range(61)
    ]
    samples[9]["id"], samples[30]["image"], samples[31]["tokens"] = [1, 2], b"no image", [1] * 9
    options = {
        "features": FEATURES,
        "rank": 0,
        "world_size": ranks,
        "handler": wds.ignore_and_continue,
    }
    head = wt.TFRecordDataset(written(tmp_path / "f", samples), **options).shuffle(20)
    head = before(head.pad_to({"tokens": 6}))
    fast, general = after(head), after(head.map(lambda sample: sample))
    assert "fast path: yes" in repr(fast)
    assert "fast path: no, since map takes one sample at a time" in repr(general)
    expected = list(map(plain, wt.Loader(general, num_threads=1)))
    assert list(map(plain, wt.Loader(fast, num_threads=threads))) == expected
    general.set_epoch(0)
    assert list(map(plain, wt.Loader(general, num_threads=threads))) == expected


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_threads_never_change_the_output(tmp_path, compression):
    with wt.ShardWriter(tmp_path / "s-%02d", maxcount=900, compression=compression) as writer:
        for number in range(4000):
            writer.write({"id": number, "filler": bytes(number % 7 * 900)})
    dataset = wt.TFRecordDataset(tmp_path / "s-*", features=ID).shuffle(700).batched(64)
    expected = steps(wt.Loader(dataset, num_threads=1))
    assert sorted(flat(expected)) == list(range(4000))
    dataset.set_epoch(0)
    assert steps(wt.Loader(dataset, num_threads=4)) == expected


def test_users_functions_stay_off_the_pool(urls):
    import threading

    names = set()
    dataset = wt.TFRecordDataset(
        urls, parse=lambda _: names.add(threading.current_thread().name) or {}
    )
    assert len(list(wt.Loader(dataset.shuffle(9), num_threads=4))) == 120
    assert names == {threading.current_thread().name}


def test_shuffling_is_repeatable_and_mixes_shards(tmp_path):
    by_class = write_shards(tmp_path, [200] * 16)

    def batches(seed, **options):
        return list(wt.TFRecordDataset(by_class, seed=seed, **options).shuffle(64).batched(64))

    assert steps(batches(1)) == steps(batches(1)) != steps(batches(2))
    assert min(len(batch["label"].unique()) for batch in batches(1)) >= 13
    assert steps(batches(1, interleave=8)) == steps(batches(1))  # there are no lanes here
    assert max(len(b["label"].unique()) for b in batches(1, shardshuffle=False)) == 2


def test_a_shuffle_limited_in_bytes_moves_records_no_further(tmp_path):
    path = written(tmp_path / "big", [{"id": n, "x": bytes(10_000)} for n in range(200, 300)])
    order = flat(
        steps(wt.TFRecordDataset(path, split_by="shards").shuffle(1000, max_bytes=100_000))
    )
    assert order != sorted(order)
    assert max(abs(number - due) for due, number in enumerate(order, 200)) < 10


def test_map_with_rng_depends_on_seed_epoch_and_record_alone(urls):
    def draws(epoch, workers=0, seed=0):
        dataset = wt.TFRecordDataset(urls, features=ID, seed=seed).shuffle(9).to_tuple("id")
        loader = wt.Loader(
            dataset.map(lambda t, rng: (int(t[0]), rng.random()), rng=True), num_workers=workers
        )
        loader.set_epoch(epoch)
        return dict(loader)

    assert draws(0) == draws(0, workers=2)
    assert len({*draws(0).values(), *draws(1).values(), *draws(0, seed=1).values()}) == 360


def test_decode_goes_by_content_and_never_unpickles(tmp_path):
    array = io.BytesIO()
    np.save(array, np.arange(3))
    sample = {
        "image/encoded": picture(0),
        "frames": [picture(1), picture(2, "GIF")],
        "meta.json": json.dumps({"a": 1}),
        "txt": "é",
        "x.npy": array.getvalue(),
        "id": b"a17",
        "caption": b"BM is no bitmap",
        "state.pkl": pickle.dumps([1]),
        "n": 3,
    }
    dataset = wt.TFRecordDataset(written(tmp_path / "d", [sample]))
    [decoded] = dataset.decode("pil")
    assert [image.size for image in (decoded["image/encoded"], *decoded["frames"])] == [
        (16, 12)
    ] * 3
    assert (decoded["meta.json"], decoded["txt"], decoded["x.npy"].tolist()) == (
        {"a": 1},
        "é",
        [0, 1, 2],
    )
    assert all(decoded[key] == sample[key] for key in ("id", "caption", "state.pkl"))
    [only] = dataset.decode("rgb8", only="frames")
    assert (only["image/encoded"], only["frames"][0].shape) == (picture(0), (12, 16, 3))


@pytest.mark.parametrize("spec", sorted(wds.autodecode.imagespecs))
def test_image_specs_give_what_webdataset_gives(tmp_path, spec):
    [sample] = wt.TFRecordDataset(written(tmp_path / "d", [{"image": picture(0)}])).decode(spec)
    expected = wds.imagehandler(spec)(".png", picture(0))
    assert isinstance(sample["image"], PIL.Image.Image if "pil" in spec else type(expected))
    np.testing.assert_array_equal(np.asarray(sample["image"]), np.asarray(expected), strict=True)


def test_errors_of_stages_name_the_record(tmp_path):
    path = written(tmp_path / "d", [{"image": picture(0)}, {"image": picture(1)[:60]}])
    with pytest.raises(wt.DataError, match=r"/d, record 1, byte offset \d+: .*'image'"):
        list(wt.TFRecordDataset(path).decode("pil"))
    with pytest.raises(KeyError) as caught:
        list(wt.TFRecordDataset(path).to_tuple("image").map(lambda t: {}[t]))
    assert caught.value.__notes__ == [f"In map, for {path}, record 0, byte offset 0"]
    assert len(list(wt.TFRecordDataset(path).decode("pil", handler=wds.ignore_and_continue))) == 1


def through_workers(dataset, workers=2):
    return flat(steps(DataLoader(dataset, batch_size=None, num_workers=workers)))


def test_shard_selection_runs_once_and_replaces_the_split_by_rank(urls):
    calls = []
    dataset = wt.TFRecordDataset(urls, rank=1, world_size=4, equal_steps=False).shuffle(5)
    dataset.shard_selection = lambda given: calls.append(given) or given[:3]
    assert sorted(through_workers(dataset)) == list(range(30))
    assert calls == [urls]
    with pytest.raises(ValueError, match="returned every shard.*world_size=1"):
        list(wt.TFRecordDataset(urls, rank=1, world_size=4, shard_selection=list).with_epoch(5))
    with pytest.raises(ValueError, match="not given"):
        dataset.shard_selection = lambda given: ["other"]


def test_shard_shuffle_may_reorder_or_choose(urls):
    shuffled = wt.TFRecordDataset(
        urls, shard_shuffle=lambda given: random.sample(given, len(given))
    )
    order = through_workers(shuffled)
    assert sorted(order) == list(range(120))
    assert {n // 10 % 2 for n in order[::2]} == {0}
    assert order[::2] != sorted(order[::2])

    def choose(given):
        return given[get_worker_info().id * 2 :][:2]

    assert sorted(through_workers(wt.TFRecordDataset(urls, shard_shuffle=choose))) == list(
        range(40)
    )


def test_our_stages_in_a_real_data_pipeline(tmp_path):
    with wt.ShardWriter(tmp_path / "s-%d", maxcount=5) as writer:
        for number in range(40):
            writer.write({"id": number, "image": picture(number)})
    seen, keys = [], set()
    for rank in range(2):
        pipeline = wds.DataPipeline(
            wds.SimpleShardList(f"{tmp_path}/s-{{0..7}}"),
            wt.split_by_core(rank=rank, world_size=2),
            wds.split_by_worker,
            wt.tfrecord_to_samples(),
            wds.shuffle(10),
            wt.decode("rgb8"),
            wds.batched(5),
        )
        for batch in wt.Loader(pipeline, num_workers=2):
            assert batch["image"].shape == (5, 12, 16, 3)
            seen += ids(batch)
            keys.update(batch["__key__"])
    assert sorted(seen) == list(range(40))
    assert len(keys) == 40


def test_tfrecord_to_samples_reports_damage(data):
    shards = [{"url": str(data / "bad" / "flipped-payload.tfrecord")}, {"url": "absent"}]
    with pytest.raises(wt.DataError, match="record 1"):
        list(wt.tfrecord_to_samples()(shards))
    errors = []
    assert (
        len(list(wt.tfrecord_to_samples(handler=lambda e: errors.append(e) or True)(shards))) == 4
    )
    assert [type(error) for error in errors] == [wt.DataError, FileNotFoundError]


def test_the_rank_comes_from_the_environment_last(urls, monkeypatch):
    dataset = wt.TFRecordDataset(urls)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert flat(steps(dataset)) == list(range(60, 90))
    assert flat(steps(islice(wt.TFRecordDataset(urls, rank=0, world_size=2), 2))) == [0, 1]
    assert list(wt.split_by_core()(range(8))) == [2, 6]
    with pytest.raises(RuntimeError, match="init_process_group"):
        wt.gather([1])
    for wrong in ({"rank": 1}, {"rank": 2, "world_size": 2}):
        with pytest.raises(ValueError, match="go together"):
            wt.TFRecordDataset(urls, **wrong)


def test_nested_values_are_padded_batched_and_unbatched(urls):
    def nest(sample):
        return {"objects": {"box": np.ones((sample["id"] % 2 + 1, 2), np.int8), "none": {}}}

    dataset = wt.TFRecordDataset(urls, features=ID).map(nest).pad_to({"objects/box": 2})
    assert plain(next(iter(dataset.batched(3).unbatched()))) == {
        "objects": {"box": ("torch.int8", [[1, 1], [0, 0]]), "none": {}},
        "objects/box/length": ("torch.int64", 1),
        "__key__": "0:0",
    }


def test_a_large_buffer_mixes_more_shards(tmp_path):
    dataset = wt.TFRecordDataset(write_shards(tmp_path, [50] * 40)).shuffle(640)
    assert len(next(iter(dataset.batched(640)))["label"].unique()) == 40


@pytest.mark.parametrize("threads", [1, 3])
def test_a_handler_that_stops_does_so_at_the_damaged_record(tmp_path, threads):
    urls = write_shards(tmp_path, [30] * 3, first=200)
    with open(urls[1], "r+b") as file:
        file.seek(len(file.read()) // 30 * 4 + 20)
        file.write(b"!")
    dataset = wt.TFRecordDataset(urls, interleave=3, handler=wds.ignore_and_stop)
    expected = [200 + 30 * shard + number for number in range(5) for shard in range(3)][:13]
    assert flat(steps(wt.Loader(dataset, num_threads=threads))) == expected


@pytest.mark.parametrize("form", ["batched", "inside a list", "not batched"])
def test_big_endian_arrays_become_tensors(urls, form):
    def convert(sample):
        array = np.array([sample["id"], 258], ">i2")
        return {"value": [array] if form == "inside a list" else array}

    dataset = wt.TFRecordDataset(urls[0], features=ID).map(convert)
    if form == "not batched":
        values = [sample["value"] for sample in wt.Loader(dataset)]
    else:
        [batch] = dataset.batched(10)
        values = [row[0] for row in batch["value"]] if form == "inside a list" else batch["value"]
    assert [(v.dtype, v.tolist()) for v in values] == [(torch.int16, [n, 258]) for n in range(10)]


def test_a_batch_of_one_big_endian_array(urls):  # NumPy keeps the byte order only of a lone array
    dataset = wt.TFRecordDataset(urls[0], features=ID).map(lambda _: {"v": np.array([258], ">i2")})
    assert next(iter(dataset.batched(1)))["v"].tolist() == [[258]]


def test_padding_never_turns_into_data(urls):
    padded = wt.TFRecordDataset(urls[0], features=ID).batched(8, pad=True)
    assert flat(steps(padded.unbatched())) == list(range(10))
    assert [numbers[mask].tolist() for numbers, mask in padded.to_tuple("id")] == [
        [*range(8)],
        [8, 9],
    ]


def test_an_error_in_a_predicate_never_ends_the_epoch_quietly(urls):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(wt.TFRecordDataset(urls).select(lambda _: next(iter(()))))


def test_each_round_of_a_repeat_draws_anew(urls):
    assert (
        len(set(wt.TFRecordDataset(urls[0]).repeat(2).map(lambda _, rng: rng.random(), rng=True)))
        == 20
    )


def test_hooks_tell_apart_a_url_that_is_listed_twice(urls):
    dataset = wt.TFRecordDataset([urls[0], urls[0]], shard_selection=lambda given: given[1:])
    assert next(iter(dataset))["__key__"] == "1:0"


def test_decode_limits_what_it_inflates(tmp_path):
    path = written(
        tmp_path / "d",
        [{"a.txt.gz": gzip.compress(b"hi")}, {"a.gz": gzip.compress(bytes(1 << 20)) * 257}],
    )
    samples = iter(wt.TFRecordDataset(path).decode())
    assert next(samples)["a.txt.gz"] == "hi"
    with pytest.raises(wt.DataError, match="record 1.*limit"):
        next(samples)


@pytest.mark.parametrize(
    "options",
    [
        {"handler": "warn"},
        {"max_skips": None},
        {"split_by": "rows"},
        {"interleave": 0},
        {"length": -1},
    ],
)
def test_wrong_options_fail_at_once(urls, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        wt.TFRecordDataset(urls, **options)


def test_memory_is_reused_only_when_no_batch_refers_to_it(tmp_path):
    path = written(tmp_path / "wide", [{"id": n, "v": [n] * 20_000} for n in range(200)])
    features = {**ID, "v": wt.Feature("int64", (20_000,))}
    loader = wt.Loader(wt.TFRecordDataset(path, features=features).batched(4), num_threads=2)
    kept = [batch["v"][1, -3:] for batch in loader if batch["id"][0] % 40 == 0]
    assert [row.tolist() for row in kept] == [[n] * 3 for n in range(1, 200, 40)]
