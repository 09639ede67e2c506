"""What hooks may rely on."""

import math

import pytest
import torch
from torch import nn

from tests.support import Tagging, contents, flat, network, records, rows, saved_steps, trainer
from toolkit import Hook, UsageError
from toolkit.model_info import ModelInfo


class Halving(Hook):
    def __init__(self):
        self.steps = []

    def on_gradients(self, trainer):
        self.steps.append(trainer.step + 1)
        for parameter in trainer.model.parameters():
            parameter.grad.mul_(0.5)


class Scoring(Hook):
    def __init__(self, key):
        self.key, self.steps = key, []

    def on_eval_end(self, trainer, metrics):
        self.steps.append(trainer.step)
        metrics[self.key] = -abs(trainer.step - 4)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_on_gradients_is_not_called_for_a_step_that_has_none(tmp_path):
    class Poisoned(Tagging):
        def loss(self, model, batch):
            return super().loss(model, batch)[0] * (math.nan if batch["index"][0] in (16, 20) else 1)

    data = rows(28)
    for row in data[8:12]:
        row["y"][:] = -100
    settings = {"shuffle": False, "skip_batches": "2", "guard.patience": 2, "output_dir": tmp_path}
    ours = trainer(settings, task=Poisoned(), data=data, hooks=[hook := Halving()])
    kinds = [step.kind for step in ours.steps()]
    assert kinds[:6] == ["updated", "barred", "empty", "updated", "nonfinite", "nonfinite"]
    assert hook.steps == [1, 4, 5, 6, 1, 7] and ours.finished


@pytest.mark.parametrize("validation", [None, rows(3)], ids=["no set", "a set"])
@pytest.mark.parametrize(("key", "name"), [("closeness", "closeness"), ("eval/validation/closeness",) * 2])
def test_a_hooks_metric_chooses_the_best_checkpoint(key, name, validation, tmp_path):
    def run(folder, **more):
        checkpoint = {"best": name, "best_mode": "max", "keep": 1}
        settings = {"max_steps": 8, "eval.every": 2, "checkpoint": checkpoint, "output_dir": tmp_path / folder, **more}
        ours = trainer(settings, evals=validation, hooks=[Scoring(key)])
        ours.fit()
        return ours

    fourth, whole, _, resumed = run("four", max_steps=4), run("whole"), run("parts", stop_after=5), run("parts")
    assert whole.hooks[0].steps == resumed.hooks[0].steps == [2, 4, 6, 8]
    assert [each[key] for each in records(tmp_path / "whole") if key in each] == [-2, 0, -2, -4]
    assert whole.export_step == resumed.export_step == 4 and saved_steps(tmp_path / "parts") == [4, 8]
    assert torch.equal(flat(whole.model), flat(fourth.model)) and torch.equal(flat(resumed.model), flat(fourth.model))


def test_a_misspelt_metric_of_a_hook_is_refused_before_training(tmp_path):
    settings = {"checkpoint.best": "closenes", "eval.every": 2, "output_dir": tmp_path / "run"}
    with pytest.raises(UsageError, match="Did you mean closeness"):
        trainer(settings, hooks=[Scoring("closeness")]).fit()
    assert not contents(tmp_path)


def test_with_no_set_an_evaluation_hook_runs_only_where_an_interval_asks():
    for settings, steps in (({"eval.every": 4}, [4, 6]), ({"eval.each_epoch": True}, [6]), ({}, [])):
        trainer(settings, hooks=[hook := Scoring("a")]).fit()
        assert hook.steps == steps


def test_deterministic_kernels_last_only_as_long_as_their_run():
    class Watching(Hook):
        def on_update(self, trainer, step):
            seen.append(torch.are_deterministic_algorithms_enabled())

    seen = []
    first, second = (trainer({"deterministic": on, "max_steps": 1}, hooks=[Watching()]) for on in (True, False))
    assert not torch.are_deterministic_algorithms_enabled()
    first.fit(), second.fit()
    assert seen == [True, False] and not torch.are_deterministic_algorithms_enabled()


def test_a_wrapped_model_keeps_what_it_tells(tmp_path):
    def run(tokenizer, **more):
        inner = network()
        inner[0].requires_grad_(False)
        ModelInfo(meaning={"tokenizer": tokenizer}, reloads_frozen_weights=True).give_to(inner)
        trainer({"output_dir": tmp_path, **more}, nn.Sequential(inner)).fit()

    run("one", stop_after=2)
    assert "0.0.weight" not in (tmp_path / "checkpoints/step-00000002/weights-index.json").read_text()
    with pytest.raises(UsageError, match="tokenizer of 0 was one, is another"):
        run("another")
