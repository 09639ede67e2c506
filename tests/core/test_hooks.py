"""What hooks may rely on."""

import copy
import math

import pytest
import torch
from torch import nn

from tests.support import Tagging, contents, flat, network, records, rows, saved_steps, trainer
from toolkit import Hook, UsageError
from toolkit.checkpoint.saved import Saved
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

    def on_run_start(self, trainer):
        self.peak = 4

    def on_eval_end(self, trainer, metrics):
        self.steps.append(trainer.step)
        metrics[self.key] = -abs(trainer.step - self.peak)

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
    with pytest.raises(UsageError, match="set --eval.every"):
        trainer({**settings, "eval.every": 0}, hooks=[Scoring("closenes")])


def test_the_best_by_a_hooks_metric_is_scored_again_on_a_changed_set(tmp_path, said):
    class Size(Scoring):
        def on_eval_end(self, trainer, metrics):
            metrics[self.key] = self.peak * flat(trainer.model).norm().item()

    def run(folder, count, **more):
        checkpoint = {"best": "size", "best_mode": "min", "export": "last"}
        settings = {"eval.every": 2, "checkpoint": checkpoint, "output_dir": tmp_path / folder, **more}
        (ours := trainer(settings, evals=rows(count), hooks=[Size("size")])).fit()
        return flat(ours.model)

    run("parts", 3, stop_after=3)
    assert torch.equal(run("parts", 4), run("whole", 4))
    assert (
        f"of step 2, were scored again: eval/validation/size is {records(tmp_path / 'whole')[1]['size']:.4f}" in said()
    )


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
        wrapper = nn.Sequential(inner, nn.Identity())
        wrapper[1].average = copy.deepcopy(inner).requires_grad_(False)
        trainer({"output_dir": tmp_path, **more}, wrapper).fit()

    run("one", stop_after=2)
    names = Saved(tmp_path / "checkpoints/step-00000002").weights.names()
    assert "0.0.weight" not in names and {"0.3.weight", "1.average.3.weight"} <= set(names)
    with pytest.raises(UsageError, match="tokenizer of 0 was one, is another"):
        run("another")
