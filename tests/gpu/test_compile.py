"""`--compile` gives the same run, and spends its few graphs on training and evaluation alone."""

import pytest
from torch._dynamo.utils import counters

from tests.gpu.recipes import Case
from tests.gpu.support import (
    BF16,
    NEEDS_BITSANDBYTES,
    NF4,
    ON_CUDA,
    PRETRAIN,
    WAIT,
    NoWaiting,
    assert_same_run,
    precision_in,
    write_data,
)
from toolkit import Hook

pytestmark = pytest.mark.usefixtures("compiler")


class Graphs(Hook):
    """How many graphs have been made at each point of a run."""

    def __init__(self):
        counters.clear()
        self.before_step, self.after_evaluation, self.at_end = [], None, None

    def count(self):
        return counters["stats"]["unique_graphs"]

    def on_step_start(self, trainer):
        self.before_step.append(self.count())

    def on_eval_end(self, trainer, metrics):
        self.after_evaluation = self.count()

    def on_run_end(self, trainer):  # The recipe's own hooks have sampled and exported by now.
        self.at_end = self.count()


def test_pretraining_follows_fp32_and_compiles_only_its_steps(recipe, said, hooks, recwarn):
    write_data()
    flags, graphs = f"{PRETRAIN} --max_steps 10", Graphs()
    hooks += [graphs, NoWaiting("warn", after=6)]  # Making a graph may wait.
    assert recipe(f"{flags} {BF16} --compile --output_dir compiled") == 0
    summary, breaks = said(), dict(counters["graph_break"])
    hooks.clear()
    assert recipe(f"{flags} --precision fp32 --output_dir plain") == 0
    assert_same_run("compiled", "plain")

    assert precision_in(summary) == "bf16, compiled" and "Sample:" in summary
    assert graphs.before_step[0] == 0 < graphs.before_step[1], "the start-up checks were compiled, or no step was"
    assert graphs.before_step[-1] == graphs.before_step[-4], f"late steps still compile: {graphs.before_step}"
    assert graphs.at_end == graphs.after_evaluation, "the sample was compiled"
    assert not breaks or not ON_CUDA, "a block is not one graph"  # A CPU attends to each document outside the graph.
    assert not [f"{each.filename}:{each.lineno}" for each in recwarn if WAIT in str(each.message)]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("window", "--lora.rank 8"),
        ("distill", "--activation_checkpointing"),
        pytest.param("lora", NF4, marks=NEEDS_BITSANDBYTES),
        ("window", "--activation_checkpointing selective"),
    ],
    ids=["lora", "distill", "qlora", "selective"],
)
def test_other_recipes_follow_fp32(recipe, name, flags):
    case = Case(name)
    assert recipe(case.flags("compiled", f"{flags} {BF16} --compile"), case.recipe) == 0
    assert recipe(case.flags("plain", f"{flags} --precision fp32"), case.recipe) == 0
    assert_same_run("compiled", "plain")
