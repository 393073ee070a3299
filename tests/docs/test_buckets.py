"""The programs of buckets.md, speech.md and translation.md, on toy data and with small models."""

import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tokenizers
import torch
import transformers
from conftest import ROOT

import wds_tfrec as wt

RATE, LETTER, FRAME, LETTERS = 16_000, 3200, 1600, 5


def programs_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def trained(job, model, epochs, rate, **names):
    """Runs a job's setup once and its loop for some epochs. Gives its names, and all it saw."""
    optimizer, seen = torch.optim.Adam(model.parameters(), rate), []

    def train_step(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen[-1].append({**names["batch"], "loss": loss.item()})

    assert len([line for line in job.splitlines() if line]) <= 15
    names.update(model=model, train_step=train_step)
    for epoch in range(epochs):
        seen.append([])
        exec(job[job.index("\nfor batch") :] if epoch else job, names)
    return names, seen


def mean_loss(batches):
    return np.mean([batch["loss"] for batch in batches])


def test_the_shapes_of_buckets():
    with wt.ShardWriter("data/train-%d") as writer:
        for length in [32] * 300 + [33] * 130 + [512] * 17:
            writer.write({"tokens": [1] * length})
    exec(programs_of("buckets.md")[0], names := {})
    shapes = sorted(tuple(batch["tokens"].shape) for batch in names["train"])
    assert shapes == [(16, 512), (64, 128), (64, 128), (256, 32)]


def spoken(ids):
    """Each letter is a tone, and then as long a silence."""
    time = np.arange(LETTER) / RATE
    return np.ravel([np.sin(2 * np.pi * 500 * n * time) * (time < 0.1) / 2 for n in ids])


class Listener(torch.nn.Linear):
    def forward(self, waves, lengths):
        spectra = torch.fft.rfft(waves.unflatten(1, (-1, FRAME))).abs()
        tones = spectra[..., 50 : 50 * LETTERS + 1 : 50] / 100
        return super().forward(tones).log_softmax(2).transpose(0, 1), lengths // FRAME


def test_speech_is_learned_with_a_ctc_loss():
    write, job, unstored, windows = programs_of("speech.md")
    rng, corpus = np.random.default_rng(0), []
    for number, letters in enumerate(rng.lognormal(2.7, 1, 150).clip(1, 150).astype(int)):
        path = Path(f"{number}.{'flac' if number % 2 else 'wav'}")
        corpus.append((path, ids := rng.integers(1, LETTERS + 1, letters).tolist()))
        soundfile.write(path, spoken(ids), RATE)
    exec(write, {"corpus": corpus})

    names, (first, *_, last) = trained(job, Listener(LETTERS, LETTERS + 1), epochs=4, rate=0.1)
    assert mean_loss(last) < 0.1 * first[0]["loss"]
    texts = []
    for batch in last:
        for wave, text, length in zip(
            *map(batch.get, ["audio", "text", "text/length"]), strict=True
        ):
            texts.append(text[:length].tolist())
            due = np.pad(spoken(texts[-1]), (0, len(wave) - LETTER * len(texts[-1])))
            assert np.abs(wave.numpy() - due).max() < 1e-4
    assert sorted(texts) == sorted(ids for _, ids in corpus)

    exec(unstored, names)
    assert len(names["clips"].listed([64, 16, 4])) == len(last)

    exec(windows, names)
    epochs = [torch.cat([batch["wave"] for batch in names["seconds"]]) for _ in range(2)]
    assert epochs[0].shape == (sum(len(ids) * LETTER // RATE for _, ids in corpus), RATE)
    assert epochs[0][:, 0].sort()[0].tolist() != epochs[1][:, 0].sort()[0].tolist()


def test_translation_is_learned_from_text_pairs():
    words = {"eins": "one", "zwei": "two", "drei": "three"}
    vocabulary = {word: n for n, word in enumerate(["<pad>", *words, *words.values()])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3, 0.9, 400).astype(int).clip(2)
    with wt.ShardWriter("data/train-%d", maxcount=150) as writer:
        for word, length in zip(rng.choice(list(words), len(lengths)), lengths, strict=True):
            writer.write({"de": f"{word} " * length, "en": f"{words[word]} " * (length - 1)})
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=7, decoder_start_token_id=0, dropout_rate=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)

    names, (first, _, last) = trained(programs_of("translation.md")[0], model, epochs=3, rate=0.02)
    assert mean_loss(last) < 0.1 * first[0]["loss"]
    assert names["loader"].stats()["dropped"] == (lengths > 128).sum() > 0
    sources = torch.cat([batch["source/length"] for batch in last])
    assert sorted(sources.tolist()) == sorted(lengths[lengths <= 128])
    for batch in last:
        is_word = batch["target"] != -100
        assert (is_word.sum(1) == batch["source/length"] - 1).all()
        assert (batch["target"] == batch["source"] + len(words))[is_word].all()
