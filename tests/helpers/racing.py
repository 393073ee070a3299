"""Works the compiled code on many threads, for ThreadSanitizer. It imports no torch."""

import io
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image

from wds_tfrec import Feature, Image, TFRecordWriter
from wds_tfrec.features import make_parser
from wds_tfrec.format import RecordReader, Records
from wds_tfrec.format.extents import framed, local_file
from wds_tfrec.format.records import LEAD, new_chunk
from wds_tfrec.packing import Chunk, Packing, written

RECORDS = 400


def main(path):
    rng = np.random.default_rng(0)
    picture = io.BytesIO()
    PIL.Image.fromarray(rng.integers(0, 255, (90, 120, 3), np.uint8)).save(picture, "JPEG")
    with TFRecordWriter(path) as writer:
        for number in range(RECORDS):
            sample = {"id": number, "ids": np.arange(number % 50 + 1), "image": picture.getvalue()}
            sample |= {"word": str(number), "words": ["0"] * (number % 3)}
            writer.write({**sample, "padding": bytes(30_000 * (number % 40 == 0))})
    with RecordReader(open(path, "rb", buffering=0), path) as reader:
        offsets = reader.scan().offsets
    pictures = make_parser({"id": Feature("int64"), "image": Feature("bytes")}, "example")
    image = Image(32, crop="random")  # apart from the parser, which would make tensors of them
    tokens = make_parser({"ids": Feature("int32", (-1,))}, "example").ragged(["ids"])
    ids = {"vocabulary": list(map(str, range(RECORDS - 9))), "hash_buckets": 9}
    table = make_parser({"word": Feature("str", **ids), "words": Feature("str", -1, **ids)})
    shared = [Records.of([])] * 4  # so that one thread frees what another has read
    files = (local_file(path, os.stat(path).st_size, os.stat(path).st_mtime_ns),)

    def work(seed):
        rng = np.random.default_rng(seed)
        firsts = rng.integers(0, RECORDS - 8, 6)
        extents = np.zeros((len(firsts), 11), np.int64)
        for place, first in enumerate(firsts):
            extents[place, 2:8] = first, offsets[first], 0, 8, 120_000, LEAD + place * 120_000
        records = framed(extents, new_chunk(6 * 120_000), 1 << 30, True, files)
        assert len(records) == 6 * 8
        records = records.compacted()
        with RecordReader(open(path, "rb", buffering=0), path) as reader:
            records = Records.concat([records, reader.read(8), shared[seed % 4][:8]])
        shared[seed % 4] = records = records.take(rng.permutation(len(records)))
        columns = pictures.columns(records, None)
        image.columns("image", columns["image"], np.arange(len(records), dtype=np.uint64))
        assert columns["id"].tolist() == records.places()[:, 1].tolist()
        known = np.minimum(table.columns(records, None)["word"], RECORDS - 9)
        assert known.tolist() == np.minimum(columns["id"], RECORDS - 9).tolist()
        documents = tokens.columns(records, None)
        chunk = Chunk(Packing({"ids": 64}, seed % 2 == 0, 0, "error"), documents)
        rows = written([chunk] * len(chunk.tokens), np.arange(len(chunk.tokens)))
        assert np.count_nonzero(rows["ids/segments"]) == documents["ids"].lengths.sum()

    with ThreadPoolExecutor(6) as pool:
        print(len(list(pool.map(work, range(120)))), "tasks on 6 threads")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/shard")
