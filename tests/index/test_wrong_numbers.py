"""Counts, strides and offsets that don't fit their shard are an error, however it is read."""

import json

import pytest
from servers import HttpServer
from shards import ID, flat, write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main

RECORDS = 600
CHAINS = {
    "in order": lambda data: data.batched(50),
    "shuffled": lambda data: data.shuffle(100).batched(50),
    "short epochs": lambda data: data.shuffle(100).batched(50).with_epoch(24),
    "mix": lambda data: wt.mix([data]).shuffle(100).batched(50),
    "fold": lambda data: data.fold(0, of=50)[0].shuffle(100).batched(49),
    "scattered rows": lambda data: (
        data.shuffle(100).map(as_document).pack({"id": 4}).counted("rows").batched(5, pad=True)
    ),
}


def as_document(sample):
    return {"id": [sample["id"]]}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shifted(shard):
    """Each is the offset of a record, but of the one after."""
    frame = shard["end"] // shard["records"]
    return {"offsets": [0, *(offset + frame for offset in shard["offsets"][1:])]}


EDITS = {
    "a long stride": lambda shard: {"stride": 1024},
    "a stride one short": lambda shard: {"stride": shard["stride"] - 1},
    "a stride one long": lambda shard: {"stride": shard["stride"] + 1},
    "an offset of 0": lambda shard: {"offsets": [*shard["offsets"][:-1], 0]},
    "an offset too few": lambda shard: {"offsets": shard["offsets"][:-1]},
    "an offset past the end": lambda shard: {"offsets": [*shard["offsets"][:-1], 10**6]},
    "an offset in a record": lambda shard: {"offsets": [n + bool(n) for n in shard["offsets"]]},
    "offsets of other records": shifted,
    "a record too few": lambda shard: {"records": RECORDS - 1},
    "a record too many": lambda shard: {"records": RECORDS + 1},
    "no records": lambda shard: {"records": 0, "offsets": []},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    paths = write_shards(folder, [RECORDS] * 2, first=1000)
    assert main(["index", *paths, "-o", str(folder / "sound.json")]) == 0
    with HttpServer(folder) as server:
        yield server


def read(server, is_remote, name, chain):
    url = f"{server.url if is_remote else server.folder}/{name}"
    datasets = [wt.TFRecordDataset(url, features=ID, rank=r, world_size=2) for r in range(2)]
    loaders = (wt.Loader(CHAINS[chain](data), num_threads=1) for data in datasets)
    return flat([batch["id"].tolist() for loader in loaders for batch in loader])


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("edit", EDITS)
def test_a_manifest_that_does_not_fit_is_an_error(server, edit, chain, is_remote):
    content = json.loads((server.folder / "sound.json").read_text())
    shard = content["shards"][1]
    shard |= EDITS[edit](shard)
    if edit != "an offset past the end":  # which only shows if a reader starts there
        del shard["end"], shard["version"]  # as released manifests have neither
    (server.folder / "edited.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=r"part-001\.tfrecord"):
        read(server, is_remote, "edited.json", chain)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("chain", CHAINS)
def test_the_sound_manifest_is_none(server, chain, is_remote):
    assert len(set(read(server, is_remote, "sound.json", chain))) >= 2 * RECORDS * 49 // 50
