"""--eval.at_start."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from tests.support import Tagging, flat, network, records, rows, trainer, without_speed
from toolkit import Hook

VALIDATION = rows(9, seed=5)
AT_START = {"max_steps": 6, "eval.at_start": True, "eval.every": 3, "optim": {"name": "sgd", "lr": 0.1}}


def plain_loss(model):
    batch = default_collate(VALIDATION)
    return F.cross_entropy(model.eval()(batch["x"]).flatten(0, 1), batch["y"].flatten()).item()


class Scoring(Hook):
    def __init__(self):
        self.steps = []

    def on_eval_end(self, trainer, metrics):
        self.steps.append(trainer.step)
        metrics["eval/quiz/score"] = torch.tensor(len(self.steps))
        trainer.record("noise", torch.rand(()))

    def state_dict(self):
        return {"steps": list(self.steps)}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class Killed(Exception):
    pass


class KillBefore(Hook):
    def __init__(self, step):
        self.step = step

    def on_step_start(self, trainer):
        if trainer.step + 1 == self.step:
            raise Killed


def run(folder, settings=None, hooks=(), evals=VALIDATION, **options):
    settings = {**AT_START, "output_dir": str(folder), **(settings or {})}
    made = trainer(settings, network(dropout=0.3), evals=evals, hooks=hooks, **options)
    made.fit()
    return made


def test_it_scores_the_first_weights_and_changes_nothing_else(tmp_path):
    evals = {"validation": VALIDATION, "test": rows(5, seed=6)}
    ours, without = run(tmp_path / "a", evals=evals), run(tmp_path / "b", {"eval.at_start": False}, evals=evals)
    first, *later = without_speed(records(tmp_path / "a"))
    assert first == {"step": 0, "train/tokens": 0, "eval/validation/loss": pytest.approx(plain_loss(network()))}
    assert later == without_speed(records(tmp_path / "b"))
    assert torch.equal(flat(ours.model), flat(without.model))


def test_hooks_score_too_also_with_no_validation_set(tmp_path):
    run(tmp_path, hooks=[Scoring()], evals=None)
    logged = records(tmp_path)
    assert [(each["step"], each["eval/quiz/score"]) for each in logged if "train/noise" in each] == [
        (0, 1),
        (3, 2),
        (6, 3),
    ]


@pytest.mark.parametrize("rollbacks", [0, 2])  # Without rollbacks, the start is not saved.
@pytest.mark.parametrize("killed_before", [1, 2, 5])
def test_it_is_logged_once_over_a_kill(tmp_path, killed_before, rollbacks):
    settings = {"checkpoint.every": 4, "guard.rollbacks": rollbacks}
    run(tmp_path / "whole", settings, [Scoring()])
    with pytest.raises(Killed):
        run(tmp_path / "run", settings, [Scoring(), KillBefore(killed_before)])
    run(tmp_path / "run", settings, [hook := Scoring()])
    assert hook.steps == [0, 3, 6]
    assert without_speed(records(tmp_path / "run")) == without_speed(records(tmp_path / "whole"))


def test_it_outlasts_a_rollback_to_the_start(tmp_path):
    class Poisoned(Tagging):
        def loss(self, model, batch):
            loss, _ = super().loss(model, batch)
            return loss * math.nan if model.training and 8 <= batch["index"][0] < 16 else loss

    settings = {"shuffle": False, "guard.patience": 2, "eval.every": 0}
    made = run(tmp_path, settings, [hook := Scoring()], task=Poisoned())
    assert made.folder.read("rollbacks")[0]["to"] == 0
    assert hook.steps == [0, 6] and [each["step"] for each in records(tmp_path)] == list(range(7))


def test_it_is_never_the_best_and_uses_no_patience(tmp_path):
    class Worse(Hook):
        def on_eval_end(self, trainer, metrics):
            metrics["eval/validation/loss"] = float(trainer.step)

    made = run(tmp_path, {"eval.every": 1, "eval.patience": 2, "checkpoint.best": "loss"}, [Worse()])
    assert (made.step, made.export_step) == (3, 1)


def test_a_branch_scores_the_step_that_it_starts_from(tmp_path):
    source = run(tmp_path / "source")
    run(tmp_path / "branch", {"max_steps": 8, "checkpoint.resume": str(tmp_path / "source/checkpoints/step-00000006")})
    first = without_speed(records(tmp_path / "branch"))[0]
    tokens = records(tmp_path / "source")[-1]["train/tokens"]
    assert first == {"step": 6, "train/tokens": tokens, "eval/validation/loss": pytest.approx(plain_loss(source.model))}


def test_it_replaces_the_record_of_an_evaluation_alone(tmp_path):
    run(tmp_path, {"eval.only": True}, evals=rows(3, seed=8))
    run(tmp_path)
    (first,) = [each for each in records(tmp_path) if each["step"] == 0]
    assert first["eval/validation/loss"] == pytest.approx(plain_loss(network()))


def test_asked_for_later_it_says_that_it_is_too_late(tmp_path, caplog):
    run(tmp_path / "late", {"eval.at_start": False, "stop_after": 2})
    run(tmp_path / "early", {"stop_after": 2})
    run(tmp_path / "early")
    assert "too late" not in caplog.text
    run(tmp_path / "late")
    assert "too late" in caplog.text and records(tmp_path / "late")[0]["step"] == 1
