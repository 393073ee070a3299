"""Builds records byte by byte, and reads them with protobuf's own maps as the oracle."""

import functools
import io
import struct

import crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from wds_tfrec.errors import DataError
from wds_tfrec.format import RecordReader


def _field(name, number, kind, label="OPTIONAL", more=""):
    kind = f"type: TYPE_{kind}" if kind.isupper() else f'type: TYPE_MESSAGE type_name: "{kind}"'
    return f'field {{ name: "{name}" number: {number} label: LABEL_{label} {kind} {more} }}'


def _map(name, value):
    return f"""message_type {{ name: "{name}" {_field("map", 1, "MapEntry", "REPEATED")}
        nested_type {{ name: "MapEntry" options {{ map_entry: true }}
            {_field("key", 1, "STRING")} {_field("value", 2, value)} }} }}"""


@functools.cache
def message_classes():
    member = {"more": "oneof_index: 0"}
    source = f"""name: "oracle.proto" syntax: "proto3"
        message_type {{ name: "BytesList" {_field("value", 1, "BYTES", "REPEATED")} }}
        message_type {{ name: "FloatList" {_field("value", 1, "FLOAT", "REPEATED")} }}
        message_type {{ name: "Int64List" {_field("value", 1, "INT64", "REPEATED")} }}
        message_type {{ name: "Feature" oneof_decl {{ name: "kind" }}
            {_field("bytes_list", 1, "BytesList", **member)}
            {_field("float_list", 2, "FloatList", **member)}
            {_field("int64_list", 3, "Int64List", **member)} }}
        message_type {{ name: "FeatureList" {_field("feature", 1, "Feature", "REPEATED")} }}
        {_map("Features", "Feature")} {_map("FeatureLists", "FeatureList")}
        message_type {{ name: "SequenceExample"
            {_field("context", 1, "Features")} {_field("feature_lists", 2, "FeatureLists")} }}"""
    file = text_format.Parse(source, descriptor_pb2.FileDescriptorProto())
    # All are kept, since protobuf 4 crashes on a nested message whose class has been freed.
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


def protobuf_values(payload):
    def values(feature):
        if feature.HasField("int64_list"):
            return np.array(feature.int64_list.value, np.int64)
        if feature.HasField("float_list"):
            return np.array(feature.float_list.value, np.float32)
        items = list(feature.bytes_list.value)
        return items[0] if len(items) == 1 else items

    message = message_classes()["SequenceExample"].FromString(payload)
    lists = message.feature_lists.map
    return (
        {name: values(feature) for name, feature in message.context.map.items()},
        {name: [values(step) for step in steps.feature] for name, steps in lists.items()},
    )


def plain(value):
    """A form in which == also compares dtypes and shapes, and NaN equals NaN."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if hasattr(value, "dtype"):
        return str(value.dtype), tuple(value.shape), repr(value.tolist())
    return value


def varint(value, extra=0):
    """`extra` adds needless bytes, which parsers must accept."""
    value %= 1 << 64
    size = min(10, max(1, -(-value.bit_length() // 7)) + extra)
    return bytes(value >> 7 * i & 127 | 128 * (i < size - 1) for i in range(size))


def part(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def ints(*values):
    return part(3, part(1, b"".join(map(varint, values))))


def floats(*values):
    return part(2, part(1, struct.pack(f"<{len(values)}f", *values)))


def texts(*values):
    return part(1, b"".join(part(1, value) for value in values))


def entry(name, value):
    return part(1, part(1, name.encode()) + part(2, value))


def example(features=(), lists=()):
    context = b"".join(entry(name, value) for name, value in dict(features).items())
    steps = [entry(name, b"".join(part(1, s) for s in all_)) for name, all_ in dict(lists).items()]
    return part(1, context) + (part(2, b"".join(steps)) if steps else b"")


def tensor(dtype_number, shape, rest):
    dims = b"".join(part(2, b"\x08" + varint(size)) for size in shape)
    return b"\x08" + varint(dtype_number) + part(2, dims) + rest


class OddWriter:
    """Writes random features in every form that the wire format allows."""

    NAMES = ("a", "b", "label", "é", "sixteen_letters_", "x/" * 9, "y/" + "x/" * 8, "z" * 130)

    def __init__(self, rng):
        self.rng = rng

    def part(self, number, content):
        extra = self.rng.choice([0, 0, 0, 0, 1, 2])
        return varint(number << 3 | 2, extra) + varint(len(content), extra) + content

    def unknown(self):
        forms = [
            b"\x48\x96\x01",
            b"\x49" + bytes(8),
            b"\x4d1234",
            part(9, b"?"),
            b"\x09" + bytes(8),
        ]
        group = b"\x4b\x53\x54" + part(1, b"inside") + b"\x4c"
        return self.rng.choice([*forms, group]) if self.rng.random() < 0.1 else b""

    def several(self, make, counts=(1, 1, 1, 1, 0, 2, 3)):
        return b"".join(make() + self.unknown() for _ in range(self.rng.choice(counts)))

    def run(self, kind):
        rng = self.rng
        if kind == 1:
            return self.part(1, rng.randbytes(rng.choice([0, 1, 4, 200])))
        count = rng.choice([0, 1, 1, 2, 7, 40, 90])
        if kind == 2:
            tag, values = b"\x0d", [struct.pack("<f", rng.gauss(0, 9)) for _ in range(count)]
        else:
            widths = rng.choice([[7], [7, 14, 21], [5, 28], [7] * 30 + [35], range(1, 65)])
            values = [
                varint(rng.getrandbits(rng.choice(widths)), rng.random() < 0.02)
                for _ in range(count)
            ]
            tag = b"\x08"
        if rng.random() < 0.2:
            return b"".join(tag + value for value in values)
        return self.part(1, b"".join(values))

    def feature(self):
        def one_list():
            kind = self.rng.choice([1, 2, 3, 3])
            return self.part(kind, self.several(lambda: self.run(kind)))

        return self.several(one_list)

    def feature_list(self):
        return self.several(lambda: self.part(1, self.feature()))

    def entry(self, make_value):
        fields = [self.part(1, self.rng.choice(self.NAMES).encode())]
        fields += [self.part(2, make_value()) for _ in range(self.rng.choice([1, 1, 1, 0, 2]))]
        self.rng.shuffle(fields)
        return self.part(1, b"".join(fields))

    def record(self):
        def one_map():
            number, make = self.rng.choice([(1, self.feature)] * 3 + [(2, self.feature_list)])
            return self.part(number, self.several(lambda: self.entry(make), (1, 2, 5)))

        return self.several(one_map, (1, 1, 2, 3))


def masked_crc(data):
    crc = crc32c.crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(size):
    return struct.pack("<Q", size) + masked_crc(struct.pack("<Q", size))


def frame(payload):
    return header(len(payload)) + payload + masked_crc(payload)


def shard(payloads):
    return b"".join(map(frame, payloads))


class Trickle(io.RawIOBase):
    """Gives short reads and can't seek, like a pipe. With `error`, that takes the end's place."""

    def __init__(self, data, step, error=None):
        self.data, self.step, self.error = io.BytesIO(data), step, error

    def readinto(self, buffer):
        count = self.data.readinto(memoryview(buffer)[: self.step])
        if self.error and not count:
            raise self.error
        return count


def open_reader(data, **options):
    return RecordReader(
        io.BytesIO(data) if isinstance(data, bytes) else data, "my.shard", **options
    )


def read_all(reader):
    """(number, offset, payload or DataError) for each record number."""
    found = []
    while True:
        try:
            records = reader.read()
        except DataError as error:
            found.append((error.record, error.offset, error))
            continue
        if not records:
            return found
        places = records.places().tolist()
        found += [(p[1], p[2], payload) for p, payload in zip(places, records, strict=True)]
