import gzip
import io
import json
import shutil
import subprocess
import sys
import zlib

import numpy as np
import PIL.Image
import pytest
from servers import HttpServer
from shards import write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main, sampling
from wds_tfrec.format import parse_example
from wds_tfrec.format.protos import message_classes


@pytest.fixture
def inspect(capsys):
    def run(*arguments, status=0):
        assert main(["inspect", "--json", *map(str, arguments)]) == status
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(sampling, "_LOCAL", (1 << 20, 4, 1 << 16))
    monkeypatch.setattr(sampling, "_REMOTE", (1 << 20, 4, 1 << 16))


def write(path, records):
    with wt.TFRecordWriter(path) as writer:
        for record in records:
            writer.write(record)
    return path


def declared(report):
    names = {}
    exec(report["declaration"], names)
    return names["features"]


def load(path, report):
    return list(wt.TFRecordDataset(str(path), features=declared(report)))


def contents(report):
    return {feature["name"]: feature["content"] for feature in report["features"]}


def picture(mode, size, format="PNG"):
    PIL.Image.new(mode, size).save(encoded := io.BytesIO(), format)
    return encoded.getvalue()


def count_loading_declarations(inspect, folder, prefix=""):
    rows = [line.split("\t") for line in (folder / "expected.tsv").read_text().splitlines()[1:]]
    loaded = 0
    for name, compression, records, _ in (row for row in rows if row[0].startswith(prefix)):
        report = inspect(folder / name)
        assert (report["compression"], report["records"]) == ([compression], int(records)), name
        if report["declaration"]:
            assert len(load(folder / name, report)) == int(records), name
            loaded += 1
    return loaded


def test_declarations_load_all_our_shards(inspect, data):
    assert count_loading_declarations(inspect, data) == 13


def test_declarations_load_all_public_shards(inspect, public):
    assert count_loading_declarations(inspect, public.parent, "public/") == 10


def test_kinds_lengths_and_presence(inspect, data):
    report = inspect(data / "values.tfrecord")
    assert {f["name"]: (f["kinds"], f["lengths"], f["present"]) for f in report["features"]} == {
        "box": (["float32"], [0, 3], 3),
        "id": (["bytes"], [1, 1], 4),
        "n": (["int64"], [1, 1], 4),
        "tags": (["bytes"], [1, 3], 2),
        "名前/x.y": (["int64"], [2, 2], 1),
    }
    assert (report["sampled"], report["records_accuracy"]) == (False, "exact")


def test_tensors_are_declared_with_their_dtype_and_shape(inspect, data):
    report = inspect(data / "tensors.tfrecord")
    assert contents(report)["float16"] == "serialized tensor of float16, shape [2, 3]"
    (sample,) = load(data / "tensors.tfrecord", report)
    assert sample["int32"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (sample["scalar"], sample["string"]) == (7, [b"a", b"bc"])


def test_likely_content(inspect, tmp_path):
    floats = np.linspace(1, 2, 24, dtype="float32")
    records = [
        {
            "photo": picture("RGB", (5 + n, 4), "JPEG"),
            "mask": picture("P", (6, 4)),
            "sometimes": picture("RGB", (2, 2)) if n else b"",
            "raw": floats.tobytes(),
            "packed": zlib.compress(floats.tobytes()),
            "shape": [2, 3, 4],
            "hash": bytes(range(n, n + 16)),
            "words": "BM x^ é",
        }
        for n in range(3)
    ]
    report = inspect(path := write(tmp_path / "s", records))
    guess = "likely a raw array, perhaps float32 [2, 3, 4]"
    assert contents(report) == {
        "photo": "JPEG; 5 to 7 wide, 4 high; RGB",
        "mask": "PNG; 6 wide, 4 high; P",
        "sometimes": "mixed: 2 PNG, 1 text",
        "raw": f"binary, 96 bytes; {guess}",
        "packed": f"zlib, inflating to 96 bytes; {guess}",
        "shape": "2 to 4",
        "hash": "binary, 16 bytes",
        "words": "text, such as 'BM x^ é'",
    }
    sample = load(path, report)[2]
    assert sample["raw"].tolist() == sample["packed"].tolist() == floats.reshape(2, 3, 4).tolist()
    assert (sample["photo"].shape, sample["mask"].shape) == ((3, 4, 7), (1, 4, 6))


def test_any_key_gives_valid_python_and_plain_text(inspect, tmp_path, capsys):
    keys = ["", '"', "'''", "a\\", "a\nb", "\x1b[2J", "\u202e\u2028", "\0", '": exit(), "', "名😀"]
    left_out = {"__key__": 1, "mixed\n": 1}
    records = [dict.fromkeys(keys, "\x1b[31m") | left_out, dict.fromkeys([*keys, "mixed\n"], "")]
    report = inspect(path := write(tmp_path / "s", records))
    assert sorted(declared(report)) == sorted(keys)
    assert [load(path, report)[0][key] for key in keys] == ["\x1b[31m"] * len(keys)
    assert main(["inspect", str(path)]) == 0
    text = capsys.readouterr().out
    assert text.replace("\n", "").isprintable()
    assert text.endswith(report["declaration"] + "\n")


def test_a_name_in_both_context_and_feature_lists(inspect, tmp_path):
    example, feature = message_classes()["Example"](), message_classes()["Feature"]
    steps = message_classes()["FeatureList"](steps=[feature(int64={"values": [n]}) for n in (1, 2)])
    example.features.entries.add(name=b"x", parts=[steps.steps[1].SerializeToString()])
    for name in b"x", b"feature_lists/y":
        example.feature_lists.entries.add(name=name, parts=[steps.SerializeToString()])
    report = inspect(path := write(tmp_path / "s", [example, {"x": 5}]))
    assert report["record_type"] == "SequenceExample"
    values = [(s["x"], s["feature_lists/x"].tolist()) for s in load(path, report)]
    assert values == [(2, [1, 2]), (5, [])]
    assert load(path, report)[0]["feature_lists/feature_lists/y"].tolist() == [1, 2]


@pytest.mark.parametrize("seed", range(40))
def test_declarations_load_random_mixtures(inspect, tmp_path, data, seed):
    with open(data / "tensors.tfrecord", "rb") as file:
        tensors = parse_example(file.read()[12:-4])
    pool = [
        *(None, [], 3, -1, [1, 2], np.zeros(0, int), 0.5, [np.nan, np.inf], "a", ["a", "b"]),
        *(b"", b"\xff", [b"\xff", b""], bytes(64), b"\x78\x9cno", b"\x08\x01\x12\x7f", b"GIF89a"),
        *(zlib.compress(b""), zlib.compress(bytes(8)), picture("L", (2, 2)), picture("P", (2, 3))),
        *(tensors[name] for name in ("float32", "scalar", "string")),
    ]
    random = np.random.default_rng(seed)
    choices = {key: random.choice(len(pool), random.integers(1, 3)) for key in "abcdefgh"}
    rows = [{key: pool[random.choice(some)] for key, some in choices.items()} for _ in range(6)]
    path = write(tmp_path / "s", [{k: v for k, v in row.items() if v is not None} for row in rows])
    assert len(load(path, inspect(path))) == 6


def test_other_records_point_to_parse(inspect, tmp_path):
    report = inspect(write(tmp_path / "s", [b"hello world", b"again"]))
    assert (report["record_type"], report["declaration"]) == ("other", None)
    assert "'hello world'" in report["notes"][0]
    assert 'parse="raw"' in report["notes"][1]


def test_a_sample_says_so_and_does_not_trust_utf8(inspect, tmp_path, small_budget):
    path = write(tmp_path / "s", [{"name": "cafe"}] * 2999 + [{"name": b"caf\xe9"}])
    report = inspect(path)
    assert report["sampled"] and report["records_read"] < 3000
    assert (report["records_accuracy"], report["records"]) == ("about", 3000)
    assert "--all" in report["notes"][0]
    assert load(path, report)[-1]["name"] == b"caf\xe9"
    whole = inspect(path, "--all")
    assert (whole["sampled"], whole["records_read"], whole["notes"]) == (False, 3000, [])


def test_a_few_large_records_do_not_settle_a_length(inspect, tmp_path, small_budget):
    records = [{"blob": b"\xff" * 600_000, "boxes": [1] * (2 + n // 4)} for n in range(5)]
    report = inspect(path := write(tmp_path / "s", records))
    assert report["records_read"] == 2
    assert [len(sample["boxes"]) for sample in load(path, report)] == [2, 2, 2, 2, 3]


def test_many_shards_are_sampled_from_end_to_end(inspect, tmp_path, small_budget):
    write_shards(tmp_path, [10] * 100)
    report = inspect(tmp_path / "part-*")
    assert report["shards_read"] < 20
    assert contents(report)["label"] == "0 to 99"
    assert (report["records_accuracy"], report["records"]) == ("about", 1000)


def test_a_manifest_gives_the_exact_count(inspect, tmp_path, small_budget, capsys):
    main(["index", *write_shards(tmp_path, [1234, 5]), "-o", str(tmp_path / "m.json")])
    capsys.readouterr()
    report = inspect(tmp_path / "m.json")
    assert (report["sampled"], report["records_accuracy"], report["records"]) == (
        True,
        "exact",
        1239,
    )


def test_the_estimate_for_gzip(inspect, tmp_path, small_budget):
    random = np.random.default_rng(0)
    plain = write(tmp_path / "s", [{"x": random.bytes(500) + bytes(500)} for _ in range(1000)])
    (tmp_path / "s.gz").write_bytes(gzip.compress(plain.read_bytes(), 1) * 20)
    assert inspect(tmp_path / "s.gz")["records"] == pytest.approx(20_000, rel=0.1)


def test_remote_shards_are_not_all_fetched(inspect, tmp_path, small_budget):
    first, *_ = write_shards(tmp_path, [2000])
    for place in range(1, 50):
        shutil.copy(first, tmp_path / f"part-{place:03}.tfrecord")
    with HttpServer(tmp_path) as server:
        report = inspect(server.url + "/part-{000..049}.tfrecord?token=hush")
    assert len({request.path for request in server.log}) == report["shards_read"] <= 4
    assert (report["records_accuracy"], report["records"]) == ("at least", report["records_read"])
    assert "hush" not in json.dumps(report)


@pytest.mark.parametrize("name", ["tfds_zoo", "tfds_zoo/1.0.0/", "tfds_zoo/1.0.0/*-train.*"])
def test_a_tfds_folder_gets_a_hint(inspect, data, name):
    hint = inspect(f"{data}/{name}")["notes"][-1]
    assert hint.strip() == f'wt.from_tfds("{data}/tfds_zoo/1.0.0", "train")'


def test_damage_is_shown_with_what_came_before(inspect, data):
    report = inspect(data / "bad" / "flipped-payload.tfrecord", status=1)
    assert [(fault["record"], fault["offset"]) for fault in report["damage"]] == [(1, 77)]
    assert (report["records_accuracy"], report["records"]) == ("at least", 1)


def test_a_name_that_starts_with_a_dash(inspect, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(data / "values.tfrecord", "-E.tfrecord")
    assert inspect("--", "-E.tfrecord")["records"] == 5


def test_slow_libraries_are_not_imported(data):
    source = "import sys, wds_tfrec.cli as c; c.main(sys.argv[1:]); print(*sys.modules)"
    shards = [str(data / name) for name in ("images.tfrecord", "tensors.tfrecord")]
    output = subprocess.check_output([sys.executable, "-c", source, "inspect", *shards], text=True)
    modules = set(output.splitlines()[-1].split())
    assert "numpy" in modules
    assert not modules & {"torch", "webdataset", "fsspec", "aiohttp", "tqdm", "tensorflow"}
