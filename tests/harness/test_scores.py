"""The scores of the live model equal the harness's own for the export."""

import json
import re
from pathlib import Path

import pytest
import transformers
from tokenizers.processors import TemplateProcessing

from tests.exports.support import FAMILIES
from tests.harness.support import (
    RUN,
    WRITES,
    assert_same_scores,
    base,
    harness_scores,
    keyed,
    of_tasks,
    write_task,
    write_tasks,
)
from tests.recipes.support import CHATML, QUICK, save_model, write_lines
from tests.support import BIN, ROOT, finish, records, start
from toolkit.losses import head

ONLY = f"--model.name base --eval.only --data.validation prose.txt --data.seq_len 32 --eval.max_rows 7 {QUICK}"


def generation(**settings):
    config = transformers.GenerationConfig.from_pretrained("base")
    config.update(**settings)
    config.save_pretrained("base")


def test_every_kind_of_task_scores_as_the_harness_scores_the_export(recipe, said):
    base()
    tasks = write_tasks()
    assert recipe(f"{RUN} --max_steps 3 --optim.lr 0.01 --eval.tasks {tasks} --output_dir run") == 0
    last = records("run")[-1]
    assert_same_scores(last, harness_scores("run/model", tasks))
    assert 0 < last["eval/write/answers_cut"] < 7  # So both ways of ending were compared.
    assert "letters: to fit the model's 64 positions, the start is cut from 5 documents" in said()


@pytest.mark.parametrize("name", ["pretrain", "finetune"])
def test_a_model_is_scored_without_any_data(recipe, name):
    save_model("base", noise=0.3, template=None)
    tasks = write_tasks("pick")
    assert recipe(f"--model.name base --eval.only {QUICK} --eval.tasks {tasks} --output_dir run", name) == 0
    (record,) = records("run")
    assert record.keys() == {"step", "eval/pick/acc", "eval/pick/surprise"}
    if name == "finetune":
        assert recipe(f"--model.name base --eval.only --eval.tasks {tasks} --preview 1", name) == 2


@pytest.mark.soak
@pytest.mark.parametrize("chat", [False, True])
def test_a_tokenizers_own_first_token_is_added_as_in_the_harness(recipe, chat):
    base(template="<|im_start|>" + CHATML)
    tokenizer, first = transformers.AutoTokenizer.from_pretrained("base"), "<|im_start|>"
    tokenizer.bos_token = first
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{first} $A", special_tokens=[(first, 257)])
    tokenizer.save_pretrained("base")
    assert transformers.AutoTokenizer.from_pretrained("base").encode("a")[0] == 257
    tasks = write_tasks()
    assert recipe(f"{ONLY} --eval.tasks {tasks} --eval.apply_chat_template {chat} --output_dir run") == 0
    assert_same_scores(records("run")[-1], harness_scores("base", tasks, apply_chat_template=chat))


def test_the_limit_the_examples_and_the_chat_template_are_those_of_the_harness(recipe):
    save_model("base", noise=0.3, max_position_embeddings=512)
    tasks = write_tasks("pick", "rolling", "write")
    flags = "--eval.max_rows 3 --eval.num_fewshot 2 --eval.apply_chat_template --eval.micro_batch_size 2"
    assert recipe(f"--model.name base --eval.only {QUICK} --eval.tasks {tasks} {flags} --output_dir run") == 0
    expected = harness_scores("base", tasks, limit=3, num_fewshot=2, apply_chat_template=True)
    assert_same_scores(records("run")[-1], expected)


@pytest.mark.parametrize(
    ("own", "of_task"),
    [
        ({"repetition_penalty": 3.0, "eos_token_id": [256, *range(100, 120)]}, ""),
        pytest.param({"no_repeat_ngram_size": 1, "min_length": 12}, "", marks=pytest.mark.soak),
        pytest.param({"do_sample": True, "temperature": 2.0, "max_new_tokens": 3}, "", marks=pytest.mark.soak),
        pytest.param({}, ", num_beams: 3", marks=pytest.mark.soak),
        pytest.param({}, ", max_length: 32", marks=pytest.mark.soak),
    ],
)
def test_generation_follows_the_settings_of_the_model_and_the_task(recipe, own, of_task):
    base()
    generation(**own)
    task = write_task("write", WRITES + f"generation_kwargs: {{until: [e], max_gen_toks: 12{of_task}}}")
    assert recipe(f"{ONLY} --eval.tasks {task} --output_dir run") == 0
    assert_same_scores(records("run")[-1], harness_scores("base", task))


@pytest.mark.soak
def test_a_group_has_its_own_score_and_those_of_its_tasks(recipe):
    base()
    write_tasks("pick", "letters")
    group = "group: both\ntask: [pick, letters]\naggregate_metric_list: [{metric: surprise, weight_by_size: true}]"
    Path("tasks/both.yaml").write_text(group)
    assert recipe(f"{ONLY} --eval.tasks tasks/both.yaml --output_dir run") == 0
    expected = harness_scores("base", "both", include_path="tasks")
    nested = {key if "both" in key else key.replace("eval/", "eval/both/"): value for key, value in expected.items()}
    assert "eval/both/surprise" in nested
    assert_same_scores(records("run")[-1], nested)


@pytest.mark.soak
def test_sampled_repeats_differ_from_each_other_and_not_between_evaluations(recipe):
    base()
    filters = "filter_list:\n" + "".join(
        f"  - {{name: {name}, filter: [{{function: custom, filter_fn: !function pick.{name}}}]}}\n"
        for name in ("first", "second")
    )
    options = "repeats: 2\ngeneration_kwargs: {until: [e], max_gen_toks: 6, do_sample: true, temperature: 2.0}\n"
    task = write_task("write", WRITES + options + filters)
    picks = "first = lambda resps, docs: [r[0] for r in resps]\nsecond = lambda resps, docs: [r[1] for r in resps]"
    Path("tasks/pick.py").write_text(picks)
    flags = "--max_steps 2 --optim.lr 1e-12 --eval.every 1"
    assert recipe(f"{RUN} {flags} --eval.tasks {task} --output_dir run") == 0
    one, two = map(of_tasks, records("run"))
    assert one == two and one["eval/write/first/checksum"] != one["eval/write/second/checksum"]


def test_the_head_runs_in_chunks_and_shared_inputs_run_once(recipe, monkeypatch):
    base()
    tasks, widths, rows = write_tasks("letters"), [], []
    sweep, forward = head._sweep, transformers.LlamaModel.forward
    monkeypatch.setattr(
        head, "_sweep", lambda logits, *more: widths.append(logits.states.shape) or sweep(logits, *more)
    )

    def counted(self, input_ids=None, **others):
        rows.append(len(input_ids))
        return forward(self, input_ids=input_ids, **others)

    monkeypatch.setattr(transformers.LlamaModel, "forward", counted)
    assert recipe(f"{ONLY} --eval.tasks {tasks}") == 0
    assert rows[-1] == 7 and widths[-1] == (7 * 3 * 2, 32)  # Hidden states, for a space and a letter of each choice.


@pytest.mark.parametrize(
    "flags",
    [
        "--lora.rank 4",
        pytest.param("--lora.rank 4 --model.quantize nf4", marks=pytest.mark.soak),
        pytest.param("--lora.rank 4 --lora.targets q_proj,lm_head", marks=pytest.mark.soak),
        pytest.param("--activation_checkpointing true", marks=pytest.mark.soak),
    ],
)
def test_a_fine_tuned_model_scores_as_its_export(recipe, flags):
    base(hidden_size=64)
    tasks = write_tasks("pick", "write")
    write_lines("chats.jsonl", [{"prompt": "a" * length, "completion": "b"} for length in range(1, 9)])
    flags += f" --model.name base --data.train chats.jsonl --max_steps 2 --optim.lr 0.02 {QUICK} --eval.at_start"
    assert recipe(f"{flags} --eval.tasks {tasks} --output_dir run", "finetune") == 0
    first, *_, last = records("run")
    assert first["eval/pick/surprise"] != pytest.approx(last["eval/pick/surprise"], rel=1e-3)
    assert_same_scores(last, harness_scores("run/model", tasks))


@pytest.mark.soak
def test_a_student_is_scored_and_not_its_teacher(recipe):
    base()
    tasks = write_tasks("pick")
    flags = f"--teacher.name base --student.layers 1 --data.train prose.txt --data.seq_len 32 --max_steps 1 {QUICK}"
    assert recipe(f"{flags} --eval.tasks {tasks} --output_dir run", "distill") == 0
    assert_same_scores(records("run")[-1], harness_scores("run/model", tasks))


@pytest.mark.soak
def test_a_model_trained_on_preferences_scores_as_its_export(recipe):
    base()
    tasks = write_tasks("pick", "write")
    write_lines("pairs.jsonl", [{"prompt": "a" * length, "chosen": "b", "rejected": "c"} for length in range(1, 9)])
    flags = f"--model.name base --data.train pairs.jsonl --max_steps 2 --optim.lr 0.02 --lora.rank 4 {QUICK}"
    assert recipe(f"{flags} --eval.tasks {tasks} --output_dir run", "dpo") == 0
    assert_same_scores(records("run")[-1], harness_scores("run/model", tasks))


def test_the_manuals_task_runs(recipe):
    save_model("base")
    Path("reviews.yaml").write_text(
        re.search(r"```yaml\n(.*?)```", (ROOT / "docs/guides/benchmarks.md").read_text(), re.S)[1]
    )
    write_lines("reviews.jsonl", [{"sentence": "Fine.", "label": label} for label in (0, 1)])
    assert recipe(f"{ONLY} --eval.tasks reviews.yaml --output_dir run") == 0
    assert records("run")[0]["eval/reviews/acc"] == 0.5


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "mixtral", "bloom", "mamba", "phi"])
def test_other_families_score_as_in_the_harness(recipe, kind):
    sizes = {"intermediate_size": 64, "num_key_value_heads": 2, "pad_token_id": None, "bos_token_id": None}
    base(kind, **sizes | FAMILIES.get(kind, {}))
    tasks = write_tasks()
    assert recipe(f"{ONLY} --eval.tasks {tasks} --output_dir run") == 0
    assert_same_scores(records("run")[-1], harness_scores("base", tasks))


@pytest.mark.soak
def test_the_lm_eval_command_prints_the_same(recipe):
    base()
    tasks = write_tasks()
    assert recipe(f"{RUN} --max_steps 3 --optim.lr 0.01 --eval.tasks {tasks} --output_dir run") == 0
    options = "--model hf --model_args pretrained=run/model --device cpu --output_path found"
    finish(start(BIN / "lm_eval", *options.split(), "--tasks", tasks, LMEVAL_DISABLE_MULTIPROC="1"))
    (path,) = Path("found").rglob("results_*.json")
    assert_same_scores(records("run")[-1], keyed(json.loads(path.read_text())["results"]))


@pytest.mark.soak
def test_built_in_tasks_are_found_by_name(recipe, monkeypatch, capsys):
    """With local rows in the place of the Hub's."""
    import datasets

    save_model("base", noise=0.3, max_position_embeddings=2048)
    choices = {"text": ["sun", "moon", "mud"], "label": ["A", "B", "C"]}
    rows = datasets.Dataset.from_list(
        [{"question": f"Is it {n}?", "choices": choices, "answerKey": "ABC"[n % 3]} for n in range(9)]
    )
    assert recipe(f"{ONLY} --eval.tasks arc_easi") == 2 and "Did you mean arc_easy?" in capsys.readouterr().err
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: dict.fromkeys(("train", "validation", "test"), rows))
    assert recipe(f"{ONLY} --eval.tasks ai2_arc --eval.num_fewshot 2 --output_dir run") == 0
    folder = Path(pytest.importorskip("lm_eval.tasks").__file__).parent / "arc"
    expected = harness_scores("base", "arc_easy,arc_challenge", include_path=folder, num_fewshot=2, limit=7)
    assert_same_scores(records("run")[-1], expected)
