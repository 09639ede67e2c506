"""A resume takes its weights from the checkpoint, and neither reads nor draws the first ones."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.recipes.support import QUICK, save_model
from tests.support import final_weights
from toolkit import TrainConfig, Trainer, UsageError, digests
from toolkit.data import answer_row, collate_rows
from toolkit.distributed import deferred
from toolkit.models import (
    ModelConfig,
    StudentConfig,
    TeacherConfig,
    initial_weights,
    load_model,
    load_student,
    load_tokenizer,
)
from toolkit.tasks import CausalLM
from toolkit.tasks.wrapper import TaskWrapper

FLAGS = f"--model.name base --data.train prose.txt --data.seq_len 16 --batch_size 2 --max_steps 4 {QUICK}"
ROWS = [answer_row([1, 2, 3], [4, 5])] * 4


@pytest.fixture
def reads(recipe, monkeypatch):
    """The number of values that have been taken from the base's files, or drawn."""
    counts, held, draw = [], deferred.held, initial_weights._draw_block
    monkeypatch.setattr(digests, "WORTH_REMEMBERING", 0)
    monkeypatch.setattr(digests, "TICK", 0)

    def counted(whole):
        return lambda piece: (counts.append(piece.cut(whole).numel()), held(whole)(piece))[1]

    monkeypatch.setattr(deferred, "held", counted)
    monkeypatch.setattr(initial_weights, "_draw_block", lambda *given: (counts.append(len(given[2])), draw(*given)))
    return counts


@pytest.mark.parametrize("more", ["", "--model.from_scratch"])
def test_a_resume_and_a_branch_never_touch_the_first_weights(recipe, reads, more):
    size = save_model("base", noise=0.05).num_parameters()
    assert recipe(f"{FLAGS} {more} --output_dir whole") == 0
    assert recipe(f"{FLAGS} {more} --output_dir run --stop_after 2") == 0
    assert sum(reads) >= 2 * size
    reads.clear()
    assert recipe("--checkpoint.resume run/checkpoints/step-00000002 --output_dir branch --stop_after 1") == 0
    assert recipe("--output_dir run --stop_after 1") == 0
    assert not reads
    assert recipe("--output_dir run") == 0
    torch.testing.assert_close(final_weights("run"), final_weights("whole"), rtol=0, atol=0)


def test_damaged_weights_are_not_preloaded(recipe):
    save_model("base", noise=0.05)
    assert recipe(f"{FLAGS} --output_dir whole") == 0
    assert recipe(f"{FLAGS} --output_dir run --stop_after 2 --checkpoint.every 1") == 0
    Path("run/checkpoints/step-00000002/weights-0.safetensors").write_bytes(b"torn")
    assert recipe("--output_dir run") == 0
    torch.testing.assert_close(final_weights("run"), final_weights("whole"), rtol=0, atol=0)


def test_a_student_reads_only_its_own_layers(recipe, reads):
    teacher, tokenizer = save_model("base", noise=0.05, num_hidden_layers=5), load_tokenizer(ModelConfig("base"))
    for _ in range(2):  # The first time, the teacher is read for its digest.
        reads.clear()
        student = load_student(ModelConfig(), StudentConfig(2), TeacherConfig("base"), tokenizer, TrainConfig())
    assert sum(reads) == student.num_parameters()
    torch.testing.assert_close(student.model.layers[1].state_dict(), teacher.model.layers[4].state_dict())


def trainer(task, steps):
    config, run = ModelConfig("base"), TrainConfig(output_dir="run", max_steps=steps, batch_size=2)
    return Trainer(
        load_model(config, load_tokenizer(config), run, deferred=True), task, ROWS, run, collate=collate_rows
    )


class Anchored(CausalLM):
    def setup(self, engine):
        self.first = engine.model.lm_head.weight.detach().clone()
        return super().setup(engine)


@pytest.mark.parametrize("wrap", [lambda task: task, TaskWrapper])
def test_a_setup_of_ones_own_sees_the_first_weights_at_a_resume(recipe, wrap):
    base, task = save_model("base", noise=0.05), Anchored()
    trainer(CausalLM(), 2).fit()
    assert not torch.equal(trainer(wrap(CausalLM()), 4).model.lm_head.weight, base.lm_head.weight)
    trainer(wrap(task), 4)
    assert torch.equal(task.first, base.lm_head.weight)


def test_a_run_does_not_start_over_from_preloaded_weights(recipe):
    save_model("base", noise=0.05)
    trainer(CausalLM(), 2).fit()
    again = trainer(CausalLM(), 4)
    shutil.rmtree("run")
    with pytest.raises(UsageError, match="is gone, and the model has its weights"):
        again.fit()
