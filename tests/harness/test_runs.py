"""What benchmarks do to a run, and what they must not."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from tests.exports.support import FAMILIES
from tests.harness.support import CHOICES, RUN, TASKS, WRITES, base, document, of_tasks, write_task, write_tasks
from tests.support import ROOT, final_weights, finish, records, start
from toolkit import TrainConfig, Trainer, UsageError, liveness, seeds
from toolkit.data import answer_row, collate_rows
from toolkit.harness import BenchmarkEvalConfig, with_benchmarks
from toolkit.models import ModelConfig, load_tokenizer
from toolkit.tasks import CausalLM

SAMPLES = WRITES + "generation_kwargs: {until: [e], max_gen_toks: 4, do_sample: true, temperature: 1.0}"


def training(run):
    return [(record["train/loss"], record["train/grad_norm"]) for record in records(run) if record["step"]]


def live(model, tasks, hooks=(), **settings):
    """A Trainer from Python, whose only evaluation sets are the tasks."""
    config = TrainConfig.from_dict({"max_steps": 2, "batch_size": 2, **settings})
    benchmarks = BenchmarkEvalConfig(tasks=tasks.split(","))
    evals = with_benchmarks(None, model, load_tokenizer(ModelConfig(tokenizer="bytes")), benchmarks)
    rows = [answer_row([number, 5], [6, 7]) for number in range(8)]
    return Trainer(model, CausalLM(), rows, config, collate=collate_rows, evals=evals, hooks=hooks)


def test_training_is_bit_for_bit_as_without_tasks_also_over_a_resume(recipe):
    base("gpt2", **FAMILIES["gpt2"] | {"resid_pdrop": 0.2, "attn_pdrop": 0.2, "tie_word_embeddings": True})
    tasks = f"--eval.tasks {write_tasks('pick')},{write_task('sample', SAMPLES)} --eval.every 1 --eval.at_start"
    flags = f"{RUN} --max_steps 3 --log.every 1"
    assert recipe(f"{flags} --output_dir without") == 0
    assert recipe(f"{flags} {tasks} --stop_after 2 --output_dir with") == 0
    assert recipe(f"{flags} --output_dir with") == 0
    assert final_weights("with").equal(final_weights("without")) and training("with") == training("without")
    assert all("eval/sample/checksum" in record for record in records("with"))


def test_generators_modes_and_ties_are_left_alone(recipe):
    model = base(tie_word_embeddings=True).train()
    model.model.layers[0].eval()
    before, settings = repr(seeds.capture()[:2]), model.generation_config.to_dict()
    torch_before, modes = torch.get_rng_state(), [module.training for module in model.modules()]
    assert "eval/sample/checksum" in live(model, write_task("sample", SAMPLES)).evaluate()
    assert repr(seeds.capture()[:2]) == before and torch.get_rng_state().equal(torch_before)
    assert [module.training for module in model.modules()] == modes and model.generation_config.to_dict() == settings
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(("higher", "pick"), [("false", min), pytest.param("true", max, marks=pytest.mark.soak)])
def test_the_task_says_which_way_is_best(recipe, higher, pick):
    base()
    task = write_task("pick", TASKS["pick"].replace("higher_is_better: false", f"higher_is_better: {higher}"))
    flags = f"--max_steps 3 --optim.lr 0.03 --eval.every 1 --eval.tasks {task} --checkpoint.best pick/surprise"
    assert recipe(f"{RUN} {flags} --data.validation prose.txt --eval.max_rows 4 --output_dir run") == 0
    scores = [record["eval/pick/surprise"] for record in records("run")]
    flags = f"--model.name run/model --eval.only --eval.tasks {task} --eval.max_rows 4 --output_dir exported"
    assert recipe(f"{RUN} {flags}") == 0
    assert len(set(scores)) == 3 and records("exported")[0]["eval/pick/surprise"] == pytest.approx(pick(scores))


@pytest.mark.soak
def test_a_finished_run_is_scored_on_a_new_task_once_and_again_when_it_changes(recipe, said):
    base()
    task, flags = write_tasks("pick"), f"{RUN} --max_steps 1 --output_dir run"
    assert recipe(flags) == 0 and recipe(f"{flags} --eval.tasks {task}") == 0
    assert "eval/pick/acc" in records("run")[-1]
    assert recipe(flags) == 0 and "scored again" not in said()
    Path("tasks/test.jsonl").write_text(json.dumps(document(1) | {"label": 0}))
    assert recipe(flags) == 0 and "scored again" in said()


@pytest.mark.parametrize(
    ("body", "flags", "message"),
    [
        (TASKS["pick"], "--eval.tasks tasks/other.yaml", "tasks/other.yaml: there is no such file"),
        (TASKS["pick"], "--checkpoint.best bad/acc_nrom", "Did you mean eval/bad/acc?"),
        (TASKS["pick"], "--eval.num_fewshot 50", "--eval.tasks bad cannot be loaded: ValueError"),
        (TASKS["pick"] + "task: test", "", "has a task named test"),
        (TASKS["pick"] + "unsafe_code: true", "--dry_run", "runs code that the model writes"),
        (TASKS["pick"] + "dataset_kwargs: {data_files: gone.jsonl}", "--dry_run", "from the working directory"),
        (TASKS["pick"] + "doc_to_text: '{{questoin}}'", "", "'questoin' is undefined"),
        (TASKS["pick"] + "process_results: !function scores.texts", "", "cannot be loaded: TypeError"),
        (TASKS["pick"] + "- [", "", 'bad.yaml", line 16'),
        (CHOICES + f"doc_to_choice: [a, {'b' * 70}]", "", "document 1: an answer of 71 tokens does not fit"),
        (WRITES, "", "it generates 256 tokens, and the model has 64 positions"),
        (WRITES + "generation_kwargs: {max_gen_toks: 4, top_q: 1}", "", "have top_q, which"),
        (WRITES + "generation_kwargs: {max_gen_toks: 4, temperature: 1, top_p: 95}", "", "a top_p up to 1"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_task_that_cannot_work_fails_before_step_1(recipe, capsys, body, flags, message):
    base()
    tasks = "" if "--eval.tasks" in flags else f"--eval.tasks {write_task('bad', body)}"
    assert recipe(f"{RUN} --max_steps 1 {tasks} {flags} --output_dir run") == 2
    assert message in capsys.readouterr().err and not list(Path("run").glob("checkpoints/*"))


def test_a_missing_extra_is_named_and_the_flags_need_tasks(recipe, capsys, monkeypatch):
    base()
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert recipe(f"{RUN} --eval.tasks piqa --dry_run") == 2
    assert "pip install 'accelerate-toolkit[harness]'" in capsys.readouterr().err
    assert recipe(f"{RUN} --eval.num_fewshot 2") == 2 and "without --eval.tasks" in capsys.readouterr().err
    assert recipe(f"{RUN} --max_steps 1") == 0  # Without tasks, nothing imports it.


def test_a_metric_that_fails_on_real_answers_does_not_end_the_run(recipe, said):
    model = base()
    model.lm_head.weight.data *= 1e4  # Its perplexity overflows.
    scores = live(model, write_tasks("rolling", "pick"), **{"eval.every": 1}).fit()
    assert scores["step"] == 2 and math.isnan(scores["eval/rolling/word_perplexity"])
    assert math.isfinite(scores["eval/pick/surprise"]) and "rolling failed on these answers" in said()


def test_each_pass_and_the_work_of_the_harness_show_that_the_run_is_alive(recipe):
    model, counts = base(), []
    body = TASKS["write"].replace("scores.texts", "alive.texts")
    task = write_task("write", body)
    Path("tasks/alive.py").write_text(
        "from toolkit import liveness\n"
        "texts = lambda doc, results: {'checksum': any(each.work for each in liveness.activities()), 'characters': 0}"
    )
    trainer = live(model, f"{task},{write_tasks('pick')}")
    trainer.evaluate()  # The start-up checks are behind it.
    model.model.register_forward_hook(lambda *_: counts.append(liveness.activities()[0].count))
    assert trainer.evaluate()["eval/write/checksum"] == 1
    assert len(counts) > 8 and counts == sorted(set(counts))


class Plain(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.block_size = inner, 64

    def forward(self, ids):
        return self.inner(input_ids=ids).logits


def test_a_plain_module_is_scored_on_likelihoods(recipe):
    base()
    model, other = (transformers.AutoModelForCausalLM.from_pretrained("base") for _ in range(2))
    tasks = write_tasks("letters", "rolling")
    assert of_tasks(live(Plain(model), tasks).evaluate()) == pytest.approx(live(other, tasks).evaluate(), rel=1e-4)
    with pytest.raises(UsageError, match="needs a transformers model"):
        live(Plain(model), write_tasks("write"))


@pytest.mark.soak
def test_a_recipe_does_not_import_the_harness():
    code = f"import runpy, sys; runpy.run_path('{ROOT}/recipes/pretrain.py'); print('lm_eval' in sys.modules)"
    assert finish(start(sys.executable, "-c", code, fresh=True)).split()[-1] == "False"
