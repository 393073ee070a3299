"""The few TensorFlow messages that we need, in a private pool so that TensorFlow can load too."""

from __future__ import annotations

import functools
from typing import Any

# Each field is (name, number, type); `*` marks a repeated one, and `|` a member of the oneof.
# Maps are spelled as the repeated entries that they are on the wire, with each value left encoded
# so that only wanted features are parsed.
_MESSAGES = {
    "Example": [("features", 1, "Map"), ("feature_lists", 2, "Map")],
    "Map": [("entries", 1, "*Entry")],
    "Entry": [("name", 1, "bytes"), ("parts", 2, "*bytes")],
    "FeatureList": [("steps", 1, "*Feature")],
    "Feature": [("bytes", 1, "|Bytes"), ("float32", 2, "|Floats"), ("int64", 3, "|Ints")],
    "Bytes": [("values", 1, "*bytes")],
    "Floats": [("values", 1, "*float")],
    "Ints": [("values", 1, "*int64")],
    "Tensor": [
        ("dtype", 1, "int32"),
        ("shape", 2, "Shape"),
        ("content", 4, "bytes"),
        ("float32", 5, "*float"),
        ("float64", 6, "*double"),
        ("int32", 7, "*int32"),
        ("bytes", 8, "*bytes"),
        ("complex64", 9, "*float"),
        ("int64", 10, "*int64"),
        ("bool", 11, "*bool"),
        ("complex128", 12, "*double"),
        ("half_bits", 13, "*int32"),
        ("uint32", 16, "*uint32"),
        ("uint64", 17, "*uint64"),
    ],
    "Shape": [("dims", 2, "*Dim")],
    "Dim": [("size", 1, "int64")],
}


@functools.cache
def message_classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="wds_tfrec.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, spelling in fields:
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if spelling[0] == "*" else field.LABEL_OPTIONAL
            kind = spelling.lstrip("*|")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if spelling[0] == "|":
                field.oneof_index = 0
        if any(field.HasField("oneof_index") for field in message.field):
            message.oneof_decl.add(name="kind")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
