"""`evaluate` and `predict`, against the stock Trainer on a list of the same samples."""

import numpy as np
import pytest
import torch
from trainer_runs import arguments, make_trainer, need_transformers, numbers

import wds_tfrec as wt

hf = need_transformers()


class Echo(torch.nn.Linear):
    main_input_name = "x"

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x, labels=None):
        return {"loss": x.float().mean(), "logits": x.float(), "second loss": x.sum()}


def with_boxes(samples):
    boxes = [{"boxes": torch.full((5 + s["x"], 4), s["x"])} for s in samples]
    return {"x": torch.tensor([s["x"] for s in samples]), "labels": boxes}


def two_rows_each(samples):
    x = torch.tensor([s["x"] for s in samples]).repeat_interleave(2)
    return {"x": x, "labels": -x}


def growing(samples):
    x = torch.tensor([[s["x"]] * (1 + samples[0]["x"]) for s in samples])
    return {"x": x, "labels": x}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("collate", "are_joined"),
    [(with_boxes, False), (two_rows_each, False), (two_rows_each, True), (growing, True)],
)
def test_metrics_get_what_the_stock_trainer_gives(tmp_path, collate, are_joined, workers):
    settings = {"per_device_eval_batch_size": 3, "eval_do_concat_batches": are_joined}
    settings |= {"include_for_metrics": ["inputs", "loss"], "dataloader_num_workers": workers}
    scored = []
    options = {"data_collator": collate}
    options["compute_metrics"] = lambda found: scored.append(tuple(found)) or {"n": np.int64(7)}
    stock = hf.Trainer(Echo(), arguments(tmp_path, **settings), **options)
    expected = stock.evaluate([{"x": number} for number in range(12)])
    found = make_trainer(tmp_path, Echo(), settings, **options).evaluate(numbers(tmp_path, 12))
    torch.testing.assert_close(scored[1], scored[0])
    assert (found["eval_n"], found["eval_loss"]) == (7, pytest.approx(expected["eval_loss"]))
    assert found.keys() == expected.keys()


def test_lists_that_joining_would_cut_are_refused(tmp_path):
    settings = {"per_device_eval_batch_size": 3}
    trainer = make_trainer(tmp_path, Echo(), settings, data_collator=with_boxes)
    with pytest.raises(ValueError, match="eval_do_concat_batches=False"):
        trainer.predict(numbers(tmp_path, 4))


def halves(sample):
    return [{"x": 2 * sample["x"] + n} for n in range(2)]


CHAINS = {
    "records without keys": (lambda d, _: d.map(lambda s: {"x": s["x"], "__key__": None}), 50),
    "shuffled records": (lambda d, _: d.shuffle(30), 50),
    "items": (lambda d, counts: d.flat_map(halves).counted(counts), 100),
    "shuffled items": (lambda d, counts: d.flat_map(halves).counted(counts).shuffle(30), 100),
    "bucketed items": (
        lambda d, counts: d.flat_map(halves).bucketed(lambda s: -s["x"] % 3, [0, 2], counts=counts),
        100,
    ),
    "items of items": (lambda d, counts: d.flat_map(halves).flat_map(halves).counted(counts), 200),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_predictions_are_in_the_stored_order(tmp_path, chain):
    make, count = CHAINS[chain]
    trainer = make_trainer(tmp_path, Echo(), {"dataloader_num_workers": 2})
    found = trainer.predict(make(numbers(tmp_path, 50), tmp_path / "counts"))
    assert found.predictions[1].tolist() == list(range(count))


def test_packed_rows_are_in_the_order_of_a_plain_pass(tmp_path):
    with wt.ShardWriter(tmp_path / "text-%d", maxcount=150) as writer:
        for number in range(300):
            writer.write({"x": [number] * (1 + number * 7 % 8)})
    documents = wt.TFRecordDataset(f"{tmp_path}/text-*", features={"x": wt.Feature("int64", (-1,))})
    rows = documents.pack({"x": 8}).map(lambda row: {"x": row["x"]})
    found = make_trainer(tmp_path, Echo(), {"dataloader_num_workers": 2}).predict(rows)
    assert found.predictions[1].tolist() == [row["x"].tolist() for row in rows]


def test_predictions_that_cannot_be_sorted_are_refused(tmp_path):
    trainer = make_trainer(tmp_path, Echo(), data_collator=two_rows_each)
    with pytest.raises(ValueError, match="Leave shuffle out"):
        trainer.predict(numbers(tmp_path, 50).shuffle(30))
