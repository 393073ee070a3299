"""Packed rows through real models and collators, against the same documents apart."""

from functools import partial

import numpy as np
import pytest
import torch
from trainer_runs import make_trainer, need_transformers

import wds_tfrec as wt

hf = need_transformers()

LENGTH, WORDS = 24, 32
DOCUMENTS = [np.random.default_rng(n).integers(4, WORDS, 1 + 7 * n % 13) for n in range(12)]
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": WORDS}


def make_model(kind="LlamaForCausalLM", **config):
    torch.manual_seed(0)
    kind = getattr(hf, kind)
    config = {"intermediate_size": 16, "initializer_range": 0.5, **SIZES, **config}
    return kind(kind.config_class(**config)).eval()


def make_tokenizer(side="right"):
    from tokenizers import Tokenizer, models

    words = models.WordLevel({str(n): n for n in range(WORDS)}, unk_token="3")
    names = {"pad_token": "0", "mask_token": "2", "padding_side": side}
    return hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), **names)


@pytest.fixture
def documents(tmp_path):
    with wt.TFRecordWriter(tmp_path / "documents") as writer:
        for tokens in DOCUMENTS:
            writer.write({"input_ids": tokens, "labels": tokens})
    features = dict.fromkeys(["input_ids", "labels"], wt.Feature("int32", (-1,)))
    return wt.TFRecordDataset(tmp_path / "documents", features=features)


@pytest.fixture
def rows(documents):
    return documents.pack({"input_ids": LENGTH, "labels": LENGTH})


def loss_apart(model):
    several = [torch.tensor(tokens)[None] for tokens in DOCUMENTS if len(tokens) > 1]
    sums = [model(input_ids=x, labels=x).loss * (x.numel() - 1) for x in several]
    return sum(sums) / sum(x.numel() - 1 for x in several)


def loss_packed(folder, model, rows, settings=(), **options):
    settings = {"per_device_eval_batch_size": 64, **dict(settings)}
    return make_trainer(folder, model, settings, **options).evaluate(rows)["eval_loss"]


def with_position_ids(row):
    tokens = row["input_ids"]
    return {"input_ids": tokens, "labels": tokens, "position_ids": row["input_ids/positions"]}


def with_a_mask_too(row):
    return {**with_position_ids(row), "attention_mask": row["input_ids/segments"] > 0}


def stacked_with_a_mask(samples):
    tokens = torch.tensor(np.stack([sample["input_ids"] for sample in samples])).long()
    return {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}


def of_input_ids(collate):
    return lambda samples: collate([{"input_ids": s["input_ids"].tolist()} for s in samples])


def language_modeling(side):
    collator = hf.DataCollatorForLanguageModeling
    return of_input_ids(collator(make_tokenizer(side), mlm=False, pad_to_multiple_of=16))


COLLATORS = {
    "default": lambda: {},
    "a tokenizer": lambda: {"processing_class": make_tokenizer()},
    "seq2seq": lambda: {"data_collator": hf.DataCollatorForSeq2Seq(make_tokenizer())},
    "padded right": lambda: {"data_collator": language_modeling("right")},
    "padded left": lambda: {"data_collator": language_modeling("left")},
    "flattening": lambda: {"data_collator": hf.DataCollatorWithFlattening()},
    "the user's": lambda: {"data_collator": stacked_with_a_mask},
}
FORMS = {
    "straight": lambda rows: rows,
    "position_ids": lambda rows: rows.map(with_position_ids),
    "and a mask": lambda rows: rows.map(with_a_mask_too),
}


@pytest.mark.parametrize("collator", COLLATORS)
@pytest.mark.parametrize("form", FORMS)
def test_the_loss_is_that_of_the_documents_apart(tmp_path, rows, form, collator):
    model, options = make_model(), COLLATORS[collator]()
    found = loss_packed(tmp_path, model, FORMS[form](rows), {"use_cache": True}, **options)
    assert found == pytest.approx(loss_apart(model).item(), rel=1e-5)


def test_keys_of_other_names(tmp_path, documents):
    rows = documents.rename(text="input_ids").pack({"text": LENGTH}).rename(input_ids="text")
    model = make_model("GPT2LMHeadModel")
    found = loss_packed(tmp_path, model, rows, data_collator=stacked_with_a_mask)
    assert found == pytest.approx(loss_apart(model).item(), rel=1e-5)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_training_step_has_the_gradient_of_the_documents_apart(tmp_path, rows, workers):
    model, expected = make_model(), make_model()
    loss_apart(expected).backward()
    settings = {"max_steps": 1, "max_grad_norm": 0, "dataloader_num_workers": workers}
    sgd = torch.optim.SGD, {"lr": 1.0}
    make_trainer(
        tmp_path, model, settings, train_dataset=rows, optimizer_cls_and_kwargs=sgd
    ).train()
    assert model.training
    for found, before in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(found, before - before.grad, atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", FORMS)
def test_padding_is_one_sequence_and_flash_attention_gets_the_borders(tmp_path, documents, form):
    model = make_model()
    model.config._attn_implementation_internal = "flash_attention_2"  # which needs a GPU to run
    rows = FORMS[form](documents.slice(1, 4).pack({"input_ids": 5000, "labels": 5000}).repeat(2))
    (batch,) = make_trainer(tmp_path, model, train_dataset=rows).get_train_dataloader()
    lengths = [8, 2, 9, 4981] * 2
    assert batch["position_ids"].flatten().tolist() == [n for each in lengths for n in range(each)]
    assert [batch[f"cu_seq_lens_{each}"].diff().tolist() for each in "qk"] == [lengths] * 2
    assert batch["max_length_q"] == batch["max_length_k"] == 4981


@pytest.mark.parametrize("kind", ["BertForMaskedLM", "RobertaForMaskedLM"])
def test_an_encoder_sees_each_document_alone_and_keeps_its_first_label(tmp_path, documents, kind):
    model, rows = make_model(kind), documents.slice(3).pack({"input_ids": 16, "labels": 16})
    found = make_trainer(tmp_path, model).predict(rows)
    apart = torch.cat([model(torch.tensor(tokens)[None]).logits[0] for tokens in DOCUMENTS[:3]])
    torch.testing.assert_close(torch.tensor(found.predictions[0, :11]), apart, atol=1e-4, rtol=0)
    assert found.label_ids[0].tolist() == [*np.concatenate(DOCUMENTS[:3]), *[-100] * 5]


def test_a_collator_may_hide_tokens(tmp_path, documents):
    collator = hf.DataCollatorForLanguageModeling(make_tokenizer(), mlm_probability=0.9)
    rows = documents.map(lambda s: {"input_ids": s["input_ids"].tolist()}).pack({"input_ids": 128})
    options = {"train_dataset": rows, "data_collator": collator}
    trainer = make_trainer(tmp_path, make_model("BertForMaskedLM"), {"max_steps": 1}, **options)
    (batch,) = trainer.get_train_dataloader()
    assert "attention_mask" not in batch and (batch["input_ids"] == 2).any()
    assert int((batch["position_ids"] == 0).sum()) == len(DOCUMENTS) + 1


class Wrapper(torch.nn.Module):
    def __init__(self, use_cache):
        super().__init__()
        self.inner = make_model(use_cache=use_cache)

    def forward(self, input_ids, position_ids=None, labels=None):
        return self.inner(input_ids=input_ids, position_ids=position_ids, labels=labels)


class Bag(torch.nn.Linear):
    def forward(self, input_ids, labels=None, segments=None):
        return {"loss": segments.max().float()}


def test_a_model_of_the_users_own(tmp_path, rows):
    model = Wrapper(use_cache=False).eval()
    assert loss_packed(tmp_path, model, rows) == pytest.approx(loss_apart(model).item(), rel=1e-5)


def test_the_users_collator_and_model_may_read_the_segments(tmp_path, documents):
    def collate(samples):
        (row,) = samples
        names = {"input_ids": "input_ids", "labels": "input_ids", "segments": "input_ids/segments"}
        return {name: torch.tensor(row[key])[None] for name, key in names.items()}

    rows, settings = documents.pack({"input_ids": 128}), {"remove_unused_columns": False}
    assert loss_packed(tmp_path, Bag(1, 1), rows, settings, data_collator=collate) == len(DOCUMENTS)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (partial(make_model, "BloomForCausalLM"), "sees no borders in position_ids"),
        (partial(make_model, "MambaForCausalLM"), "sees no borders in position_ids"),
        (partial(Wrapper, use_cache=True), "sees no borders in position_ids"),
        (partial(make_model, "LlamaForSequenceClassification", pad_token_id=0), "for one sample"),
        (partial(make_model, "T5ForConditionalGeneration"), "input_ids with position_ids"),
        (partial(Bag, 1, 1), "input_ids with position_ids"),
    ],
)
def test_a_model_in_which_documents_would_meet_is_refused(tmp_path, rows, make, reason):
    with pytest.raises(ValueError, match=reason):
        loss_packed(tmp_path, make(), rows)


def test_tokens_that_no_longer_fit_their_positions_are_refused(tmp_path, documents, rows):
    def cut(samples):
        return {key: value[:, 1:] for key, value in stacked_with_a_mask(samples).items()}

    with pytest.raises(ValueError, match="data_collator has cut or changed"):
        loss_packed(tmp_path, make_model(), rows, data_collator=cut)
    with pytest.raises(ValueError, match="does not fit the row's 23 tokens"):
        loss_packed(tmp_path, make_model(), rows.map_dict(input_ids=lambda tokens: tokens[1:]))
    uneven = documents.map_dict(labels=lambda x: x[1:]).pack({"input_ids": 24, "labels": 24})
    with pytest.raises(ValueError, match="labels of a packed row have other lengths"):
        loss_packed(tmp_path, make_model(), uneven)


def test_rows_that_are_not_packed_keep_their_mask(tmp_path, documents):
    def padded_left(sample):
        mask = np.array([0, 0, 1, 1])
        return {
            "input_ids": 5 * mask,
            "attention_mask": mask,
            "position_ids": np.array([0, 0, 0, 1]),
        }

    trainer = make_trainer(
        tmp_path, make_model(), train_dataset=documents.slice(1).map(padded_left)
    )
    (batch,) = trainer.get_train_dataloader()
    assert {key: value.tolist() for key, value in batch.items()} == {
        key: [value.tolist()] for key, value in padded_left(None).items()
    }
