"""From the `features=` and `parse=` arguments to a parser."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .declared import DeclaredParser
from .parsers import FunctionParser, MessageParser, Parser, RawParser
from .undeclared import ExampleParser


def make_parser(features: Any, parse: Any = "example") -> Parser:
    if features is not None:
        if parse != "example":
            raise ValueError("features= describes Examples, so it can't be combined with parse=")
        if isinstance(features, Parser):
            return features
        if not isinstance(features, Mapping):
            raise TypeError(
                'features must be a dict such as {"label": Feature("int64")}; '
                f"got {type(features).__name__}"
            )
        return DeclaredParser(dict(features))
    if parse == "example":
        return ExampleParser()
    if parse == "raw":
        return RawParser()
    if isinstance(parse, type) and hasattr(parse, "FromString"):
        return MessageParser(parse)
    if callable(parse):
        return FunctionParser(parse)
    raise ValueError(
        'parse must be "example", "raw", a protobuf message class or a function from bytes to a '
        f"dict; got {parse!r}"
    )
