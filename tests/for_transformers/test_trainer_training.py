"""Trainer's arguments about data, and its checkpoints from within a step."""

import pytest
import torch
from trainer_runs import make_trainer, need_transformers, numbers

hf = need_transformers()


class Recorder(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.batches = []

    def forward(self, x, labels=None):
        self.batches.append(x.tolist())
        return {"loss": super().forward(x[:, None].float()).mean()}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"data_seed": 7}, "data_seed=7"),
        ({"train_sampling_strategy": "group_by_length"}, "group_by_length"),
        ({"train_sampling_strategy": "batch_rebalance"}, "batch_rebalance"),
        ({"train_sampling_strategy": "sequential"}, "sequential"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
        ({"dataloader_in_order": False}, "dataloader_in_order"),
    ],
)
def test_an_argument_that_is_not_honoured_is_refused_by_name(tmp_path, settings, name):
    shuffled = numbers(tmp_path, 8).shuffle(8)
    with pytest.raises(ValueError, match=f"{name}.* does not work with this TFRecordDataset"):
        make_trainer(tmp_path, Recorder(), settings, train_dataset=shuffled).train()


def test_sequential_is_what_a_chain_without_a_shuffle_does(tmp_path):
    settings = {"train_sampling_strategy": "sequential", "num_train_epochs": 1}
    make_trainer(
        tmp_path, model := Recorder(), settings, train_dataset=numbers(tmp_path, 8)
    ).train()
    assert model.batches == [list(range(8))]


@pytest.mark.parametrize("steps_done", [2, 4, 5])  # an epoch has 5 steps
@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_a_jit_checkpoint_loses_no_batch(tmp_path, event, steps_done):
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    settings |= {"num_train_epochs": 2, "enable_jit_checkpoint": True}

    def trainer():
        return make_trainer(tmp_path, Recorder(), settings, train_dataset=shuffled)

    def preempt(self, args, state, control, **others):
        """As SIGTERM does, some seconds after it came."""
        if state.global_step == steps_done:
            (jit,) = [c for c in callbacks if type(c).__name__ == "JITCheckpointCallback"]
            jit.jit_manager.is_checkpoint_requested = True

    shuffled = numbers(tmp_path, 40).shuffle(20)
    (whole := trainer()).train()
    callbacks = (preempted := trainer()).callback_handler.callbacks
    callbacks.insert(0, type("Preempt", (hf.TrainerCallback,), {event: preempt})())
    preempted.train()
    resumed = trainer()
    assert resumed.train(str(tmp_path / "out" / f"checkpoint-{steps_done}")).global_step == 10
    assert resumed.model.batches == whole.model.batches[2 * steps_done :]


def test_max_steps_are_all_taken_after_a_filter(tmp_path):
    kept = numbers(tmp_path, 80).select(lambda sample: sample["x"] % 4 == 0)
    settings = {"per_device_train_batch_size": 4, "max_steps": 12}
    make_trainer(tmp_path, model := Recorder(), settings, train_dataset=kept).train()
    assert [x for batch in model.batches for x in batch] == (list(range(0, 80, 4)) * 3)[:48]


def test_a_sample_that_a_map_drops_keeps_its_row_where_len_is_trusted(tmp_path):
    most = numbers(tmp_path, 201).map(lambda sample: None if sample["x"] == 7 else sample)
    settings = {"per_device_train_batch_size": 50, "num_train_epochs": 1}
    make_trainer(tmp_path, model := Recorder(), settings, train_dataset=most).train()
    seen = [x for batch in model.batches for x in batch]
    assert [due for due, x in enumerate(seen) if x != due] == [7] and len(seen) == 201
