"""`TFRecordDataset`: the description of a pipeline, and the iterator that runs it."""

from .chain import TFRecordDataset

__all__ = ["TFRecordDataset"]
