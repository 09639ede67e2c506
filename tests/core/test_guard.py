import math

import pytest
import torch

from tests.support import Tagging, final_weights, flat, network, records, rows, saved_steps, trainer, without_speed
from toolkit import Hook, TrainingError
from toolkit.checkpoint.store import Store

DATA = [{**row, "y": row["y"].clamp(min=0)} for row in rows(64)]
BASE = {
    "max_steps": 130,
    "batch_size": 32,
    "checkpoint": {"every": 20, "keep": 1},
    "guard": {"spikes": True, "patience": 4},
}


def run(folder, factor=lambda step: 1, hooks=(), **changes):
    """The loss of each step is multiplied by `factor`."""

    class Scaled(Tagging):
        def loss(self, model, batch):
            return super().loss(model, batch)[0] * factor(ours.step + 1)

    ours = trainer({**BASE, "output_dir": folder, **changes}, network(0.1), Scaled(), DATA, hooks=hooks)
    ours.fit()
    return ours


def poisoned(first, last, value):
    return lambda step: value if first <= step <= last else 1


def test_a_spike_is_skipped_once_there_is_a_history(tmp_path, said):
    ours = run(tmp_path, lambda step: 50 if step == 80 else 1)
    assert torch.equal(flat(ours.model), flat(run(None, skip_batches="80").model)) and "spiked" in said()
    assert run(None, poisoned(64, 64, 50)).metrics["train/skipped"] == 0
    assert run(None, poisoned(80, 80, 50), **{"guard.spikes": False}).metrics["train/skipped"] == 0


@pytest.mark.parametrize(
    ("first", "value", "target"), [(90, math.nan, 80), (90, 50, 80), (81, math.nan, 60), (3, math.nan, 0)]
)
def test_a_poisoned_stretch_is_rolled_back_and_skipped(tmp_path, said, first, value, target):
    ours = run(tmp_path, poisoned(first, first + 4, value))
    assert f"Rolling back to step {target}, and skipping the batches {first - 1}-{first + 3}" in said()
    assert torch.equal(flat(ours.model), flat(run(None, skip_batches=f"{first - 1}-{first + 4}").model))
    assert [each["step"] for each in records(tmp_path)] == list(range(1, 131)) and saved_steps(tmp_path) == [130]


@pytest.mark.parametrize("when", [40, 47, 129, 130])
def test_an_update_that_ruins_the_weights_is_undone(tmp_path, when):
    class Ruin(Hook):
        def on_update(self, trainer, step):
            if step.number == when:
                trainer.model[0].weight.data.fill_(math.nan)

    expected = run(None, skip_batches=f"{when}-{when + 4}")
    assert torch.equal(flat(run(tmp_path, hooks=[Ruin()]).model), flat(expected.model))


def test_timed_saves_and_stops_do_not_change_the_result(tmp_path):
    trouble = poisoned(81, 90, math.nan)
    run(tmp_path / "whole", trouble)
    while not run(tmp_path / "parts", trouble, stop_after=7, **{"checkpoint.minutes": 1e-9}).finished:
        pass
    assert torch.equal(final_weights(tmp_path / "parts"), final_weights(tmp_path / "whole"))
    assert without_speed(records(tmp_path / "parts")) == without_speed(records(tmp_path / "whole"))


def test_a_decision_outlives_a_crash_before_it_is_carried_out(tmp_path, monkeypatch, said):
    trouble, remove = poisoned(81, 84, math.nan), Store.remove

    def crash(store, manifest):
        if manifest.step == 80:
            raise KeyboardInterrupt
        remove(store, manifest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "remove", crash)
        run(tmp_path, trouble)
    assert torch.equal(flat(run(tmp_path, trouble).model), flat(run(None, skip_batches="80-84").model))
    assert said().count("Rolling back") == 1 and "step-00000060" in said()


def test_endless_trouble_ends_in_an_error_and_a_good_checkpoint(tmp_path, said):
    for _ in range(2):
        with pytest.raises(TrainingError, match=r"after 3 rollbacks.*step-00000040"):
            run(tmp_path, poisoned(50, 999, math.nan))
        assert said().count("Rolling back") == 3
    assert final_weights(tmp_path).isfinite().all()


@pytest.mark.parametrize("folder", [True, False])
@pytest.mark.parametrize("factor", [lambda step: 3 ** (step // 100), lambda step: 9 if step > 99 and step % 2 else 1])
def test_a_lasting_shift_neither_stalls_nor_kills(tmp_path, folder, factor, said):
    ours = run(tmp_path if folder else None, factor, max_steps=340, **{"guard.rollbacks": 1})
    # Each of up to three shifts costs two streaks of 4, and the update before them.
    assert ours.finished and ours.metrics["train/skipped"] <= 3 * (2 * 4 + 1) and "stayed high" in said()


def test_a_run_whose_rollbacks_are_off_says_so(tmp_path):
    with pytest.raises(TrainingError, match="Rollbacks are off"):
        run(tmp_path, poisoned(30, 200, math.nan), **{"guard.rollbacks": 0})
