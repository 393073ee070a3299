"""Each loader's pipeline, as an endless stream of batches.

Each loader lives in an environment of its own, so each function imports what it needs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from workloads import OURS, RELEASE, Workload, shards

Batches = Iterable[dict[str, Any]]


def our_features(work: Workload) -> dict[str, Any]:
    import wds_tfrec as wt

    return {
        name: wt.Image(224, crop="random", flip=True) if name == "image" else wt.Feature(*kind)
        for name, kind in work.columns.items()
    }


def our_dataset(work: Workload, urls: list[str], **options: Any) -> Any:
    """One shuffled epoch of samples."""
    import wds_tfrec as wt

    features = our_features(work) if work.declared else None
    dataset = wt.TFRecordDataset(urls, features=features, **options).shuffle(work.shuffle)
    if "image" in work.columns and not work.declared:
        return dataset.decode("pil").map_dict(image=_augmentation())
    return dataset


def ours(work: Workload, urls: list[str], cores: int) -> Batches:
    import wds_tfrec as wt

    dataset = our_dataset(work, urls).repeat().batched(work.batch)
    if "image" in work.columns and not work.declared:  # the user's functions need processes
        return wt.Loader(dataset, num_workers=_workers(cores))
    return wt.Loader(dataset)


def tf_data(
    work: Workload, urls: list[str], cores: int, buffer_mb: int = 8, readers: int | None = None
) -> Batches:
    import tensorflow as tf

    auto = tf.data.AUTOTUNE
    features = {
        name: tf.io.FixedLenFeature(*(((), tf.string) if name == "image" else (shape, dtype)))
        for name, (dtype, shape) in work.columns.items()
    }

    def picture(record: Any) -> dict[str, Any]:
        sample = tf.io.parse_single_example(record, features)
        start, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(sample["image"]),
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        window = tf.concat([start[:2], size[:2]], 0)
        image = tf.io.decode_and_crop_jpeg(sample["image"], window, channels=3)
        image = tf.image.resize(image, (224, 224))
        return {**sample, "image": tf.cast(tf.image.random_flip_left_right(image), tf.uint8)}

    records = tf.data.TFRecordDataset(
        tf.data.Dataset.from_tensor_slices(urls).shuffle(len(urls)).repeat(),
        compression_type="GZIP" if work.data.endswith("gzip") else "",
        buffer_size=buffer_mb << 20,
        num_parallel_reads=readers,
    ).shuffle(work.shuffle)
    parallel = {"num_parallel_calls": auto, "deterministic": False}
    if "image" in work.columns:
        batches = records.map(picture, **parallel).batch(work.batch, drop_remainder=True)
    else:
        batches = records.batch(work.batch, drop_remainder=True)
        batches = batches.map(lambda batch: tf.io.parse_example(batch, features), **parallel)
    return batches.prefetch(auto).as_numpy_iterator()


def forms(work: Workload, loader: str, cores: int) -> list[dict[str, int]]:
    """Options of a pipeline whose best choice depends on the machine, so that all are measured."""
    if loader != "tf.data" or "image" in work.columns:
        return [{}]
    parallel = [{"buffer_mb": 1, "readers": cores}] if cores > 1 else []
    return [{"buffer_mb": 8}, {"buffer_mb": 1}, *parallel]


def dali(work: Workload, urls: list[str], cores: int) -> Batches:
    from nvidia.dali import fn, pipeline_def, tfrecord

    kinds = {"int64": (tfrecord.int64, 0), "float32": (tfrecord.float32, 0.0)}
    features = {
        name: tfrecord.FixedLenFeature((), tfrecord.string, "")
        if name == "image"
        else tfrecord.FixedLenFeature(list(shape), *kinds[dtype])
        for name, (dtype, shape) in work.columns.items()
    }

    # The static executor is the faster one on a CPU.
    @pipeline_def(batch_size=work.batch, num_threads=cores, device_id=None, exec_dynamic=False)
    def graph() -> tuple[Any, ...]:
        sample = fn.readers.tfrecord(
            path=urls,
            index_path=shards(work.data, "dali"),
            features=features,
            random_shuffle=True,
            initial_fill=work.shuffle,
        )
        if "image" in sample:
            image = fn.decoders.image_random_crop(
                sample["image"],
                random_area=(0.08, 1),
                random_aspect_ratio=(3 / 4, 4 / 3),
                use_fast_idct=True,
            )
            sample["image"] = fn.resize_crop_mirror(
                image, size=(224, 224), mirror=fn.random.coin_flip(), antialias=False
            )
        return tuple(sample[name] for name in work.columns)

    pipeline = graph()
    while True:
        columns = (np.asarray(column.as_tensor()) for column in pipeline.run())
        yield dict(zip(work.columns, columns, strict=True))


def tfrecord_package(work: Workload, urls: list[str], cores: int) -> Batches:
    import torch
    from tfrecord import iterator_utils, reader

    def batches() -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        own = itertools.cycle(urls[worker.id :: worker.num_workers] if worker else urls)
        samples = itertools.chain.from_iterable(reader.tfrecord_loader(url, None) for url in own)
        samples = iterator_utils.shuffle_iterator(samples, work.shuffle)
        while rows := list(itertools.islice(samples, work.batch)):
            # NumPy stacks faster than torch's collation, and needs no shared memory per column.
            yield {name: np.array([row[name] for row in rows]) for name in rows[0]}

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self) -> Iterator[dict[str, Any]]:
            return batches()

    return torch.utils.data.DataLoader(Stream(), None, num_workers=_workers(cores), collate_fn=dict)


def webdataset(work: Workload, urls: list[str], cores: int) -> Batches:
    import torch
    import webdataset as wds
    from torchvision.io import decode_jpeg

    tars = shards(work.data, "tar")
    samples = wds.WebDataset(tars, resampled=True, shardshuffle=False)
    samples = samples.shuffle(work.shuffle, initial=work.shuffle)
    if work.declared:  # free to choose its decoder, and torchvision's is faster than Pillow

        def decode(data: bytes) -> Any:
            return decode_jpeg(torch.frombuffer(bytearray(data), dtype=torch.uint8))

        samples = samples.map_dict(jpg=decode, cls=int)
    else:
        samples = samples.decode("pil")
    batches = samples.to_tuple("jpg", "cls").map_tuple(_augmentation()).batched(work.batch)
    loader = wds.WebLoader(batches, batch_size=None, num_workers=_workers(cores))
    return ({"image": images, "label": labels} for images, labels in loader)


def _augmentation() -> Callable[[Any], Any]:
    from torchvision.transforms import v2

    return v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()])


def _workers(cores: int) -> int:
    return cores if cores > 1 else 0


# A loader's pipeline, and the module whose import is not charged to it.
LOADERS: dict[str, tuple[Callable[..., Batches], str]] = {
    OURS: (ours, "wds_tfrec.loader"),
    RELEASE: (ours, "wds_tfrec.loader"),
    "tf.data": (tf_data, "tensorflow"),
    "DALI": (dali, "nvidia.dali"),
    "tfrecord": (tfrecord_package, "tfrecord"),
    "webdataset": (webdataset, "webdataset"),
}
