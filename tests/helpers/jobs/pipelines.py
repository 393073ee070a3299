"""Loaders as users write them, for `wds-tfrec check --pipeline`."""

import os

import torch.distributed as dist
import webdataset as wds
from torch.utils.data import DataLoader

import wds_tfrec as wt


def tuples(urls):
    return wt.Loader(
        wt.TFRecordDataset(urls).shuffle(9).to_tuple("label").batched(8, partial=False)
    )


def mix_with_a_small_source(urls):
    records = wt.TFRecordDataset(urls)
    mixed = wt.mix({"small": records.slice(6), "large": records.slice(6, 26)}, [1, 1])
    return mixed.shuffle(9).to_tuple("label").batched(4).with_epoch(3)


def forgets_shards(urls):
    options = {"shard_selection": lambda u: u[dist.get_rank() :: 3], "equal_steps": False}
    return wt.TFRecordDataset(urls, **options).to_tuple("label")


def fails_on_one_rank(urls):
    return wt.TFRecordDataset(urls).map(lambda sample: 1 / (1 - dist.get_rank()) and sample)


def unsplit_tar():
    dataset = wds.WebDataset(os.environ["TAR"], shardshuffle=False, nodesplitter=None)
    return DataLoader(dataset, batch_size=2)
