"""What scripts/demo runs, once everything is installed."""

import io
import sys
import tempfile

import PIL.Image

import wds_tfrec as wt
from wds_tfrec.cli import main


def write_image_shards(folder: str) -> str:
    with wt.ShardWriter(f"{folder}/demo-%05d.tfrecord", maxcount=100) as writer:
        for number in range(1234):
            jpeg = io.BytesIO()
            PIL.Image.new("RGB", (64, 48), (number % 256, number // 5, 99)).save(jpeg, "JPEG")
            writer.write({"image": jpeg.getvalue(), "label": number % 10})
    return f"{folder}/demo-*.tfrecord"


def pipeline(urls: list[str]) -> wt.TFRecordDataset:
    features = {"image": wt.Image(32, crop="random", flip=True), "label": wt.Feature("int64")}
    return wt.TFRecordDataset(urls, features=features).shuffle(100).batched(16, pad=True)


if __name__ == "__main__":
    if any(not argument.startswith("-") for argument in sys.argv[1:]):
        sys.exit(main(["check", *sys.argv[1:]]))
    with tempfile.TemporaryDirectory() as folder:
        print("Writing 1,234 images to 13 shards, and streaming them.", file=sys.stderr)
        own = [] if sys.argv[1:] else ["--pipeline", "demo:pipeline"]
        sys.exit(main(["check", write_image_shards(folder), *own, *sys.argv[1:]]))
