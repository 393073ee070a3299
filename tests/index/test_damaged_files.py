"""No damage to a manifest or a file of counts gives other items in silence."""

import json
import random
import warnings

import pytest
from shards import ID, flat, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main

LISTS = {"id": wt.Feature("int64", (-1,))}
CHAINS = {
    "filter": lambda paths: wt.TFRecordDataset(paths, features=ID).select(lambda s: s["id"] % 3),
    "rows": lambda paths: wt.TFRecordDataset(paths, features=LISTS).pack({"id": 1}),
    "scattered rows": lambda paths: (
        wt.TFRecordDataset(paths, features=LISTS).shuffle(9).pack({"id": 2})
    ),
}
STRANGERS = [None, True, -1, 0, 1, 1 << 55, 1 << 70, 0.5, "", "A", "AAAA", [], [0], [[]], {}]


def places_in(value):
    """Each container within it, with each of its keys."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places_in(value[key])


def mutated(text, draws):
    content = json.loads(text)
    holder, key = draws.choice(list(places_in(content)))
    value, way = holder[key], draws.randrange(4)
    if way == 0:
        del holder[key]
    elif way == 1 or not value:
        holder[key] = draws.choice(STRANGERS)
    elif isinstance(value, int):
        holder[key] += draws.choice([-16, -1, 1, 16, value])
    elif isinstance(value, (str, list)):
        at = draws.randrange(len(value))
        holder[key] = value[:at] + value[at + 1 : at + 2] + value[at : at + 1] + value[at + 2 :]
    return json.dumps(content)


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("chain", CHAINS)
def test_a_damaged_file_is_refused_or_gives_the_same_items(tmp_path, chain, compression):
    dataset = CHAINS[chain](write_shards(tmp_path / "d", [400, 0, 30], compression, first=1000))

    def items():
        shuffled = dataset.counted(tmp_path / "c").shuffle(50)
        return sorted(item["id"].tolist() for item in shuffled)

    assert_refused_or_harmless(items, tmp_path / "c")


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_damaged_manifest_is_refused_or_gives_the_same_records(tmp_path, compression):
    paths = write_shards(tmp_path / "d", [400, 0, 30], compression, first=1000)
    assert main(["index", *paths, "-o", str(tmp_path / "m.json")]) == 0

    def records():
        data = wt.TFRecordDataset(paths, features=ID, index=tmp_path / "m.json")
        return sorted(flat(steps(data.shuffle(50).batched(100))))

    assert_refused_or_harmless(records, tmp_path / "m.json")


def assert_refused_or_harmless(read, file):
    expected, text, draws, refusals = read(), file.read_text(), random.Random(0), 0
    for _ in range(120):
        file.write_text(damaged := mutated(text, draws))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                assert read() == expected, damaged
        except ValueError as error:
            assert str(file.parent) in str(error), damaged
            refusals += 1
    assert 30 < refusals < 120
