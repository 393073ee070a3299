"""PNG and TIFF files of any depth, written from the specifications, since Pillow can't."""

import io
import struct
import zlib

import numpy as np
import PIL.Image

ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
ADAM7 += [(1, 0, 2, 1)]


def encode(pixels, format="PNG", **options):
    image = PIL.Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def noise(dtype, bands, height=5, width=7):
    """Values from all over the dtype's range; floats are between -1 and 1."""
    rng, shape = np.random.default_rng(0), (height, width, bands)
    if np.dtype(dtype).kind == "f":
        return rng.uniform(-1, 1, shape).astype(dtype)
    return np.frombuffer(rng.bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)


def chunk(kind, body):
    return struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", zlib.crc32(kind + body))


def png(pixels, interlaced=False, filter_type=0):
    height, width, bands = pixels.shape
    stored = pixels.astype(pixels.dtype.newbyteorder(">"))
    passes = [stored[y::dy, x::dx] for y, x, dy, dx in ADAM7] if interlaced else [stored]
    rows = [bytes([filter_type]) + row.tobytes() for part in passes for row in part if row.size]
    layout = 8 * pixels.itemsize, [0, 4, 2, 6][bands - 1], 0, 0, interlaced
    header = chunk(b"IHDR", struct.pack(">II5B", width, height, *layout))
    body = chunk(b"IDAT", zlib.compress(b"".join(rows)))
    return b"\x89PNG\r\n\x1a\n" + header + body + chunk(b"IEND", b"")


def tiff(pixels, order="<", deflate=False, planar=False, extra=0):
    """Grey or RGB. Further bands are of the kind `extra`: 0 is unspecified, and 2 is alpha."""
    height, width, bands = pixels.shape
    stored = pixels.astype(pixels.dtype.newbyteorder(order))
    planes = stored.transpose(2, 0, 1) if planar else [stored]
    strips = [zlib.compress(p.tobytes()) if deflate else p.tobytes() for p in planes]
    sizes, colours = list(map(len, strips)), 3 if bands > 2 else 1
    tags = {
        256: [width],
        257: [height],
        258: [8 * pixels.itemsize] * bands,
        259: [8 if deflate else 1],
        262: [2 if colours == 3 else 1],
        273: [8 + sum(sizes[:i]) for i in range(len(sizes))],
        277: [bands],
        278: [height],
        279: sizes,
        284: [2 if planar else 1],
        338: [extra] * (bands - colours),
        339: ["uif".index(pixels.dtype.kind) + 1] * bands,
    }
    body, entries = b"".join(strips), []
    for tag, values in tags.items():
        packed = struct.pack(f"{order}{len(values)}H", *values)
        if len(packed) > 4:
            body, packed = body + packed, struct.pack(f"{order}I", 8 + len(body))
        if values:
            entries.append(struct.pack(f"{order}HHI4s", tag, 3, len(values), packed))
    start = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)
