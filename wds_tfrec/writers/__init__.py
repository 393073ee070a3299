"""Writes TFRecord shards that TensorFlow can read."""

from .writers import ShardWriter, TFRecordWriter

__all__ = ["ShardWriter", "TFRecordWriter"]
