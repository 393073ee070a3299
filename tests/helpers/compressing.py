"""Records of several kinds, and the ways in which others compress them."""

import gzip
import io
import zlib

import numpy as np
from isal import igzip


def _by_zlib(level=6, wbits=31, memory=8, strategy=zlib.Z_DEFAULT_STRATEGY, flush=None):
    def compress(data):
        deflater, parts = zlib.compressobj(level, zlib.DEFLATED, wbits, memory, strategy), []
        for at in range(0, len(data), 5000):
            parts += (
                deflater.compress(data[at : at + 5000]),
                deflater.flush(flush or zlib.Z_NO_FLUSH),
            )
        return b"".join(parts) + deflater.flush()

    return compress


def _in_members(compress, size):
    def members(data):
        parts = (compress(data[at : at + size]) for at in range(0, len(data), size))
        return compress(b"").join(parts)

    return members


def _with_a_name(data):
    with gzip.GzipFile("a name.tfrecord", "wb", fileobj=(file := io.BytesIO()), mtime=0) as packed:
        packed.write(data)
    return file.getvalue()


COMPRESSORS = {
    "gzip": _with_a_name,
    "as TensorFlow": _by_zlib(memory=9),
    "zlib": _by_zlib(wbits=15),
    "zlib with a small window": _by_zlib(wbits=9),
    "tiny blocks": _by_zlib(memory=1),
    "stored": _by_zlib(level=0),
    "fixed codes": _by_zlib(strategy=zlib.Z_FIXED),
    "no copies": _by_zlib(strategy=zlib.Z_HUFFMAN_ONLY),
    "sync flushes": _by_zlib(flush=zlib.Z_SYNC_FLUSH),
    "partial flushes": _by_zlib(flush=zlib.Z_PARTIAL_FLUSH),
    "ISA-L": lambda data: igzip.compress(data, 1, mtime=0),
    "members": _in_members(_by_zlib(), 70_001),
    "tiny members": _in_members(_by_zlib(), 999),
    "zlib members": _in_members(_by_zlib(wbits=15), 40_000),
}


def payloads(seed, nbytes):
    """Stretches of noise, of text-like bytes, of zeros and of repeats, in records of any size."""
    rng, made = np.random.default_rng(seed), [b"abc"]
    while (nbytes := nbytes - len(made[-1]) - 16) > 0:
        size, kind = int(rng.choice([0, 30, 300, 300, 3000])), len(made) // 60 % 4
        fresh = rng.integers(0, (256, 24, 1, 256)[kind], size, np.uint8).tobytes()
        made.append(made[-int(rng.integers(1, 30))] if kind == 3 and len(made) % 2 else fresh)
    return made
