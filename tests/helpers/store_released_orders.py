"""Made orders-1.jsonl, counts-1.json and their shards in tests/data/formats.

To add a case, run it again with the released code, built in a checkout of commit 27148e4:

    PYTHONPATH=CHECKOUT python tests/helpers/store_released_orders.py
"""

import io
import json
import os
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import PIL.Image
from released_cases import CASES, PLAIN, SIZES
from shards import write_shards

import wds_tfrec as wt

FORMATS = Path(__file__).resolve().parent.parent / "data" / "formats"
ENDLESS_STEPS = 14


def write_fixed_shards():
    write_shards(Path("plain"), SIZES)
    write_shards(Path("gzip"), SIZES, "gzip")
    content = bytearray(Path(PLAIN[2]).read_bytes())
    for place in (200, 1200):  # within payloads, so each costs one record
        content[place] ^= 1
    Path("damaged.tfrecord").write_bytes(content)
    with wt.TFRecordWriter("pictures.tfrecord") as writer:
        for number in range(11):
            encoded = io.BytesIO()
            picture = PIL.Image.new("L", (40 + number, 60 - number), number)
            picture.save(encoded, "PNG" if number % 3 else "JPEG")
            writer.write({"id": number, "image": encoded.getvalue()})


def stored(case):
    state = None
    for layout in (*case.earlier, case.layout):
        loader = replace(case, layout=layout).loader()
        if start := state:
            loader.load_state_dict(state)
        steps, states = case.run(loader, ENDLESS_STEPS if "for ever" in case.chain else None)
        state = states[min(2, len(states) - 1)]
    first = start or states[0]
    ends = sum(step.startswith("0:") for step in steps)
    chosen = sorted({1, ends // 2, ends - 1, ends, len(steps) - 2} & set(range(1, len(steps))))
    return {
        "case": case.name,
        "state": first,
        "later": {at: {k: v for k, v in states[at].items() if v != first[k]} for at in chosen},
        "steps": steps,
    }


def store_count_cache(folder):
    os.environ["WDS_TFREC_CACHE"] = str(folder / "cache")
    urls = write_shards(folder / "shards", [3000, 0, 7])
    urls[2] = write_shards(folder / "gzip", [3000, 0, 7], "gzip")[2]
    urls[2] = str(Path(urls[2]).replace(folder / "shards" / "part-002.tfrecord"))
    len(wt.TFRecordDataset(urls))
    [cache] = (folder / "cache" / "counts-1").glob("*.json")
    Path("counts-1.json").write_bytes(cache.read_bytes())


def main():
    warnings.simplefilter("ignore", UserWarning)
    os.chdir(FORMATS)
    if not Path("plain").exists():  # the states' fingerprints cover their bytes
        write_fixed_shards()
    with tempfile.TemporaryDirectory() as folder:
        store_count_cache(Path(folder))
        lines = [stored(case) for case in CASES.values()]
    assert all(line["state"]["version"] == 1 for line in lines), "this is not the released code"
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    Path("orders-1.jsonl").write_text(text)


if __name__ == "__main__":
    main()
