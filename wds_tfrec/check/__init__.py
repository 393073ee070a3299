"""`check_uniqueness`: proves that no two ranks or workers got the same sample."""

from .compare import check_uniqueness
from .report import Report

__all__ = ["Report", "check_uniqueness"]
