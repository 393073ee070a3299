"""Accelerate, Trainer and torch.distributed.checkpoint, under torchrun on 2 ranks. Usage: FOLDER

Rank 0 writes what each scenario saw to FOLDER/seen.json.
"""

import json
import pickle
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from outcomes import error_of
from torch.utils.data import ChainDataset, DataLoader

import wds_tfrec as wt
from wds_tfrec.for_transformers import Trainer

TOKENS = {"input_ids": wt.Feature("int64", (6,)), "labels": wt.Feature("int64", (6,))}
folder = Path(sys.argv[1])


def write(name, count):
    """The first token of a record is its number."""
    rng = np.random.default_rng(0)
    with wt.ShardWriter(folder / f"{name}-%02d", maxcount=7) as writer:
        for number in range(count):
            tokens = np.array([number, *rng.integers(100, size=5)])
            writer.write({"input_ids": tokens, "labels": tokens})


def records(name="train", **options):
    return wt.TFRecordDataset(f"{folder}/{name}-*", features=TOKENS, **options)


def make_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        attention_dropout=0.1,  # so that the weights show whether random numbers resume too
        initializer_range=0.5,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def with_random_labels(samples):
    batch = transformers.default_data_collator(samples)
    return {**batch, "labels": torch.randint_like(batch["labels"], 100)}


def make_trainer(out, dataset, kind=Trainer, collate=None, **settings):
    defaults = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "save_steps": 1}
    settings = {**defaults, "per_device_eval_batch_size": 4, "learning_rate": 0.01, **settings}
    arguments = transformers.TrainingArguments(
        folder / out, use_cpu=True, disable_tqdm=True, **settings
    )
    return kind(make_model(), arguments, collate, train_dataset=dataset)


def train(out, dataset, checkpoint=None, **settings):
    """Each rank's batches, and a sum of the final weights."""
    trainer, batches = make_trainer(out, dataset, **settings), []
    trainer.model.register_forward_pre_hook(
        lambda _, __, inputs: batches.append(inputs["input_ids"][:, 0].tolist()), with_kwargs=True
    )
    trainer.train(resume_from_checkpoint=checkpoint and str(folder / checkpoint))
    weights = sum(parameter.double().abs().sum().item() for parameter in trainer.model.parameters())
    return {"batches": wt.gather([batches]), "weights": weights}


def prepared(dataset, dispatch, **options):
    accelerator = Accelerator(cpu=True)
    accelerator.dataloader_config.dispatch_batches = dispatch
    return accelerator.prepare(DataLoader(dataset, batch_size=5, **options))


def numbers_in(loader):
    return sorted(wt.gather(n for (tokens,) in loader for n in tokens[:, 0].tolist()))


class Pickling(ChainDataset):
    """Pickles its dataset where a spawned worker's would be, without the cost of starting one."""

    def set_epoch(self, _):
        self.sent = pickle.dumps(self.datasets[0])
        raise InterruptedError


def in_a_spawned_worker():
    wrapper = Pickling([records()])
    error_of(partial(numbers_in, prepared(wrapper, None)))
    next(iter(pickle.loads(wrapper.sent)))


def second_splits():
    stock = partial(train, "stock", records(), kind=transformers.Trainer)
    attempts = {"Trainer": stock, "spawned": in_a_spawned_worker}
    for name, dispatch in {"dispatched": None, "sharded": False}.items():
        for workers in (0, 1):
            loader = prepared(records(), dispatch, num_workers=workers)
            attempts[f"{name}, {workers} workers"] = partial(numbers_in, loader)
    for workers in (0, 1):
        loader = prepared(ChainDataset([records()]), False, num_workers=workers)
        attempts[f"inside another dataset, {workers} workers"] = partial(numbers_in, loader)
    return {name: wt.gather([error_of(attempt)]) for name, attempt in attempts.items()}


def single_splits():
    whole = records(rank=0, world_size=1).to_tuple("input_ids")  # Accelerate can't dispatch text
    ours = wt.Loader(records().to_tuple("input_ids").batched(5))
    return {
        "dispatched": numbers_in(prepared(whole, None)),
        "sharded": numbers_in(prepared(whole, False)),
        "ours": numbers_in(Accelerator(cpu=True).prepare(ours)),
    }


def resumes():
    # 7 batches an epoch, in 4 steps.
    run = partial(train, dataset=records().shuffle(20), gradient_accumulation_steps=2)
    restoring = {"restore_callback_states_from_checkpoint": True}
    random = {"collate": with_random_labels, "dataloader_num_workers": 1}
    endless = partial(train, dataset=records().shuffle(20).repeat(), max_steps=10, **random)
    return {
        "whole": run("whole"),
        "step 4": run("again", checkpoint="whole/checkpoint-4"),
        "step 5": run("again", checkpoint="whole/checkpoint-5", **restoring),
        "step 5, then 7": run("twice", checkpoint="again/checkpoint-7"),
        "endless": endless("endless"),
        "from an epoch's start": run(
            "skip", checkpoint="whole/checkpoint-5", ignore_data_skip=True
        ),
        "endless, step 8": endless("again", checkpoint="endless/checkpoint-8"),
    }


def refusals():
    shuffled, checkpoint = records().shuffle(20), "whole/checkpoint-5"
    if dist.get_rank() == 0:
        state = json.loads((path := folder / "again/checkpoint-6/trainer_state.json").read_text())
        del state["stateful_callbacks"]["TFRecordPosition"]
        path.write_text(json.dumps(state))
    dist.barrier()
    attempts = {
        "other accumulation": partial(train, "no", shuffled, checkpoint),
        "other data": partial(train, "no", records("test").shuffle(20), checkpoint),
        "no position": partial(train, "no", shuffled, "again/checkpoint-6"),
        "not split": partial(train, "no", records(rank=0, world_size=1)),
        "batched": partial(train, "no", records().batched(4)),
    }
    return {name: error_of(attempt) for name, attempt in attempts.items()}


def evaluation(name, **settings):
    trainer = make_trainer("scores", None, **settings)
    trainer.compute_metrics = lambda scored: {"numbers": scored.label_ids[:, 0].tolist()}
    metrics, predicted = trainer.evaluate(records(name)), trainer.predict(records(name))
    (everything,) = records(name, rank=0, world_size=1).batched(100)
    alone = make_model().eval()(everything["input_ids"], labels=everything["labels"])
    return {
        "scored": metrics["eval_numbers"],
        "losses": [metrics["eval_loss"], alone.loss.item()],
        "predicted": predicted.label_ids[:, 0].tolist(),
        "logits differ by": float(abs(predicted.predictions - alone.logits.detach().numpy()).max()),
    }


class Detector(torch.nn.Linear):
    def forward(self, input_ids, labels):
        return {"loss": input_ids.float().mean(), "logits": input_ids}


def boxes():
    """As in object detection, the labels are a list with a tensor of any length for each sample."""

    def collate(samples):
        numbers = torch.tensor([sample["input_ids"][0] for sample in samples])
        return {"input_ids": numbers, "labels": [{"boxes": n.repeat(1 + n % 5)} for n in numbers]}

    arguments = make_trainer("boxes", None, eval_do_concat_batches=False).args
    batches = Trainer(Detector(1, 1), arguments, collate).predict(records("test")).label_ids
    return [sample["boxes"].tolist() for batch in batches for sample in batch]


def distributed_checkpoint():
    def make_loader(workers):
        kept = records().shuffle(20).to_tuple("input_ids")
        return wt.Loader(kept.batched(4), num_workers=workers)

    def save_and_load(saved, loaded, name):
        dcp.save({"loader": json.dumps(saved.state_dict())}, checkpoint_id=folder / name)
        state = {"loader": ""}
        dcp.load(state, checkpoint_id=folder / name)
        loaded.load_state_dict(json.loads(state["loader"]))

    first, second, third = make_loader(0), make_loader(2), make_loader(2)
    numbers = numbers_in(islice(first, 2))
    save_and_load(first, second, "dcp-1")
    numbers += numbers_in(islice(second, 2))
    save_and_load(second, third, "dcp-2")
    return sorted(numbers + numbers_in(third))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        for name, count in {"train": 50, "test": 83, "one": 1}.items():
            write(name, count)
    dist.barrier()
    jobs = (second_splits, single_splits, resumes, refusals, distributed_checkpoint)
    seen = {job.__name__: job() for job in jobs}
    seen["evaluation"] = {
        "83": evaluation("test", dataloader_num_workers=2),
        "1": evaluation("one"),
    }
    seen["boxes"] = boxes()
    if dist.get_rank() == 0:
        (folder / "seen.json").write_text(json.dumps(seen))
    dist.destroy_process_group()
