"""From a record's bytes to typed values."""

from .feature import Feature
from .padding import Padding
from .parsers import Parser
from .select import make_parser

__all__ = ["Feature", "Padding", "Parser", "make_parser"]
