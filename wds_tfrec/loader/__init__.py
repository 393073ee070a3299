"""`Loader`: workers, epochs, state and delivery."""

from .loader import Loader

__all__ = ["Loader"]
