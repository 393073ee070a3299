"""A plain Loader under a plain Lightning Trainer."""

import pytest
from processes import need
from shards import ID, flat, write_shards

import wds_tfrec as wt

pytestmark = [
    pytest.mark.filterwarnings("ignore:::lightning"),
    pytest.mark.filterwarnings("error:::wds_tfrec"),
]


@pytest.fixture
def fit():
    need("lightning")
    from lightning_runs import fit

    return fit


@pytest.fixture
def records(tmp_path):
    return wt.TFRecordDataset(write_shards(tmp_path / "d", (5, 7)), features=ID).shuffle(12)


def of_unknown_length(records):
    return records.compose(lambda samples: samples).batched(4)


CHAINS = {
    "plain": (lambda records: records.batched(4), {}),
    "limited": (lambda records: records.batched(2), {"limit_train_batches": 3}),
    "unknown length": (of_unknown_length, {}),
    "endless": (lambda records: records.repeat().batched(4), {"max_steps": 9}),
}
ENDS = {"by epochs": {"max_epochs": 3}, "by steps": {"max_steps": 9}}


def assert_resumes_from_every_checkpoint(fit, make_loader, folder, options):
    whole = fit(make_loader, folder / "whole", **options)
    assert len({tuple(flat(whole[start : start + 3])) for start in (0, 3, 6)}) == 3
    checkpoints = {path: int(path.stem.split("-")[1]) for path in folder.glob("whole/*.ckpt")}
    wrong = [
        path.stem
        for path, step in sorted(checkpoints.items())
        if step <= 6 and fit(make_loader, folder / "resumed", path, **options) != whole[step:]
    ]
    assert len(checkpoints) >= 8 and not wrong


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("name", CHAINS)
def test_every_checkpoint_resumes_exactly(fit, records, tmp_path, name, end, validates):
    chain, options = CHAINS[name]
    options = {**ENDS[end], **options, "validates": validates, "limit_val_batches": 2}
    assert_resumes_from_every_checkpoint(
        fit, lambda _: wt.Loader(chain(records)), tmp_path, options
    )


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_loader_that_is_built_anew_for_each_epoch(fit, records, tmp_path, by_hand):
    def make_loader(module):
        loader = wt.Loader(records.batched(4))
        if by_hand:
            loader.set_epoch(module.current_epoch)
        return loader

    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    assert_resumes_from_every_checkpoint(fit, make_loader, tmp_path, options)


def test_a_resumed_run_can_be_resumed(fit, records, tmp_path):
    def run(out, checkpoint=None):
        loader = wt.Loader(records.batched(4))
        return fit(lambda _: loader, tmp_path / out, checkpoint, saves=True, max_steps=9)

    whole = run("whole")
    assert run("once", tmp_path / "whole" / "epoch-3.ckpt") == whole[3:]
    assert run("twice", tmp_path / "once" / "batch-4.ckpt") == whole[4:]


def test_an_epoch_shorter_than_its_length_warns(fit, records, tmp_path):
    halved = records.select(lambda sample: sample["id"] % 2).batched(2)
    with pytest.warns(UserWarning, match="fewer batches than len.*with_epoch"):
        fit(lambda _: wt.Loader(halved), tmp_path / "out", max_epochs=1)


def test_a_lightning_that_resumes_inexactly_warns_when_it_resumes(
    fit, records, tmp_path, monkeypatch
):
    def run(out, checkpoint=None):
        fit(lambda _: wt.Loader(records.batched(4)), tmp_path / out, checkpoint, max_epochs=1)

    monkeypatch.setattr("lightning.__version__", "2.4.0")
    run("whole")
    with pytest.warns(UserWarning, match="Lightning 2.5 or later"):
        run("resumed", tmp_path / "whole" / "batch-1.ckpt")
