"""Devices other than XLA's. `meta` is the only one that every machine has."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from own_to import Objects, described, expected_on
from torch.nn.utils.rnn import pad_packed_sequence

import wds_tfrec as wt


@pytest.mark.parametrize("pin_memory", [False, True])
def test_every_tensor_reaches_a_device_that_has_no_pinned_memory(pin_memory):
    batch = {"x": torch.ones(2, 3), "nested": (np.arange(2), "text")}
    (moved,) = wt.Loader([batch], device="meta", pin_memory=pin_memory)
    assert (moved["x"].device.type, moved["x"].shape) == ("meta", (2, 3))
    assert (moved["nested"][0].device.type, moved["nested"][1]) == ("meta", "text")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_object_arrives_as_its_own_to_gives_it(device, workers):
    (batch,) = wt.Loader(Objects(), device=device, num_workers=workers)
    assert described(batch) == expected_on(device)


def test_the_tensors_within_any_object_come_through_a_worker():
    (batch,) = wt.Loader(Objects(), num_workers=1)
    assert pad_packed_sequence(batch["packed"])[0].T.tolist() == [[1, 0, 0], [0, 1, 2]]
    assert batch["graph"].edges.tolist() == [0, 1, 2, 3]
    assert torch.equal(batch["nested"][0].waves, torch.ones(2, 20_000))


def test_a_field_that_is_named_to_is_no_method():
    (letter,) = wt.Loader([namedtuple("Letter", "to")(torch.ones(1))], device="meta")
    assert letter.to.device.type == "meta"
