import collections
import gzip
import json
import os
import random
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import wire
from disks import full_disk
from servers import HttpServer

from wds_tfrec.cli import main
from wds_tfrec.cli.disk_shuffle import DiskShuffle

# No Examples, and one with a trailing zero and one empty, so that any change to them shows.
PAYLOADS = [b"", b"\0", *(b"%d " % i * (i % 90) + b"#%d" % i for i in range(1001))]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in-0").write_bytes(wire.shard(PAYLOADS[:1]))
    Path("in-1").write_bytes(b"")
    Path("in-2").write_bytes(gzip.compress(wire.shard(PAYLOADS[1:900])))
    Path("in-3").write_bytes(wire.shard(PAYLOADS[900:]))


def reshard(*options, urls="in-*", output="out/train-%02d", shards=4):
    return main(["reshard", urls, "-o", output, "--shards", str(shards), *options])


def stored(pattern="out/train-*"):
    return [list(wire.open_reader(path.read_bytes())) for path in sorted(Path().glob(pattern))]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_even_shards_in_the_stored_order(capsys):
    assert reshard() == 0
    summary = "Wrote 1,003 records in 4 shards, and their manifest out/train.json.\n"
    assert capsys.readouterr() == (summary, "")
    assert stored() == [PAYLOADS[:251], PAYLOADS[251:502], PAYLOADS[502:753], PAYLOADS[753:]]
    assert len(os.listdir("out")) == 5


@pytest.mark.parametrize(
    ("output", "options", "compression"),
    [
        ("out/%d", [], "none"),
        ("out/%d/100%%.gz", ["--shuffle"], "gzip"),
        ("out/%d", ["--compression", "zlib"], "zlib"),
    ],
)
def test_the_manifest_is_what_index_writes(capsys, output, options, compression):
    assert reshard("--json", *options, output=output, shards=2) == 0
    report = json.loads(capsys.readouterr().out)
    assert main(["index", *report["shards"], "-o", "out/index.json"]) == 0
    manifest = json.loads(Path(report["manifest"]).read_text())
    assert manifest == json.loads(Path("out/index.json").read_text())
    assert [shard["compression"] for shard in manifest["shards"]] == [compression] * 2


def test_the_seed_alone_decides_the_order(tmp_path):
    with HttpServer(tmp_path) as server:
        assert reshard("--shuffle", urls=server.url + "/in-{0..3}", output="a-%d") == 0
    assert reshard("--shuffle", "--seed", "0", "--temp-dir", ".", output="b-%d", shards=7) == 0
    assert reshard("--shuffle", "--seed", "1", output="c-%d") == 0
    a, b, c = ([p for shard in stored(f"{name}-*") for p in shard] for name in "abc")
    assert a == b != c != PAYLOADS
    assert sorted(a) == sorted(c) == sorted(PAYLOADS)
    assert not list(Path().glob(".*"))


def shuffled(payloads, max_bytes, seed, at_once):
    shuffle = DiskShuffle(".", max_bytes, seed)
    for start in range(0, len(payloads), at_once):
        shuffle.add(payloads[start : start + at_once])
    return list(shuffle)


@pytest.mark.parametrize("max_bytes", [1, 500, 50_000, 10**9])
def test_the_order_is_that_of_random_keys_however_much_is_spilled(max_bytes):
    keys = np.random.PCG64(5).random_raw(len(PAYLOADS)).tolist()
    expected = [payload for _, payload in sorted(zip(keys, PAYLOADS, strict=True))]
    assert shuffled(PAYLOADS, max_bytes, 5, at_once=7) == expected
    assert not list(Path().glob("bucket*"))


def test_all_orders_are_equally_likely():
    orders = collections.Counter(
        b"".join(shuffled([b"a", b"b", b"c"], 1, seed, at_once=1)) for seed in range(600)
    )
    assert len(orders) == 6 and all(70 < count < 130 for count in orders.values())


def test_the_shuffle_holds_about_what_it_is_allowed():
    shuffle, rng = DiskShuffle(".", 2_000_000, 0), random.Random(0)
    tracemalloc.start()
    try:
        for _ in range(400):
            shuffle.add([rng.randbytes(1000) for _ in range(50)])
        assert sum(map(len, shuffle)) == 20_000_000
        assert tracemalloc.get_traced_memory()[1] < 2_500_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "arguments", "words"),
    [
        ([], {"output": "in-%d"}, "in-0 exists"),
        ([], {"output": "link/in-%d", "urls": "pipe:cat in-3"}, "in-0 exists"),
        ([], {"output": "in-%03d"}, "in-0 exists"),
        (["--manifest", "old.json"], {}, "old.json exists"),
        (["--manifest", "m.txt"], {}, "--manifest m.txt: the name must end in .json"),
        ([], {"output": "out"}, "%05d"),
        ([], {"output": "gs://bucket/%d"}, "local files"),
        ([], {"shards": 0}, "--shards must be"),
        ([], {"shards": 1004}, "more than the 1,003 records"),
        (["--seed", "1"], {}, "needs --shuffle"),
        (["--shuffle", "--memory", "4"], {}, "at least 256"),
        (["--shuffle", "--temp-dir", "absent"], {}, "absent"),
        (["--compression", "none"], {"output": "%d.gz"}, "promises gzip"),
    ],
)
def test_a_refusal_changes_no_file(capsys, options, arguments, words):
    os.symlink(".", "link")
    Path("old.json").write_text("{}")
    before = files()
    assert reshard(*options, **arguments) == 2
    assert words in capsys.readouterr().err
    assert files() == before


@pytest.mark.parametrize("options", [[], ["--shuffle"]])
@pytest.mark.parametrize(
    ("last_shard", "words"),
    [
        (wire.shard(PAYLOADS[900:])[:-1] + b"?", "record 102"),
        (wire.shard(PAYLOADS[901:]), "has 102 records, but its count is 103"),
        (wire.shard(PAYLOADS[899:]), "has 104 records, but its count is 103"),
    ],
    ids=["damaged", "shrunk", "grown"],
)
def test_bad_input_leaves_nothing(capsys, options, last_shard, words):
    main(["index", "in-*", "-o", "m.json"])
    Path("in-3").write_bytes(last_shard)
    assert reshard(*options, urls="m.json") == 2
    assert words in capsys.readouterr().err
    assert os.listdir("out") == []


@pytest.mark.parametrize(("shards", "name"), [(4, "out/train-00"), (500, "out/train.json")])
def test_a_full_disk_leaves_nothing_and_names_the_file(capsys, shards, name):
    with full_disk(20_000):
        status = reshard(shards=shards)
    assert status == 2 and f"File too large: '{name}'" in capsys.readouterr().err
    assert os.listdir("out") == []


SIGNAL_AT_AN_EVENT = """
import os, runpy, sys
event, count, number = sys.argv.pop(1), int(sys.argv.pop(1)), int(sys.argv.pop(1))
def watch(name, arguments, seen=[]):
    if name == event and "/out/." in os.path.abspath(str(arguments[0])):
        seen.append(name)
        if len(seen) == count:
            os.kill(os.getpid(), number)
sys.addaudithook(watch)
runpy.run_module("wds_tfrec", run_name="__main__")
"""


def stopped_at(event, count, stop, *arguments):
    command = [sys.executable, "-c", SIGNAL_AT_AN_EVENT, event, str(count), str(int(stop))]
    return subprocess.run([*command, *arguments], capture_output=True).returncode


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(("event", "names"), [("open", 0), ("os.rename", 7)])
def test_a_signal_leaves_all_or_nothing(stop, event, names):
    status = stopped_at(event, 4, stop, "reshard", "in-*", "-o", "out/%d", "--shards", "6")
    assert (status, len(os.listdir("out"))) == (128 + stop, names)
    assert not list(Path("out").glob(".*"))


@pytest.mark.parametrize(("command", "name"), [("index", "m.json"), ("preview", "sheet.png")])
def test_the_other_commands_write_all_or_nothing_too(data, capsys, command, name):
    os.mkdir("out")
    arguments = [command, f"{data}/images.tfrecord", "-o", f"out/{name}"]
    assert main(arguments) == 0
    before = files()
    with full_disk(50):
        status = main(arguments)
    assert status == 2 and f"File too large: 'out/{name}'" in capsys.readouterr().err
    assert files() == before
    assert stopped_at("os.rename", 1, signal.SIGTERM, *arguments) in (143, -signal.SIGTERM)
    assert files() == before


def test_sigterm_leaves_nothing():
    url = "pipe:while cat in-3; do touch started; sleep 0.05; done"
    arguments = ["reshard", url, "-o", "out/%d", "--shards", "2", "--shuffle"]
    with subprocess.Popen([sys.executable, "-m", "wds_tfrec", *arguments]) as process:
        try:
            while not os.path.exists("started") and process.poll() is None:
                time.sleep(0.05)
            assert os.listdir("out")
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 143
        finally:
            process.kill()
    assert os.listdir("out") == []
