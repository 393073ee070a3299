"""The shards of a dataset, and how many records each holds."""

from .catalog import Catalog
from .counting import ShardIndex, count_shards, scan_shard
from .files import write_manifest

__all__ = ["Catalog", "ShardIndex", "count_shards", "scan_shard", "write_manifest"]
