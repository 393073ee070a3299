"""A position in remote shards holds for copies of them, and not for shards written anew."""

import json
import shutil
import subprocess
import sys

import pytest
from legs import run_leg
from servers import HttpServer
from shards import ID, flat, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main

SHARDS, EACH = 4, 50
KINDS = ["manifest", "stale manifest", "counts", "scan", "no counts", "mix", "counted"]


def publish(folder, shards=SHARDS, first=1000):
    """Other numbers leave all names, sizes and counts as they are."""
    paths = write_shards(folder, [EACH] * shards, first=first)
    assert main(["index", *paths, "-o", str(folder / "m.json")]) == 0


def chain(kind, folder, tmp_path):
    urls = f"{folder}/m.json" if "manifest" in kind else f"{folder}/part-00{{0..3}}.tfrecord"
    counts = {"counts": [EACH] * SHARDS, "scan": "scan", "mix": "scan"}.get(kind)

    def make(**options):
        data = wt.TFRecordDataset(urls, features=ID, counts=counts, **options)
        if kind == "counted":
            data = data.flat_map(lambda sample: [sample]).counted(tmp_path / "counts")
        return (wt.mix({"web": data}) if kind == "mix" else data).shuffle(30).batched(10)

    return make


@pytest.fixture
def server(tmp_path):
    with HttpServer(tmp_path) as server:
        yield server


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_in_another_folder_finishes_the_epoch(tmp_path, server, kind):
    publish(tmp_path / "a")
    before, state = run_leg(chain(kind, f"{server.url}/a", tmp_path), 1, steps=7)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "a")
    rest, _ = run_leg(chain(kind, f"{server.url}/b", tmp_path), 1, state)
    assert sorted(flat(steps(before[0] + rest[0]))) == list(range(1000, 1200))


@pytest.mark.parametrize("kind", KINDS)
def test_shards_that_were_written_anew_are_refused_within_an_epoch(tmp_path, server, kind):
    publish(tmp_path / "a")
    make, manifest = chain(kind, f"{server.url}/a", tmp_path), (tmp_path / "a/m.json").read_text()
    within, at_the_end = run_leg(make, 1, steps=7)[1], run_leg(make, 1)[1]
    publish(tmp_path / "a", first=2000)
    if kind == "stale manifest":
        (tmp_path / "a/m.json").write_text(manifest)
    with pytest.raises(ValueError, match=r"Can't resume.*written anew"):
        run_leg(make, 1, within)
    assert sorted(flat(steps(run_leg(make, 1, at_the_end)[0][0]))) == list(range(2000, 2200))


def test_a_new_manifest_shows_a_change_in_any_one_shard(tmp_path, server):
    publish(tmp_path / "a", shards=40)
    make = chain("manifest", f"{server.url}/a", tmp_path)
    _, state = run_leg(make, 1, steps=7)
    assert len(json.dumps(state["versions"])) < 300
    [other] = write_shards(tmp_path / "other", [0, EACH], first=7000)[1:]
    shutil.copy(other, tmp_path / "a")
    assert main(["index", f"{tmp_path}/a/part-*", "-o", f"{tmp_path}/a/m.json"]) == 0
    with pytest.raises(ValueError, match="written anew"):
        run_leg(make, 1, state)


def test_a_store_that_is_down_does_not_keep_a_state_from_being_saved(tmp_path, server):
    publish(tmp_path / "a")
    make = chain("counts", f"{server.url}/a", tmp_path)
    batches = iter(loader := wt.Loader(make()))
    before = [next(batches) for _ in range(7)]
    server.fault_rate, server.faults = 1, [403]
    state = loader.state_dict()
    server.fault_rate = 0
    assert sorted(flat(steps(before + run_leg(make, 1, state)[0][0]))) == list(range(1000, 1200))


def test_a_state_can_be_saved_while_python_exits(tmp_path, server):
    publish(tmp_path / "a")
    program = f"""if True:
        import atexit, wds_tfrec as wt
        next(iter(loader := wt.Loader(wt.TFRecordDataset("{server.url}/a/m.json"))))
        atexit.register(lambda: print(loader.state_dict()["received"]))
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[1]\n"
