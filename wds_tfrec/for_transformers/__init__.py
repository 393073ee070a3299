"""Hugging Face's Trainer for a TFRecordDataset, which it must not split among the ranks again."""

from .trainer import Trainer

__all__ = ["Trainer"]
