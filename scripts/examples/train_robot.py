"""Trains a small policy on robot episodes in a TFDS folder, and then lets it steer.

python train_robot.py FOLDER

If there is no such folder, it is first written, with made-up demonstrations: a red hand moves to a
green goal.
"""

import argparse
import io
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from rlds_folder import Steps, write_folder
from torch import Tensor, nn

import wds_tfrec as wt

SIDE, CHUNK, EPOCHS = 32, 4, 6


def camera(hand: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Height x width x colours. Places run from 0 to 1."""
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, SIDE)] * 2), axis=-1)
    red, green = (np.exp(-100 * np.square(grid - place).sum(axis=-1)) for place in (hand, goal))
    return (np.stack([red, green, 0 * red], axis=-1) * 255).astype(np.uint8)


def png(pixels: np.ndarray) -> bytes:
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def demonstration(rng: np.random.Generator) -> Steps:
    """Each step covers a fifth of the way that is left."""
    start, goal = rng.uniform(0.1, 0.9, (2, 2))
    hands = goal + (start - goal) * 0.8 ** np.arange(rng.integers(5, 12))[:, None]
    return {
        "observation/image": [png(camera(hand, goal)) for hand in hands],
        "action": (0.2 * (goal - hands)).astype(np.float32),
    }


def standardise(episode: dict[str, Any]) -> dict[str, Any]:
    return {"image": episode["steps"]["observation"]["image"], "action": episode["steps"]["action"]}


class Policy(nn.Module):
    """From the last two pictures to the next actions, by where each colour lies."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Sequential(nn.Linear(2 * 3 * 2, 64), nn.Tanh(), nn.Linear(64, CHUNK * 2))

    def forward(self, images: Tensor) -> Tensor:
        shares = images / images.sum((-2, -1), keepdim=True).clamp(min=1)
        places = torch.cat([shares.sum(axis) @ torch.linspace(-2, 2, SIDE) for axis in (-2, -1)], 2)
        return self.head(places.flatten(1)).unflatten(1, (CHUNK, 2))


def train(folder: Path) -> tuple[Policy, np.ndarray]:
    """The policy, and the scale of its actions."""
    episodes = wt.from_tfds(folder, "train", steps="columns", decode_images=False).map(standardise)
    scale = np.array(wt.statistics(episodes, "action")["action"]["std"], np.float32)
    episodes = episodes.map_dict(action=lambda action: action / scale)
    frames = episodes.frames({"image": [-1, 0], "action": range(CHUNK)})
    loader = wt.Loader(frames.shuffle(1000).batched(32).decode({"image": wt.Image(SIDE)}))

    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.005)
    for epoch in range(EPOCHS):
        losses, seen = [], 0
        for batch in loader:
            errors = (policy(batch["image"]) - batch["action"]).square()
            loss = errors[batch["action/mask"]].mean()  # not the actions after an episode's end
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            seen += len(errors)
        print(f"Epoch {epoch}: {seen} frames, loss {np.mean(losses):.3f}")
    return policy, scale


@torch.no_grad()
def reaches_goal(policy: Policy, scale: np.ndarray, rng: np.random.Generator) -> bool:
    hand, goal = rng.uniform(0.1, 0.9, (2, 2))
    seen = [camera(hand, goal)] * 2
    for _ in range(20):
        images = torch.from_numpy(np.stack(seen[-2:])).permute(0, 3, 1, 2)  # as Image gives them
        hand = hand + scale * policy(images[None])[0, 0].numpy()
        seen.append(camera(hand, goal))
    return bool(np.linalg.norm(hand - goal) < 0.05)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    folder, rng = parser.parse_args().folder, np.random.default_rng(0)
    if not folder.exists():
        write_folder(folder, [[demonstration(rng) for _ in range(50)] for _ in range(4)], "png")
    torch.manual_seed(0)
    policy, scale = train(folder)
    rng = np.random.default_rng(1)
    print(f"It reaches {sum(reaches_goal(policy, scale, rng) for _ in range(20))} of 20 new goals.")
