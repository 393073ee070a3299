"""Trains a small language model on a packed mix of three corpora, and survives being killed.

python train_packed_mix.py DATA                                             # writes the corpora
torchrun --standalone --nproc-per-node 2 train_packed_mix.py DATA OUT --kill-at 25
torchrun --standalone --nproc-per-node 3 train_packed_mix.py DATA OUT       # goes on from step 20
"""

import os
import signal
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import wds_tfrec as wt

WEIGHTS = {"web": 0.7, "code": 0.2, "books": 0.1}
VOCABULARY, ROW, BATCH, STEPS = 64, 64, 5, 60


def write_corpora(data: Path) -> None:
    """A document counts upwards, by a stride that depends on its corpus."""
    rng = np.random.default_rng(0)
    for stride, name in enumerate(WEIGHTS, 1):
        with wt.ShardWriter(f"{data}/{name}-%d.tfrecord", maxcount=1000, overwrite=True) as writer:
            for _ in range(3000):
                tokens = rng.integers(VOCABULARY) + stride * np.arange(rng.integers(8, 40))
                writer.write({"input_ids": tokens % VOCABULARY})


def corpus(urls: str) -> wt.TFRecordDataset:
    documents = wt.TFRecordDataset(urls, features={"input_ids": wt.Feature("int32", (-1,))})
    return documents.pack({"input_ids": ROW})


def make_model() -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes))


def loss_of(model: torch.nn.Module, batch: dict[str, Any]) -> torch.Tensor:
    """With positions, and neither a mask nor a cache, no document sees another."""
    tokens, positions = batch["input_ids"].long(), batch["input_ids/positions"]
    labels = tokens.masked_fill(positions == 0, -100)
    return model(input_ids=tokens, position_ids=positions, labels=labels, use_cache=False).loss


def train(data: Path, out: Path, kill_at: int | None) -> None:
    rows = wt.mix({name: corpus(f"{data}/{name}-*") for name in WEIGHTS}, WEIGHTS)
    loader = wt.Loader(rows.shuffle(1000).batched(BATCH).with_epoch(STEPS))
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    path, done = out / "checkpoint.pt", 0
    if path.exists():
        checkpoint = torch.load(path)
        done = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    replicated = DistributedDataParallel(model)
    for step, batch in enumerate(loader, done + 1):
        optimizer.zero_grad()
        loss = loss_of(replicated, batch)
        loss.backward()
        optimizer.step()
        names = wt.gather(list(zip(batch["__source__"], batch["__key__"], strict=True)))
        if dist.get_rank() > 0:
            continue
        print(f"step {step} loss {loss.item():.2f} rows", *map("/".join, names), flush=True)
        if step % 10 == 0:  # rank 0's loader state serves any number of ranks
            checkpoint = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**checkpoint, "step": step}, out / "unfinished.pt")
            os.replace(out / "unfinished.pt", path)
        if step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    parser = ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, nargs="?", help="without it, writes the corpora")
    parser.add_argument("--kill-at", type=int, metavar="STEP")
    arguments = parser.parse_args()
    if arguments.out is None:
        write_corpora(arguments.data)
    else:
        arguments.out.mkdir(exist_ok=True)
        dist.init_process_group("gloo")
        train(arguments.data, arguments.out, arguments.kill_at)
        dist.destroy_process_group()
