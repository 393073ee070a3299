"""Statistics of a dataset's numbers, for normalising them."""

from .measure import statistics

__all__ = ["statistics"]
