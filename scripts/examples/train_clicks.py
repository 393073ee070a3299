"""Trains a small click model with embedding bags, on a made-up log of strings and lists.

python train_clicks.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import wds_tfrec as wt

COUNTRIES = ["br", "de", "in", "jp", "us"]
SITES, ITEMS, WIDTH = 5003, 200, 8
FEATURES = {
    "price": wt.Feature("float32", default=0),
    "site": wt.Feature("bytes", default=b"", hash_buckets=SITES),
    "country": wt.Feature("str", vocabulary=COUNTRIES, hash_buckets=1),
    "history": wt.Feature("int64", (-1,), ragged=True),
    "clicked": wt.Feature("int64"),
}


def write_log(folder: Path) -> None:
    """Each feature has a part in the chance of a click."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    countries = [*COUNTRIES, "fr"]  # one that the vocabulary lacks
    of_site, of_country, of_item = (rng.normal(size=n) for n in (100, len(countries), ITEMS))
    for split, count in {"train": 20_000, "test": 2001}.items():
        with wt.ShardWriter(folder / f"{split}-%d.tfrecord", maxcount=5000, overwrite=True) as log:
            for _ in range(count):
                site, country = rng.integers(100), rng.integers(len(countries))
                history, price = rng.integers(ITEMS, size=rng.poisson(4)), rng.normal()
                score = of_site[site] + of_country[country] + of_item[history].sum() - price
                row = {"price": price, "country": countries[country], "history": history}
                if rng.random() < 0.9:
                    row["site"] = f"site-{site}.example"
                log.write({**row, "clicked": int(score + rng.logistic(scale=0.2) > 0)})


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.site = nn.Embedding(SITES, WIDTH)
        self.country = nn.Embedding(len(COUNTRIES) + 1, WIDTH)
        self.history = nn.EmbeddingBag(ITEMS, WIDTH, mode="sum", include_last_offset=True)
        self.top = nn.Sequential(nn.Linear(3 * WIDTH + 1, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        parts = [
            self.site(batch["site"]),
            self.country(batch["country"]),
            self.history(batch["history"], batch["history/offsets"]),
            batch["price"][:, None],
        ]
        return self.top(torch.cat(parts, dim=1)).squeeze(1)


def main(folder: Path) -> None:
    torch.manual_seed(0)
    model = ClickModel()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    train = wt.TFRecordDataset(f"{folder}/train-*", features=FEATURES).shuffle(10_000).batched(256)
    loader = wt.Loader(train)
    for _ in range(4):
        for batch in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(
                model(batch), batch["clicked"].float()
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    test = wt.TFRecordDataset(f"{folder}/test-*", features=FEATURES).batched(256, pad=True)
    results = []
    with torch.no_grad():
        for batch in wt.Loader(test):
            is_right = (model(batch) > 0) == batch["clicked"]
            results += wt.gather(is_right, mask=batch["__mask__"]).tolist()
    print(f"{sum(results)} of {len(results)} are right")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_log(Path(sys.argv[1]))
    main(Path(sys.argv[1]))
