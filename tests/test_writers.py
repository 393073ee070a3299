import contextlib
import gzip
import json
import os
import signal
import subprocess
import sys
import textwrap
import zlib

import numpy as np
import pytest
import wire
from disks import full_disk

from wds_tfrec import ShardWriter, TFRecordWriter
from wds_tfrec.format import parse_example

RECORD = {
    "int": -(2**63),
    "bools": [True, False],
    "float": 0.5,
    "mixed": [1, 2.5],
    "text": "é",
    "bytes": b"\xff\0",
    "texts": ["a", b""],
    "grid": np.arange(4, dtype="u8").reshape(2, 2).T,
    "nested": [[1, 2], (3, np.int8(4))],
    "strings": np.array(["x", "yz"]),
    "no floats": np.empty(0),
    "nothing": [],
}
STORED = {
    "int": ["int64_list", [-(2**63)]],
    "bools": ["int64_list", [1, 0]],
    "float": ["float_list", [0.5]],
    "mixed": ["float_list", [1, 2.5]],
    "text": ["bytes_list", ["c3a9"]],
    "bytes": ["bytes_list", ["ff00"]],
    "texts": ["bytes_list", ["61", ""]],
    "grid": ["int64_list", [0, 2, 1, 3]],
    "nested": ["int64_list", [1, 2, 3, 4]],
    "strings": ["bytes_list", ["78", "797a"]],
    "no floats": ["float_list", []],
    "nothing": [None, []],
}


def read(path):
    return list(wire.open_reader(path.read_bytes()))


def stored(folder):
    """Hidden files too."""
    return {str(p.relative_to(folder)): read(p) for p in folder.rglob("*") if p.is_file()}


def write_set(pattern, payload, shards, **options):
    with ShardWriter(pattern, maxcount=1, **options) as writer:
        for _ in range(shards):
            writer.write(payload)
    return writer.paths


def test_tensorflow_reads_what_is_written(tmp_path, tensorflow):
    for compression in None, "gzip", "zlib":
        with TFRecordWriter(tmp_path / str(compression), compression=compression) as writer:
            writer.write(RECORD)
            writer.write({})
    source = """if True:
        import json, sys, tensorflow as tf
        def stored(feature):
            kind = feature.WhichOneof("kind")
            values = getattr(feature, kind).value if kind else []
            return kind, [v.hex() if isinstance(v, bytes) else v for v in values]
        found = []
        for name, compression in ("None", ""), ("gzip", "GZIP"), ("zlib", "ZLIB"):
            for record in tf.data.TFRecordDataset(f"{sys.argv[1]}/{name}", compression):
                tf.io.parse_single_example(record, {"grid": tf.io.VarLenFeature(tf.int64)})
                features = tf.train.Example.FromString(record.numpy()).features.feature
                found.append({key: stored(feature) for key, feature in features.items()})
        print(json.dumps(found))"""
    assert json.loads(tensorflow(source, tmp_path)) == [STORED, {}] * 3


def test_bytes_messages_and_tensors(tmp_path):
    torch = pytest.importorskip("torch")
    payload = wire.example({"x": wire.ints(1)})
    with TFRecordWriter(path := tmp_path / "new" / "folder") as writer:
        writer.write(b"any bytes")
        writer.write(wire.message_classes()["SequenceExample"].FromString(payload))
        writer.write({"f": torch.ones(2, requires_grad=True).bfloat16(), "b": torch.tensor(True)})
    assert read(path)[:2] == [b"any bytes", payload]
    expected = {"f": np.float32([1, 1]), "b": np.int64([1])}
    assert wire.plain(parse_example(read(path)[2])) == wire.plain(expected)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (2**63, "does not fit int64"),
        ([1, -(2**63) - 1], "does not fit int64"),
        (np.uint64([2**63]), "does not fit int64"),
        (1e39, "does not fit float32"),
        ([0.5, 2**24 + 1], "float32 would change"),
        ([1, "a"], "mixes numbers with text"),
        ([[1], [2, 3]], "differ in length"),
        (np.complex64([1]), "no list of complex64"),
        (np.ma.masked_equal([1, 2], 1), "masked"),
        ("\ud800", "surrogates"),
        (None, "not NoneType"),
        ({"inner": 1}, "not dict"),
    ],
)
def test_what_would_be_lost_is_refused_and_costs_only_its_record(tmp_path, value, words):
    with TFRecordWriter(tmp_path / "out") as writer:
        with pytest.raises((TypeError, ValueError), match=f"feature 'x' can't be written.*{words}"):
            writer.write({"x": value})
        writer.write(b"next")
    assert read(tmp_path / "out") == [b"next"]


def test_shards_by_count_and_size(tmp_path):
    with ShardWriter(tmp_path / "out-%02d.tfrecord", maxcount=3, maxsize=100) as writer:
        for size in 1, 1, 1, 34, 34, 1, 500, 1, 1, 1:
            writer.write(bytes(size))
    paths = sorted(tmp_path.iterdir())
    assert writer.paths == [str(tmp_path / f"out-0{i}.tfrecord") for i in range(5)]
    assert [[*map(len, read(path))] for path in paths] == [[1] * 3, [34, 34], [1], [500], [1] * 3]
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"")


def test_only_complete_shards_get_their_names(tmp_path):
    with pytest.raises(KeyError), ShardWriter(tmp_path / "out-%d", maxcount=2) as writer:
        for _ in range(3):
            writer.write(b"record")
        (partial,) = {path.name for path in tmp_path.iterdir()} - {"out-0"}
        assert partial.startswith(".") and "out" not in partial
        raise KeyError
    assert stored(tmp_path) == {"out-0": [b"record"] * 2}


@pytest.mark.parametrize(
    ("limits", "size"),
    [({"maxcount": 3}, 1), ({"maxsize": 51}, 2), ({"maxcount": 3}, 100_000)],
    ids=["a shard is full", "the next record does not fit", "within a shard"],
)
def test_a_lost_shard_stops_the_writer_even_if_its_error_is_caught(tmp_path, limits, size):
    writer = ShardWriter(tmp_path / "out-%d", **limits)
    for _ in range(5):
        writer.write(b"x")
    with pytest.raises(OSError, match=r"too large.*out-1"), full_disk():
        writer.write(bytes(size))
    with pytest.raises((OSError, ValueError), match=r"out-1.*too large.*written again"):
        writer.write(b"x")
    with pytest.raises(OSError, match=r"out-1.*too large.*written again"), writer:
        pass
    assert writer.paths == [str(path) for path in tmp_path.iterdir()] == [f"{tmp_path}/out-0"]


def test_closing_a_single_shard_that_was_lost_raises(tmp_path):
    (path := tmp_path / "out").write_bytes(b"older")
    with pytest.raises(OSError, match="Nothing was replaced"), TFRecordWriter(path) as writer:
        writer.write(b"a")
        writer.write(b"b")
        with contextlib.suppress(OSError), full_disk():
            writer.write(bytes(100_000))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"older"]


@pytest.mark.parametrize("pattern", ["[a] 100%%-%02d.tfrecord", "/%d/data", "x%d", "./.x%3d"])
@pytest.mark.parametrize("shards", [2, 12])
def test_an_earlier_set_is_refused_or_replaced_as_a_whole(tmp_path, pattern, shards):
    pattern = f"{tmp_path}/{pattern}"
    (tmp_path / "x1.json").touch()
    os.remove(write_set(pattern, b"old", 6)[0])
    old = stored(tmp_path)
    with pytest.raises(FileExistsError, match="5 existing shards.*overwrite=True"):
        ShardWriter(pattern)
    assert stored(tmp_path) == old
    with ShardWriter(pattern, maxcount=1, overwrite=True) as writer:
        for _ in range(shards):
            writer.write(b"new")
        assert stored(tmp_path).items() > old.items() and writer.paths == []
    assert writer.paths == [pattern % number for number in range(shards)]
    new = {os.path.relpath(path, tmp_path): [b"new"] for path in writer.paths}
    assert stored(tmp_path) == {**new, "x1.json": []}


def test_a_set_can_be_rewritten_from_itself(tmp_path):
    paths = write_set(tmp_path / "%d", b"old", 3)
    with ShardWriter(tmp_path / "%d", maxcount=2, overwrite=True) as writer:
        for path in paths:
            for payload in read(tmp_path / path) * 2:
                writer.write(payload.upper())
    assert stored(tmp_path) == dict.fromkeys("012", [b"OLD"] * 2)


def test_a_writer_keeps_to_its_folder_when_the_program_moves(tmp_path, monkeypatch):
    for folder in "b", "a":
        write_set(tmp_path / folder / "%d", b"old", 2)
    monkeypatch.chdir(tmp_path / "a")
    with ShardWriter("%d", overwrite=True) as writer:
        monkeypatch.chdir(tmp_path / "b")
        writer.write(b"new")
    assert stored(tmp_path) == {"a/0": [b"new"], "b/0": [b"old"], "b/1": [b"old"]}


def test_overwrite_deletes_no_file_that_the_pattern_does_not_name(tmp_path):
    write_set(tmp_path / "a-%d", b"old", 1)
    with pytest.raises(FileExistsError, match="a-0' is not a name that .*a-%03d' gives"):
        write_set(tmp_path / "a-%03d", b"new", 1, overwrite=True)
    (tmp_path / "b-0").symlink_to("a-0")
    write_set(tmp_path / "b-%d", b"new", 1, overwrite=True)
    assert stored(tmp_path) == {"a-0": [b"old"], "b-0": [b"new"]}


@pytest.mark.parametrize("trouble", ["exception", "full disk", "no records", "a name is taken"])
def test_a_replacement_that_fails_leaves_the_old_set(tmp_path, trouble):
    write_set(tmp_path / "%d", b"old", 3)
    old = stored(tmp_path)
    writer = ShardWriter(tmp_path / "%d", maxcount=1, overwrite=True)
    with pytest.raises((KeyError, OSError, ValueError)), writer:
        for _ in range(0 if trouble == "no records" else 5):
            writer.write(b"new")
        if trouble == "exception":
            raise KeyError
        if trouble == "full disk":
            with contextlib.suppress(OSError), full_disk():
                writer.write(b"new")
        if trouble == "a name is taken":
            (tmp_path / "4").mkdir()
    assert stored(tmp_path) == old and writer.paths == []


def test_two_writers_of_one_pattern_do_not_mix_their_shards(tmp_path):
    slow = ShardWriter(tmp_path / "%d")
    slow.write(b"slow")
    write_set(tmp_path / "%d", b"quick", 2)
    with pytest.raises(FileExistsError, match="Another program"):
        slow.close()
    assert stored(tmp_path) == {"0": [b"quick"], "1": [b"quick"]}


def run(folder, source):
    head = "import multiprocessing, os, sys\nfrom wds_tfrec import ShardWriter, TFRecordWriter\n"
    command = [sys.executable, "-c", head + textwrap.dedent(source)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("renames", [1, 4, 5])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_among_the_renames_never_mixes_two_sets(tmp_path, renames, stop):
    write_set(tmp_path / "%d", b"old", 3)
    source = f"""
        def watch(event, arguments, seen=[]):
            if event == "os.rename" and len(seen) == {renames} - 1:
                os.kill(os.getpid(), {int(stop)})
            seen += [event] * (event == "os.rename")
        with ShardWriter("%d", maxcount=1, overwrite=True) as writer:
            writer.write(b"new"), writer.write(b"new")
            sys.addaudithook(watch)"""
    assert run(tmp_path, source).returncode == -stop
    if stop == signal.SIGTERM:
        assert stored(tmp_path) == {"0": [b"new"], "1": [b"new"]}
    else:
        assert len({read(path)[0] for path in tmp_path.glob("[0-9]")}) <= 1


FORGETFUL = """
    def work():
        {scope} writer
        writer = ShardWriter("%d", maxcount=2, overwrite=True)
        for _ in range(3):
            writer.write(b"new")
        {ending}
"""
IN_A_CHILD = """
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start(), child.join(), sys.exit(child.exitcode)
"""
PLACES = pytest.mark.parametrize(
    ("scope", "start"),
    [("global", "    work()"), ("#", "    work()"), ("global", IN_A_CHILD), ("#", IN_A_CHILD)],
    ids=["global", "local", "global in a child", "local in a child"],
)


@PLACES
def test_an_unclosed_writer_finishes_at_a_clean_exit(tmp_path, scope, start):
    done = run(tmp_path, FORGETFUL.format(scope=scope, ending="") + start)
    assert (done.returncode, done.stderr) == (0, "")
    assert stored(tmp_path) == {"0": [b"new"] * 2, "1": [b"new"]}


@PLACES
def test_an_unclosed_writer_finishes_nothing_after_an_exception(tmp_path, scope, start):
    done = run(tmp_path, FORGETFUL.format(scope=scope, ending="raise KeyError") + start)
    assert done.returncode == 1 and "KeyError" in done.stderr
    assert stored(tmp_path) == {"0": [b"new"] * 2}


@PLACES
def test_an_unclosed_writer_replaces_nothing_and_fails_the_program(tmp_path, scope, start):
    write_set(tmp_path / "%d", b"old", 3)
    done = run(tmp_path, FORGETFUL.format(scope=scope, ending="print('said')") + start)
    assert (done.returncode, done.stdout) == (1, "said\n") and "never closed" in done.stderr
    assert stored(tmp_path) == {name: [b"old"] for name in "012"}


def test_a_last_shard_that_is_lost_at_the_exit_fails_the_program(tmp_path):
    source = """
        import resource
        log, writer = open("log", "w"), TFRecordWriter("shard")
        log.write("flushed"), writer.write(b"record")
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))"""
    done = run(tmp_path, source)
    assert done.returncode == 1 and "too large" in done.stderr and "shard" in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"log": "flushed"}


def test_a_dropped_writer_finishes_at_once(tmp_path):
    TFRecordWriter(tmp_path / "out").write(b"record")
    assert stored(tmp_path) == {"out": [b"record"]}


def test_a_forked_child_neither_writes_nor_finishes_its_parents_shard(tmp_path):
    source = """
        with TFRecordWriter("shard") as writer:
            writer.write(b"before")
            if os.fork() == 0:
                writer.write(b"child")
            os.wait()
            writer.write(b"after")"""
    assert "made in another process" in run(tmp_path, source).stderr
    assert stored(tmp_path) == {"shard": [b"before", b"after"]}


@pytest.mark.parametrize(
    ("name", "inflate"),
    [("%d.gz", gzip.decompress), ("%d.GZIP", gzip.decompress), ("%d.zlib", zlib.decompress)],
)
def test_compression_follows_the_name(tmp_path, name, inflate):
    with ShardWriter(tmp_path / name) as writer:
        writer.write(b"record")
    assert inflate((tmp_path / (name % 0)).read_bytes()) == wire.frame(b"record")


@pytest.mark.parametrize(
    ("name", "compression", "words"),
    [("x.gz", "zlib", "promises gzip.*get zlib"), ("x.zst", None, "promises zstd.*get plain")],
)
def test_a_name_that_misleads_is_refused(tmp_path, name, compression, words):
    with pytest.raises(ValueError, match=words):
        TFRecordWriter(tmp_path / name, compression=compression)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda folder: TFRecordWriter(folder), "is a folder"),
        (lambda folder: TFRecordWriter("gs://bucket/x"), "local paths"),
        (lambda folder: TFRecordWriter(folder / "x", compression="zstd"), "compression must be"),
        (lambda folder: ShardWriter(folder / "x"), "%05d"),
        (lambda folder: ShardWriter(folder / "%d", maxcount=0), "at least 1"),
    ],
)
def test_wrong_arguments(tmp_path, make, words):
    with pytest.raises(ValueError, match=words):
        make(tmp_path)
    assert not any(tmp_path.iterdir())
