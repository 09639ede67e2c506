"""What the parts of the GPU check share. On a CPU they run the same code, at a small size."""

import json
import random
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.recipes.support import write_lines
from tests.support import BIN, ROOT, finish, records, saved_steps, start
from toolkit import Hook
from toolkit.checkpoint.saved import Saved

ON_CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_CUDA else "cpu")
BF16 = "" if ON_CUDA else "--precision bf16"  # On a GPU, no flag must mean bf16.
FP16 = "fp16" if ON_CUDA else "bf16"  # A CPU refuses fp16.
HIDDEN = 128 if ON_CUDA else 32
DEFAULT_PRECISION = "bf16" if ON_CUDA else "fp32"

CHUNKED = "head and loss in chunks"
VARIABLE_LENGTH = "documents packed without padding, each attending to itself"
WAIT = "called a synchronizing CUDA operation"

# SGD without clipping, since Adam and clipping would hide a wrongly scaled gradient.
SGD = (
    "--optim.name sgd --optim.lr 0.01 --optim.max_grad_norm 0 --schedule.name constant --schedule.warmup_steps 0 "
    "--batch_size 8 --micro_batch_size 3 --max_steps 4 --log.every 1 --checkpoint.at_start --checkpoint.keep 0 "
    "--eval.max_rows 6"
)
if not ON_CUDA:
    SGD += " --workers 0 --log.tensorboard false"
TEXT = f"--data.train documents.jsonl --data.seq_len {128 if ON_CUDA else 48} --sample.prompts The --sample.tokens 5"
PRETRAIN = f"{SGD} {TEXT} --model.tokenizer bytes --model.overrides.num_key_value_heads 2"
PRETRAIN += f" --model.overrides.hidden_size {HIDDEN} --model.overrides.num_hidden_layers 2"

shares_of_limits = []
"""Each error of the test under way, over its limit."""

NF4 = "--model.quantize nf4"
NEEDS_BITSANDBYTES = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="bitsandbytes is not installed")


def only_on_cuda(reason):
    return pytest.mark.skipif(not ON_CUDA, reason=f"only CUDA can show {reason}")


def write_data():
    """documents.jsonl, pairs.jsonl, labels.jsonl and preferences.jsonl, whose rows differ in length."""
    rng = random.Random(0)

    def words(most):
        return " ".join(rng.choices(["the", "quick", "brown", "fox", "jumps", "over", "dogs"], k=rng.randint(2, most)))

    write_lines("documents.jsonl", [{"text": f"{number} {words(18)}"} for number in range(600)])
    write_lines("pairs.jsonl", [{"prompt": f"{number} {words(12)}", "completion": words(5)} for number in range(200)])
    labels = ["yes", "yes", "yes", "no"]  # Even classes would leave a gradient that nearly cancels.
    write_lines(
        "labels.jsonl", [{"text": f"{number} {words(12)}", "label": labels[number % 4]} for number in range(200)]
    )
    preferences = [{"prompt": f"{number} {words(12)}", "chosen": words(5), "rejected": "no"} for number in range(200)]
    write_lines("preferences.jsonl", preferences)


def launch(*arguments, config=None, cwd=None, succeeds=True, **variables):
    """`accelerate launch`. Returns what it printed."""
    options = ["--config_file", ROOT / "accelerate_configs" / f"{config}.yaml"] if config else []
    variables["HF_HOME"] = str(Path(cwd or ".", "hf-home").resolve())  # Not the user's own Accelerate config.
    program = (
        ["accelerate"]
        if (BIN / "accelerate").exists()
        else [sys.executable, "-m", "accelerate.commands.accelerate_cli"]
    )
    output = finish(start(*program, "launch", *options, *arguments, cwd=cwd, **variables), succeeds, timeout=600)
    print(output)
    return output


def precision_in(output):
    """What the last start-up summary says."""
    return re.findall(r"(?m)^precision +(.*)", output)[-1]


def error(found, expected):
    """The relative distance. It is NaN, and so below no limit, if either side is not finite or both are zero."""
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    return float((found - expected).norm() / expected.norm())


def assert_near(found, expected, limit, what):
    distance = error(found, expected)
    shares_of_limits.append(distance / limit)
    assert distance < limit, f"{what} differ by {distance:.3g}, and the limit is {limit}"


def change_of_weights(run):
    """From the first checkpoint to the last. Under SGD, that is the sum of the run's gradients."""
    steps = saved_steps(run)
    assert steps[0] == 0 < steps[-1]
    first, last = (Saved(Path(run, "checkpoints", f"step-{step:08d}")).weights for step in (0, steps[-1]))
    return torch.cat([(last.read(name) - first.read(name)).flatten() for name in sorted(last.names())])


def assert_same_run(run, reference, limit=0.05):
    """Up to the rounding of half precision. A loss alone would not tell: any new model's is about the same."""
    assert_near(change_of_weights(run), change_of_weights(reference), limit, "the changes of the weights")
    ours, theirs = records(run)[-1], records(reference)[-1]
    for key in ("train/loss", "eval/validation/loss"):
        if theirs[key] is not None:  # A step that was left out has no loss.
            assert ours[key] == pytest.approx(theirs[key], rel=0.02), key


def overflowed_steps(run):
    """A flag that makes an fp32 run leave out the steps that an fp16 run spent on lowering its loss scale."""
    steps, before = [], 0
    for record in records(run):
        if record.get("train/overflows", 0) > before:
            steps.append(str(record["step"]))
            before = record["train/overflows"]
    return f"--skip_batches {','.join(steps)}" if steps else ""


def traced_operators(run):
    """The operators in the trace that `--monitor.profile` wrote."""
    events = json.loads(min(Path(run, "profile").glob("*.json")).read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == "cpu_op"]


class NoWaiting(Hook):
    """Has CUDA object to any wait for the device in a step's micro-batches, once `after` steps are done."""

    def __init__(self, mode="error", after=2):  # Libraries set themselves up in the first steps.
        self.mode, self.after, self.watched_steps = mode, after, 0

    def on_step_start(self, trainer):
        if trainer.step >= self.after:
            self.watched_steps += 1
            self._set(self.mode)

    def on_gradients(self, trainer):  # The step's one read comes next.
        self._set("default")

    def on_leave(self, trainer, error):
        self._set("default")

    def _set(self, mode):
        if ON_CUDA:
            torch.cuda.set_sync_debug_mode(mode)
