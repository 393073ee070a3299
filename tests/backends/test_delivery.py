"""Devices other than XLA's. `meta` is the only one that every machine has."""

import numpy as np
import pytest
import torch

import wds_tfrec as wt


@pytest.mark.parametrize("pin_memory", [False, True])
def test_every_tensor_reaches_a_device_that_has_no_pinned_memory(pin_memory):
    batch = {"x": torch.ones(2, 3), "nested": (np.arange(2), "text")}
    (moved,) = wt.Loader([batch], device="meta", pin_memory=pin_memory)
    assert (moved["x"].device.type, moved["x"].shape) == ("meta", (2, 3))
    assert (moved["nested"][0].device.type, moved["nested"][1]) == ("meta", "text")
