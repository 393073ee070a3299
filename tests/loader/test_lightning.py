"""A plain Loader under a plain Lightning Trainer."""

import json
import logging
import signal
from functools import partial
from itertools import product

import pytest
import torch
from processes import HELPERS, need, torchrun
from shards import ID, flat, steps, write_shards

import wds_tfrec as wt

pytestmark = [
    pytest.mark.filterwarnings("ignore:::lightning"),
    pytest.mark.filterwarnings("error:::wds_tfrec"),
]


@pytest.fixture
def runs(caplog):
    need("lightning")
    import lightning_runs

    caplog.set_level(logging.ERROR, "lightning.pytorch")
    return lightning_runs


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "d", (5, 7))


@pytest.fixture
def records(shards):
    return wt.TFRecordDataset(shards, features=ID).shuffle(12)


@pytest.fixture
def many(tmp_path):
    return wt.TFRecordDataset(write_shards(tmp_path / "many", (50, 70)), features=ID).shuffle(50)


def of_unknown_length(records):
    return records.compose(lambda samples: samples).batched(4)


CHAINS = {
    "plain": (lambda records: records.batched(4), {}),
    "limited": (lambda records: records.batched(2), {"limit_train_batches": 3}),
    "unknown length": (of_unknown_length, {}),
    "endless": (lambda records: records.repeat().batched(4), {"max_steps": 9}),
}
ENDS = {"by epochs": {"max_epochs": 3}, "by steps": {"max_steps": 9}}


def assert_resumes_from_every_checkpoint(runs, make_loader, folder, options, upto=4):
    """Each resumed run must end with the history of an unbroken one."""
    fit = partial(runs.fit, make_loader, folder, **options)
    whole = fit(saves=runs.BETWEEN_STEPS + runs.WITHIN_STEPS)
    assert len({tuple(flat(whole.trained[start : start + 3])) for start in (0, 3, 6)}) == 3
    paths = [path for path in sorted(folder.glob("*.ckpt")) if int(path.stem.split("-")[1]) <= upto]
    resumed = {path.stem: fit(path) for path in paths}
    wrong = [
        name
        for name, module in resumed.items()
        if (module.trained, module.epochs) != (whole.trained, whole.epochs)
    ]
    assert len(paths) >= 16 and not wrong
    return whole, resumed


@pytest.mark.parametrize(
    ("name", "end", "validates"),
    [
        *product(["plain", "unknown length"], ENDS, [False, True]),
        ("limited", "by epochs", True),
        ("limited", "by steps", False),
        ("endless", "by steps", False),
    ],
)
def test_every_checkpoint_resumes_exactly(runs, records, tmp_path, name, end, validates):
    chain, options = CHAINS[name]
    options = {**ENDS[end], **options, "kind": runs.Validating if validates else runs.Recorder}
    whole, resumed = assert_resumes_from_every_checkpoint(
        runs, lambda _: wt.Loader(chain(records)), tmp_path, options
    )
    if validates:
        assert whole.validated == [3, 3, 3]
        for moment in ("step-1", "fetched-2", "backward-3", "validating-3"):
            assert resumed[moment].validated == [3, 3, 3]


@pytest.mark.parametrize("name", ["plain", "unknown length"])
def test_batches_that_reached_no_optimizer_come_again(runs, records, tmp_path, name):
    options = {"max_epochs": 3, "accumulate_grad_batches": 2}
    assert_resumes_from_every_checkpoint(
        runs, lambda _: wt.Loader(CHAINS[name][0](records)), tmp_path, options, upto=5
    )


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("name", ["plain", "unknown length", "set_epoch"])
def test_a_loader_that_is_built_anew_for_each_epoch(runs, shards, tmp_path, name, end):
    def make_loader(module):
        records = wt.TFRecordDataset(shards, features=ID).shuffle(12)
        loader = wt.Loader(CHAINS.get(name, CHAINS["plain"])[0](records))
        if name == "set_epoch":
            loader.set_epoch(module.current_epoch)
        return loader

    options = {**ENDS[end], "reload_dataloaders_every_n_epochs": 1}
    assert_resumes_from_every_checkpoint(runs, make_loader, tmp_path, options)


@pytest.mark.parametrize("end", ENDS)
def test_other_data_for_each_epoch(runs, tmp_path, end):
    shards = [write_shards(tmp_path / f"{n}", (24,), first=100 * n) for n in range(3)]

    def make_loader(module):
        records = wt.TFRecordDataset(shards[module.current_epoch], features=ID)
        return wt.Loader(records.shuffle(24).batched(4).with_epoch(3))

    options = {**ENDS[end], "reload_dataloaders_every_n_epochs": 1}
    whole, _ = assert_resumes_from_every_checkpoint(runs, make_loader, tmp_path, options)
    assert [batch[0] // 100 for batch in whole.trained] == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_several_loaders_of_which_one_is_shorter(runs, shards, tmp_path):
    def make_loaders(_):
        records = wt.TFRecordDataset(shards, features=ID).shuffle(12)
        return [wt.Loader(records.batched(6)), wt.Loader(records.batched(4))]

    assert_resumes_from_every_checkpoint(runs, make_loaders, tmp_path, {"max_epochs": 3})


@pytest.mark.parametrize("name", ["plain", "unknown length"])
def test_a_loader_that_is_opened_before_the_checkpoint_is_read(runs, records, tmp_path, name):
    class Scheduled(runs.Recorder):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 9
            return super().configure_optimizers()

    options = {"max_steps": 9, "max_epochs": 3, "kind": Scheduled}
    assert_resumes_from_every_checkpoint(
        runs, lambda _: wt.Loader(CHAINS[name][0](records)), tmp_path, options
    )


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("first", ["step-1", "batch-3", "epoch-3", "begin-3"])
def test_a_resumed_run_can_be_resumed(runs, records, tmp_path, first, end):
    def fit(out, checkpoint=None, saves=runs.BETWEEN_STEPS + runs.WITHIN_STEPS):
        loader, path = wt.Loader(records.batched(4)), checkpoint and tmp_path / f"{checkpoint}.ckpt"
        module = runs.fit(lambda _: loader, tmp_path / out, path, saves=saves, **ENDS[end])
        return module.trained, module.epochs

    whole = fit("whole")
    assert fit("once", f"whole/{first}") == whole
    for second in ("batch-4", "step-4", "batch-6", "epoch-6"):
        assert fit("twice", f"once/{second}", saves=()) == whole


def test_manual_optimization_that_takes_its_own_batches(runs, records, tmp_path):
    class Manual(runs.Recorder):
        def __init__(self, make_loader):
            super().__init__(make_loader)
            self.automatic_optimization = False

        def training_step(self, dataloader_iter):
            self.accumulated.append(next(dataloader_iter)[0]["id"].tolist())
            self.save("step")
            self.manual_backward(self.weight * 1)
            if len(self.accumulated) == 3:
                self.optimizers().step()
                self.trained, self.accumulated = self.trained + self.accumulated, []

    fit = partial(
        runs.fit, lambda _: wt.Loader(records.batched(2)), tmp_path, kind=Manual, max_epochs=2
    )
    whole = fit(saves=["step", "batch"]).trained
    assert len(whole) == 12
    for name in ("step-2", "batch-3", "batch-4", "step-6", "batch-6"):
        assert fit(tmp_path / f"{name}.ckpt").trained == whole


def test_a_module_without_an_optimizer_gets_no_batch_twice(runs, records, tmp_path):
    class Counting(runs.Recorder):
        def __init__(self, make_loader):
            super().__init__(make_loader)
            self.automatic_optimization = False

        def training_step(self, batch):
            self.trained = [*self.trained, batch["id"].tolist()]

    fit = partial(
        runs.fit, lambda _: wt.Loader(records.batched(4)), tmp_path, kind=Counting, max_epochs=2
    )
    whole = fit(saves=["batch"]).trained
    assert fit(tmp_path / "batch-4.ckpt").trained == whole


def test_a_module_may_call_set_epoch_as_each_epoch_starts(runs, records, tmp_path):
    class Choosing(runs.Recorder):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.set_epoch(10 + self.current_epoch)

    loader, other = (wt.Loader(records.batched(4)) for _ in range(2))
    other.set_epoch(10)
    module = runs.fit(lambda _: loader, tmp_path, kind=Choosing, max_epochs=2)
    assert module.trained == steps(other) + steps(other)


def test_two_ranks_resume_as_one(runs, many, tmp_path):
    shards = tmp_path / "many" / "*"
    torchrun(2, HELPERS / "jobs" / "lightning_ranks.py", shards, tmp_path)
    before = json.loads((tmp_path / "trained.json").read_text())
    resumed = runs.fit(
        lambda _: wt.Loader(many.batched(4)),
        tmp_path,
        tmp_path / "step-5.ckpt",
        kind=runs.Validating,
        max_epochs=1,
    )
    assert sorted(flat([each[:4] for each in before] + resumed.trained[4:])) == list(range(120))
    assert resumed.validated == [3]


def test_an_exception_within_a_step_loses_no_batch(runs, records, tmp_path):
    from lightning.pytorch.callbacks import OnExceptionCheckpoint

    class Failing(runs.Recorder):
        def training_step(self, batch):
            if len(self.trained) == 4:
                raise MemoryError
            return super().training_step(batch)

    fit = partial(runs.fit, lambda _: wt.Loader(records.batched(4)), tmp_path, max_epochs=2)
    with pytest.raises(MemoryError):
        saver = OnExceptionCheckpoint(tmp_path, "broken")
        fit(kind=Failing, callbacks=[saver], enable_checkpointing=True)
    assert fit(tmp_path / "broken.ckpt").trained == fit().trained


def test_slurms_requeue_loses_no_batch(runs, records, tmp_path, monkeypatch):
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    class Preempted(runs.Recorder):
        def training_step(self, batch):
            if len(self.trained) == 4:
                signal.raise_signal(signal.SIGUSR1)
            return super().training_step(batch)

    for name, value in {"JOB_ID": "7", "NTASKS": "1", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", lambda _: 0)
    fit = partial(runs.fit, lambda _: wt.Loader(records.batched(4)), tmp_path, max_epochs=2)
    whole = fit(kind=Preempted, plugins=[SLURMEnvironment()])
    assert fit(tmp_path / "hpc_ckpt_1.ckpt").trained == whole.trained


@pytest.mark.parametrize("moment", ["epoch", "validation", "batch"])
@pytest.mark.parametrize("length", [3, 5, 8])
def test_short_epochs_go_on_after_the_layout_has_changed(runs, many, tmp_path, moment, length):
    def loader(size, length):
        return wt.Loader(many.batched(size).with_epoch(length))

    first, second = loader(4, 5), loader(2, length)
    by_hand = steps(first) + steps(first)
    second.load_state_dict(first.state_dict())
    by_hand += steps(second) + steps(second)

    fit = partial(runs.fit, out=tmp_path, kind=runs.Validating)
    fit(lambda _: loader(4, 5), saves=[moment], max_epochs=2)
    resumed = fit(
        lambda _: loader(2, length), checkpoint=tmp_path / f"{moment}-10.ckpt", max_epochs=4
    )
    assert resumed.trained == by_hand
    assert len(set(flat(by_hand))) == 40 + 4 * length


def test_loaders_that_are_built_anew_go_on_with_another_batch_size(runs, many, tmp_path):
    def make_loader(module):
        return wt.Loader(many.batched(8 >> module.current_epoch).with_epoch(5))

    module = runs.fit(make_loader, tmp_path, max_epochs=3, reload_dataloaders_every_n_epochs=1)
    assert len(set(flat(module.trained))) == 40 + 20 + 10


@pytest.mark.parametrize("size", [3, 24])
def test_an_epoch_is_finished_and_validated_on_another_layout(runs, many, tmp_path, size):
    fit = partial(runs.fit, out=tmp_path, kind=runs.Validating, max_epochs=2)
    fit(lambda _: wt.Loader(many.batched(8)), saves=["step"])
    resumed = fit(lambda _: wt.Loader(many.batched(size)), checkpoint=tmp_path / "step-9.ckpt")
    seen = flat(resumed.trained)
    assert sorted(seen[:120]) == sorted(seen[120:]) == list(range(120))
    assert resumed.validated == [3, 3]


def test_a_run_that_stopped_within_an_epoch_goes_on_there(runs, many, tmp_path):
    fit = partial(runs.fit, lambda _: wt.Loader(many.batched(20)), tmp_path, kind=runs.Validating)
    fit(saves=["epoch"], max_steps=4)
    whole = fit(max_epochs=2).trained
    for end in ({"max_steps": 12}, {"max_epochs": 3}):
        resumed = fit(tmp_path / "epoch-4.ckpt", **end)
        assert (resumed.trained, resumed.validated) == (whole, [3, 3])


def test_other_data_after_an_epochs_end(runs, records, many, tmp_path):
    def resumed(chain, epoch=None):
        runs.fit(lambda _: wt.Loader(chain(records)), tmp_path, saves=["epoch"], max_epochs=1)
        loader = wt.Loader(chain(many))
        loader.set_epoch(epoch or 0)
        return runs.fit(lambda _: loader, tmp_path, tmp_path / "epoch-3.ckpt", max_epochs=2).trained

    assert sorted(flat(resumed(lambda data: data.batched(4))[3:])) == list(range(120))
    with pytest.raises(ValueError, match=r"its data is.*set_epoch\(1\) on the Loader"):
        resumed(lambda data: data.batched(2).with_epoch(3))
    assert len(resumed(lambda data: data.batched(2).with_epoch(3), epoch=1)) == 6


@pytest.mark.parametrize("kept", ["the state alone", "no state"])
@pytest.mark.parametrize("name", ["batch-4", "batch-3", "validation-3", "epoch-3"])
def test_a_checkpoint_without_our_count(runs, records, tmp_path, name, kept):
    fit = partial(
        runs.fit,
        lambda _: wt.Loader(records.batched(4)),
        tmp_path,
        kind=runs.Validating,
        max_steps=9,
    )
    whole, path = fit(saves=runs.BETWEEN_STEPS), tmp_path / f"{name}.ckpt"
    checkpoint = torch.load(path)
    saved = checkpoint["loops"]["fit_loop"]["state_dict"]
    del saved["combined_loader"][0]["lightning"]
    if kept == "no state":
        saved.clear()
    torch.save(checkpoint, path)
    assert fit(path).trained == whole.trained


def test_a_position_that_was_loaded_by_hand(runs, many, tmp_path):
    loader, other = wt.Loader(many.batched(20)), wt.Loader(many.batched(20))
    loader.skip(4)
    module = runs.fit(lambda _: loader, tmp_path, kind=runs.Validating, max_epochs=2)
    assert (module.trained, module.validated) == ((steps(other) + steps(other))[4:], [3, 3])


def test_a_second_fit_of_one_trainer_goes_on(runs, many, tmp_path):
    module = runs.Recorder(lambda _: wt.Loader(many.batched(4).with_epoch(5)))
    trainer = runs.trainer_for(tmp_path, max_epochs=1)
    trainer.fit(module)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module)
    assert len(set(flat(module.trained))) == 60


def test_a_search_for_the_learning_rate_leaves_the_epochs_whole(runs, many, tmp_path):
    from lightning.pytorch.tuner import Tuner

    loader = wt.Loader(many.batched(10))
    module, trainer = runs.Recorder(lambda _: loader), runs.trainer_for(tmp_path, max_epochs=2)
    module.lr = 0.1
    Tuner(trainer).lr_find(module, num_training=17, early_stop_threshold=None)
    module.trained = []
    trainer.fit(module)
    seen = flat(module.trained)
    assert sorted(seen[:120]) == sorted(seen[120:]) == list(range(120))


def failing(sample):
    if sample["id"] == 7:
        raise ValueError("a bad sample")
    return sample


LOSSES = {
    "handler": lambda data: data.map(failing, handler=lambda error: True),
    "map": lambda data: data.map(lambda sample: None if sample["id"] == 7 else sample),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_row_keeps_its_place_when_lightning_trains_by_len(runs, many, tmp_path, loss):
    assert len(steps(wt.Loader(LOSSES[loss](many).batched(8, partial=False)))) == 14
    fit = partial(
        runs.fit,
        lambda _: wt.Loader(LOSSES[loss](many).batched(8, partial=False)),
        tmp_path,
        kind=runs.Validating,
        max_epochs=2,
    )
    whole = fit(saves=["batch"])
    assert (len(whole.trained), whole.validated) == (30, [3, 3])
    assert set(flat(whole.trained[:15])) == set(range(120)) - {7}
    assert fit(tmp_path / "batch-14.ckpt").trained == whole.trained


def test_every_epoch_is_validated_after_a_filter(runs, records, tmp_path):
    halved = records.select(lambda sample: sample["id"] % 2).batched(2)
    module = runs.fit(lambda _: wt.Loader(halved), tmp_path, kind=runs.Validating, max_epochs=2)
    assert (len(module.trained), module.validated) == (6, [3, 3])


def test_validation_gets_each_record_once_after_the_sanity_check(runs, many, tmp_path):
    seen = []

    class Module(runs.Recorder):
        def val_dataloader(self):
            return wt.Loader(many.batched(16))

        def validation_step(self, batch):
            seen.extend([] if self.trainer.sanity_checking else batch["id"].tolist())

    runs.fit(lambda _: wt.Loader(many.batched(60)), tmp_path, kind=Module, max_epochs=2)
    assert sorted(seen[:120]) == sorted(seen[120:]) == list(range(120))


def test_a_lightning_that_resumes_inexactly_is_refused(runs, records, tmp_path, monkeypatch):
    fit = partial(runs.fit, lambda _: wt.Loader(records.batched(4)), tmp_path, max_epochs=1)
    monkeypatch.setattr("lightning.__version__", "2.4.0")
    fit(saves=["batch"])
    with pytest.raises(RuntimeError, match="Lightning 2.5 or later"):
        fit(tmp_path / "batch-1.ckpt")
