"""Batches of objects that move themselves to a device."""

from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import IterableDataset
from torchvision import tv_tensors


@dataclass
class Clips:
    waves: torch.Tensor
    lengths: torch.Tensor  # which stay on the host

    def to(self, device):
        return Clips(self.waves.to(device).half(), self.lengths)


class Graph:
    """Neither a container nor a dataclass, and it moves in place."""

    def __init__(self, edges):
        self.edges = edges

    def to(self, device):
        self.edges = self.edges.to(device)


class Objects(IterableDataset):
    def __iter__(self):
        boxes = tv_tensors.BoundingBoxes(torch.ones(8, 4), format="XYWH", canvas_size=(9, 9))
        yield {
            "packed": pack_sequence([torch.ones(1), torch.arange(3.0)], enforce_sorted=False),
            "nested": [Clips(torch.ones(2, 20_000), torch.tensor([3, 1]))],
            "graph": Graph(torch.arange(4)),
            "boxes": boxes,
        }


def described(batch):
    packed, (clips,), boxes = batch["packed"], batch["nested"], batch["boxes"]
    return {
        "packed": [packed.data.device.type, packed.batch_sizes.tolist()],
        "clips": [clips.waves.device.type, str(clips.waves.dtype), clips.lengths.device.type],
        "graph": batch["graph"].edges.device.type,
        "boxes": [boxes.device.type, type(boxes).__name__, boxes.format.name],
    }


def expected_on(device):
    return {
        "packed": [device, [2, 1, 1]],
        "clips": [device, "torch.float16", "cpu"],
        "graph": device,
        "boxes": [device, "BoundingBoxes", "XYWH"],
    }
