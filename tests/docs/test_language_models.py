"""The programs of the guide to language models."""

import re
from importlib.util import find_spec
from itertools import islice

import numpy as np
import pytest
import torch
from conftest import ROOT, skip_outside_ci

import wds_tfrec as wt

GUIDE = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "language-models.md").read_text(), re.S)


def run(defining, **names):
    exec(next(program for program in GUIDE if defining in program), names)
    return names


@pytest.fixture
def stored(tmp_path, monkeypatch):
    def store(folder, samples):
        with wt.ShardWriter(f"{folder}/%d.tfrecord") as writer:
            for sample in samples:
                writer.write(sample)

    monkeypatch.chdir(tmp_path)
    return store


def test_packing_stored_tokens(stored):
    tokens = np.arange(1, 16 * 2048 + 1)
    stored("tokens", [{"input_ids": part} for part in np.array_split(tokens, 50)])
    batches = [batch["input_ids"] for batch in run('"tokens/*.tfrecord"')["loader"]]
    assert [batch.shape for batch in batches] == [(8, 2048)] * 2
    assert np.array_equal(np.sort(np.concatenate(batches), axis=None), tokens)


def test_mixing_corpora(stored):
    for number, name in enumerate(["web", "code"], 1):
        stored(name, [{"input_ids": np.full(500, number)}] * 100)
    batches = islice(run("def corpus", wt=wt)["loader"], 10)
    firsts = [token for batch in batches for token in batch["input_ids"][:, 0].tolist()]
    assert (firsts.count(1), firsts.count(2)) == (64, 16)


def test_packing_text_with_labels(stored):
    stored("chats", [{"prompt": "ab", "answer": "c"}, {"prompt": "d", "answer": "ef"}])
    (row,) = run("def tokenise", wt=wt, encode=lambda text: list(text.encode()))["rows"]
    assert row["input_ids"][:7].tolist() == [*b"abcdef", 0]
    assert row["labels"][:7].tolist() == [-100, -100, *b"c", -100, *b"ef", -100]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("split", [False, True])
def test_packed_rows_have_the_loss_of_their_documents_apart(stored, attention, split):
    if not find_spec("transformers"):
        skip_outside_ci("transformers is not installed")
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    # Large weights, so that what a token sees matters to the loss.
    config = LlamaConfig(
        **sizes, num_attention_heads=2, initializer_range=0.5, attn_implementation=attention
    )
    model = LlamaForCausalLM(config).eval()
    documents = [torch.randint(50, (length,)) for length in (5, 9, 3, 7, 4)]
    stored("tokens", [{"input_ids": document.numpy()} for document in documents])
    dataset = wt.TFRecordDataset("tokens/*", features={"input_ids": wt.Feature("int32", (-1,))})
    (batch,) = wt.Loader(dataset.pack({"input_ids": 16}, split=split).batched(8))
    if split:  # the first row ends within the third document
        documents[2:3] = documents[2].split(2)

    predicted = [each[None] for each in documents if len(each) > 1]
    losses = [model(each, labels=each).loss.item() for each in predicted]
    apart = np.average(losses, weights=[each.numel() - 1 for each in predicted])
    loss_of = run("def loss_of")["loss_of"]
    assert loss_of(model, batch).item() == pytest.approx(apart, rel=1e-5)

    for trap in {"use_cache": True}, {"attention_mask": batch["input_ids/segments"] > 0}:
        leaky = loss_of(lambda trap=trap, **inputs: model(**inputs | trap), batch)
        assert leaky.item() != pytest.approx(apart, rel=1e-3)
