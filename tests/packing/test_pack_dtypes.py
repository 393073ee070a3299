"""`pack` takes each dtype that a Feature can declare."""

import numpy as np
import pytest
import torch

import wds_tfrec as wt
from wds_tfrec.features import dtypes

NUMBERS = [name for name in dtypes.NAMES if name not in dtypes.TEXT]


def stored(tmp_path, values, feature):
    with wt.TFRecordWriter(tmp_path / "shard") as writer:
        for value in values:
            writer.write({"x": value})
    return wt.TFRecordDataset(tmp_path / "shard", features={"x": feature})


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("name", NUMBERS)
def test_numbers_keep_their_dtype_and_values(tmp_path, name, split):
    dtype = getattr(torch, name)
    documents = [torch.tensor(each).to(dtype) for each in ([[3, 0], [0, 5]], [[7, 0]])]
    raw = [each.view(torch.uint8).numpy().tobytes() for each in documents]
    dataset = stored(tmp_path, raw, wt.Feature(name, (-1, 2), encoding="raw"))
    rows = dataset.pack({"x": 4}, split=split, value=1)
    expected = torch.tensor([[3, 0], [0, 5], [7, 0], [1, 1]]).to(dtype)
    (row,), (batch,) = rows, wt.Loader(rows.shuffle(9).batched(2, pad=True))
    for found in torch.as_tensor(row["x"]), batch["x"][0]:
        assert (found.dtype, found.tolist()) == (dtype, expected.tolist())
    assert batch["x/segments"][0].tolist() == [1, 1, 2, 0]


def test_bfloat16_steps_of_a_list_and_a_fraction_as_padding(tmp_path):
    dataset = stored(tmp_path, [[0.5, -3.0]], wt.Feature("bfloat16", (-1,)))
    (row,) = dataset.map(lambda sample: {"x": list(sample["x"])}).pack({"x": 3}, value=0.25)
    assert (row["x"].dtype, row["x"].tolist()) == (torch.bfloat16, [0.5, -3.0, 0.25])


@pytest.mark.parametrize("words", [["a", "b\0", "c", "", "-"], [b"a", b"b\0", b"c", b"", b"-"]])
def test_text_gives_lists(tmp_path, words):
    a, b, c, empty, dash = words
    dataset = stored(tmp_path, [[a, b], [c]], wt.Feature(type(a), (-1,)))
    (batch,) = wt.Loader(dataset.pack({"x": 4}).batched(1))
    assert (batch["x"], batch["x/positions"].tolist()) == ([[a, b, c, empty]], [[0, 1, 0, 0]])
    assert [row["x"] for row in dataset.pack({"x": 4}, value=dash)] == [[a, b, c, dash]]
    with pytest.raises(ValueError, match="-100 does not fit 'x'"):
        list(dataset.pack({"x": 4}, value=-100))


def test_megabytes_of_words(tmp_path):
    words = np.arange(100_000).astype(str).tolist()
    dataset = stored(tmp_path, [words[:60_000], words[60_000:]], wt.Feature("str", (-1,)))
    assert [row["x"] for row in dataset.pack({"x": 100_000})] == [words]
