"""Our Trainer in this process, on the CPU."""

from importlib.util import find_spec

import pytest
from conftest import skip_outside_ci

import wds_tfrec as wt


def need_transformers():
    """For the head of a test module."""
    if not find_spec("transformers"):
        try:
            skip_outside_ci("transformers is not installed")
        except pytest.skip.Exception as skipped:
            skipped.allow_module_level = True
            raise
    return __import__("transformers")


def arguments(folder, **settings):
    settings = {"save_strategy": "no", "disable_tqdm": True, **settings}
    return need_transformers().TrainingArguments(folder / "out", use_cpu=True, **settings)


def make_trainer(folder, model, settings=(), **options):
    from wds_tfrec.for_transformers import Trainer

    return Trainer(model, arguments(folder, **dict(settings)), **options)


def numbers(folder, count, **options):
    """Records whose "x" counts up, in several shards."""
    if not list(folder.glob("numbers-*")):
        with wt.ShardWriter(folder / "numbers-%02d", maxcount=count // 3 + 1) as writer:
            for number in range(count):
                writer.write({"x": number})
    return wt.TFRecordDataset(f"{folder}/numbers-*", features={"x": wt.Feature("int64")}, **options)
