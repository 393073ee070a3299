"""`arrays="numpy"` gives an array wherever there would be a tensor, with the same values."""

from collections import namedtuple
from collections.abc import Sequence

import numpy as np
import pytest
import torch
from shards import ID, write_shards

import wds_tfrec as wt

Pair = namedtuple("Pair", "left right")
WAYS = {"num_threads": 1}, {"num_threads": 2}, {"num_workers": 1}
FEATURES = {
    **ID,
    "wide": wt.Feature("float32", (5000,)),
    "tokens": wt.Feature("int64", (-1,)),
    "picture": wt.Feature("bytes"),
}
_PICTURE = {"picture": wt.Image(4, missing="zeros", return_box=True)}
CHAINS = {
    "samples": lambda data: data,
    "batches": lambda data: data.batched(4),
    "tuples": lambda data: data.to_tuple("id", "tokens").batched(4, pad=True),
    "lists": lambda data: data.listed(2),
    "padded": lambda data: data.pad_to({"tokens": 5}).batched(4, pad=True),
    "packed": lambda data: data.pack({"tokens": 8}).batched(2),
    "frames": lambda data: data.frames({"tokens": [-1, 0]}).batched(2),
    "mixed": lambda data: wt.mix([data, data]).batched(2),
    "decoded": lambda data: data.decode(_PICTURE).batched(2),
    "decoded late": lambda data: data.batched(2).decode(_PICTURE),
    "a function": lambda data: data.batched(2).map(lambda b: Pair(b["id"].float(), [{"b": b}])),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("numpy") / "data"
    with wt.TFRecordWriter(path) as writer:
        for number in range(6):
            wide = np.arange(5000, dtype=np.float32) + number
            writer.write({"id": number, "wide": wide, "tokens": [1, number, 3], "picture": b""})
    return path


def described(value, kind):
    """All its numbers must be of that kind."""
    if isinstance(value, dict):
        return {key: described(each, kind) for key, each in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
        return type(value), [described(each, kind) for each in value]
    if not hasattr(value, "dtype"):
        return value
    assert type(value) is kind and np.asarray(value).flags.writeable
    return str(value.dtype).removeprefix("torch."), tuple(value.shape), value.tolist()


@pytest.mark.parametrize("chain", CHAINS)
def test_every_chain_gives_the_same_batches_as_arrays(path, chain):
    def loaded(kind, **options):
        dataset = CHAINS[chain](wt.TFRecordDataset(path, features=FEATURES))
        return described(list(wt.Loader(dataset, **options)), kind)

    expected = loaded(torch.Tensor)
    for way in WAYS:
        assert loaded(np.ndarray, arrays="numpy", **way) == expected, way


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("chain", ["batches", "padded", "packed", "mixed"])
def test_the_fast_path_makes_no_tensor(path, monkeypatch, chain, way):
    features = {
        **FEATURES,
        "tokens": wt.Feature("int64", (3 if chain in ("batches", "mixed") else -1,)),
    }
    dataset = CHAINS[chain](wt.TFRecordDataset(path, features=features))
    for name in "from_numpy", "frombuffer":
        monkeypatch.setattr(torch, name, None)
    assert all(len(batch["tokens"]) for batch in wt.Loader(dataset, arrays="numpy", **way))


class Refilling(torch.utils.data.IterableDataset):
    def __iter__(self):
        array, tensor = np.zeros(9000), torch.zeros(2)
        for number in range(4):
            array[:] = tensor[:] = number
            yield array, array, tensor


@pytest.mark.parametrize("workers", [0, 1])
def test_each_array_of_a_foreign_dataset_has_memory_of_its_own(workers):
    batches = list(wt.Loader(Refilling(), arrays="numpy", num_workers=workers))
    for first, _, _ in batches:
        first += 10
    assert [[each[0] for each in batch] for batch in batches] == [[n + 10, n, n] for n in range(4)]
    assert {type(each) for batch in batches for each in batch} == {np.ndarray}


@pytest.mark.parametrize("way", WAYS)
def test_what_numpy_cannot_hold_is_refused(tmp_path, way):
    with wt.TFRecordWriter(tmp_path / "data") as writer:
        writer.write({"half": bytes(4)})
    features = {"half": wt.Feature("bfloat16", (2,), encoding="raw")}
    dataset = wt.TFRecordDataset(tmp_path / "data", features=features).batched(1)
    with pytest.raises(TypeError, match="arrays=.*bfloat16.*Convert it in a map"):
        list(wt.Loader(dataset, arrays="numpy", **way))


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"device": 0}, {"pin_memory": True}])
def test_arrays_stay_on_the_host(options):
    with pytest.raises(ValueError, match="no device and no pin_memory"):
        wt.Loader([], arrays="numpy", **options)


def test_another_kind_of_arrays_is_refused():
    with pytest.raises(ValueError, match='"torch" or "numpy", not \'jax\''):
        wt.Loader([], arrays="jax")


def test_the_check_and_gather_take_such_a_loader(tmp_path):
    dataset = wt.TFRecordDataset(write_shards(tmp_path, [10]), features=ID).batched(4, pad=True)
    loader = wt.Loader(dataset, arrays="numpy")
    assert wt.check_uniqueness(loader).ok
    rows = [wt.gather(batch["id"], mask=batch["__mask__"]) for batch in loader]
    assert np.concatenate(rows).tolist() == list(range(10))
