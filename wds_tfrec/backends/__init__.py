"""The only code that knows torch_xla and torch.distributed."""

from .collectives import gather

__all__ = ["gather"]
