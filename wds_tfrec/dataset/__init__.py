"""`TFRecordDataset`: the description of a pipeline, and the iterator that runs it."""

from .chain import TFRecordDataset
from .mix import mix

__all__ = ["TFRecordDataset", "mix"]
