"""What is known of a dataset without reading it: counts, offsets and versions, and their files."""

from .catalog import Catalog
from .counter import in_parallel
from .files import write_manifest
from .scanning import count_shards, scan_shard
from .shard import ShardIndex

__all__ = ["Catalog", "ShardIndex", "count_shards", "in_parallel", "scan_shard", "write_manifest"]
