"""The model card, as the Hub's own parser and a Markdown renderer read it."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt

from tests.exports.support import answer_loss, load, prepare
from tests.recipes.support import QUICK, save_model, tokenizer, write_lines
from tests.support import TINY, records
from toolkit.cli import main as toolkit

ROWS = [{"prompt": "a" * length, "completion": "b"} for length in range(1, 5)]
SHORT = f"--batch_size 2 --max_steps 1 {QUICK}"


def card(folder="run/model"):
    return ModelCard.load(Path(folder, "README.md"))


def scores(folder="run/model"):
    return {(each.dataset_name, each.metric_type): each.metric_value for each in card(folder).data.eval_results or ()}


def test_the_scores_are_those_of_the_exported_weights(recipe):
    """The run learns answers that the validation set lacks, so an early step is its best."""
    prepare()
    write_lines("other.jsonl", ROWS)
    shutil.copy("chats.jsonl", "test.jsonl")
    flags = f"--model.name base --data.train other.jsonl --data.validation chats.jsonl {SHORT} --max_steps 3"
    flags += (
        " --optim.lr 0.05 --eval.every 1 --checkpoint.best eval/validation/loss --checkpoint.every 1 --output_dir run"
    )
    assert recipe(f"{flags} --data.test test.jsonl", "finetune") == 0
    best = records("run")[-1]["export_step"]
    assert best < 3
    loss = answer_loss(load("run/model"), "run/model")
    assert [scores()[name, "loss"] for name in ("validation", "test")] == pytest.approx([loss] * 2, rel=1e-4)
    assert "- Test: `test.jsonl`" in card().text and "checkpoint.best: eval/validation/loss" in card().text

    toolkit(["export", "run/checkpoints/step-00000003", "last"])
    last = answer_loss(load("last"), "last")
    assert scores("last")["validation", "loss"] == pytest.approx(last, rel=1e-4) != loss
    assert ("test", "loss") not in scores("last")

    # A set that is added now is scored with the last weights, and the earlier one keeps the best's score.
    both = ["--data.test", "{test: test.jsonl, more: other.jsonl}", "--checkpoint.export", "last"]
    assert recipe(["--output_dir", "run", *both], "finetune") == 0
    toolkit(["export", f"run/checkpoints/step-{best:08d}", "best"])
    assert ("test.more", "loss") not in scores("best") and ("test", "loss") not in scores()

    # Beside another run's log, a checkpoint has no scores.
    assert recipe(f"{flags} --seed 1 --output_dir other", "finetune") == 0
    shutil.copytree("run/checkpoints/step-00000003", "other/checkpoints/copied")
    toolkit(["export", "other/checkpoints/copied", "copied", "--export.dtype", "bf16"])
    assert not scores("copied") and "None were recorded" in card("copied").text and "in bf16" in card("copied").text


def test_counts_of_answers_are_no_scores(recipe):
    save_model("base")
    write_lines("rows.jsonl", ROWS)
    flags = "--eval.metrics exact_match --generate.max_new_tokens 1 --generate.answer_pattern b"
    flags += " --model.name base --data.train rows.jsonl --data.test rows.jsonl --data.holdout 0"
    assert recipe(f"{flags} {SHORT} --output_dir run", "finetune") == 0
    cut = records("run")[-1]["eval/test/answers_cut"]
    assert {metric for _, metric in scores()} == {"loss", "perplexity", "accuracy", "exact_match"}
    assert cut and f"- Answers cut in `test`: {cut}\n" in card().text and "References" not in card().text


def save_two_berts(folder):
    save_model(folder / "half", "bert", "")
    model = transformers.EncoderDecoderModel.from_encoder_decoder_pretrained(folder / "half", folder / "half")
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def save_with_vocabulary_files(folder):
    save_model(folder)
    tokenizer().backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    places = {"name_or_path": folder, "vocab_file": folder / "vocab.json", "special_tokens_map_file": folder / "s.json"}
    config = {"tokenizer_class": "GPT2Tokenizer", **places}  # As older versions wrote it.
    (folder / "tokenizer_config.json").write_text(json.dumps(config, default=str))


PAIRS = [{"prompt": row["prompt"], "chosen": "b", "rejected": "c"} for row in ROWS]
LABELLED = [{"text": row["prompt"], "label": "xy"[index % 2]} for index, row in enumerate(ROWS)]
TEXTS = [{"text": row["prompt"] * 40} for row in ROWS]
CASES = {
    "merged": ("finetune", save_model, ROWS, "--model.name {0}/base --lora.rank 2 --data.chat_template {0}/t.jinja"),
    "adapter": ("dpo", save_model, PAIRS, "--model.name {0}/base --lora.rank 2 --lora.export adapter --dpo.beta 0.3"),
    "student": ("distill", save_model, ROWS, "--teacher.name {0}/base --student.layers 1"),
    "files": ("pretrain", save_with_vocabulary_files, TEXTS, "--model.name {0}/base --data.seq_len 8"),
    "new": ("pretrain", save_model, TEXTS, f"{TINY} --model.tokenizer {{0}}/base --data.train {{0}}/rows.jsonl"),
    "parts": ("seq2seq", save_two_berts, ROWS, "--model.name {0}/base --data.target_len 4"),
    "classes": ("classify", lambda at: save_model(at, "bert", ""), LABELLED, "--model.name {0}/base"),
}


@pytest.mark.parametrize("case", CASES)
def test_no_file_tells_where_anything_was(recipe, said, tmp_path, case):
    name, save, rows, flags = CASES[case]
    private = tmp_path / "clients/acme"
    save(private / "base")
    write_lines(private / "rows.jsonl", rows)
    (private / "t.jinja").write_text(tokenizer().chat_template)
    flags += " --data.train {0}/rows.jsonl --data.validation clients/acme/rows.jsonl --data.cache_dir {0}/tokens"
    assert recipe(f"{flags.format(private)} {SHORT} --output_dir {private}/run", name) == 0

    export = private / "run/model"
    telling = [path.name for path in export.iterdir() if b"acme" in path.read_bytes()]
    assert telling == (["adapter_config.json"] if case == "adapter" else [])
    assert ("Change it before sharing" in said()) == (case == "adapter")
    found = card(export)
    assert scores(export)["validation", "loss"] == pytest.approx(
        records(export.parent)[-1]["eval/validation/loss"], 1e-5
    )
    assert "- Training: `rows.jsonl`" in found.text and f"`{name}.py`" in found.text and "batch_size: 2" in found.text
    expected = {
        "merged": "with its LoRA adapter merged in",
        "adapter": "dpo.beta: 0.3",
        "student": "- Base: `base`\n- Teacher: `base`",
        "new": "trained from scratch",
    }
    assert expected.get(case, "- Base: `base`") in found.text and found.data.base_model is None
    assert found.data.library_name == ("peft" if case == "adapter" else "transformers")
    assert found.data.pipeline_tag == {"parts": None, "classes": "text-classification"}.get(case, "text-generation")


def test_only_the_hubs_names_are_whole_and_they_outlast_a_stage(recipe, tmp_path, monkeypatch):
    commit, cache = "a" * 40, tmp_path / "hub/models--maker--tiny"
    save_model(cache / "snapshots" / commit)
    (cache / "refs").mkdir(), (cache / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    Path("acme/chats").mkdir(parents=True)
    write_lines("acme/chats/a.jsonl", ROWS)
    flags = f"--data.train acme/chats --data.holdout 0 {SHORT}"
    assert (
        recipe(f"--model.name maker/tiny {flags} --lora.rank 2 --lora.export adapter --output_dir sft", "finetune") == 0
    )
    assert recipe(f"--model.name sft/model {flags} --output_dir run", "finetune") == 0
    first, second = card("sft/model"), card()
    assert (first.data.base_model, first.data.base_model_relation) == ("maker/tiny", "adapter") and commit in first.text
    assert (second.data.base_model, second.data.base_model_relation) == ("maker/tiny", "finetune")
    assert "- Base: `sft`, made from `maker/tiny`" in second.text and "acme" not in first.content + second.content


def test_text_stays_text_and_secrets_stay_out(recipe):
    markup = "`<img src=x>[a](b)|*c*"
    save_model(markup, template="{{ api_key }}{{ notes }}" + tokenizer().chat_template)
    column = "\n```\n---\n# <b>Hello\n"
    rows = [{column: row["prompt"], "completion": "b"} for row in ROWS]
    write_lines(f"{markup}.jsonl", rows)
    own = Path(__file__).parents[2].joinpath("recipes/finetune.py").read_text()
    Path("mine.py").write_text(
        own.replace("    model: ModelConfig", '    login: str = "hunter2"\n    model: ModelConfig')
    )
    flags = ["--model.name", markup, "--data.train", f"{markup}.jsonl", "--data.prompt_column", column]
    flags += ["--data.template_args.api_key", "hunter3", "--data.template_args.notes", "see /home/hunter4"]
    flags += f"--data.validation {Path('t.jsonl')} {SHORT} --output_dir run".split()
    write_lines("t.jsonl", rows)
    assert recipe(flags, "mine", ".") == 0
    found = card()
    page = MarkdownIt("commonmark").enable("table").render(found.text)
    assert not [path.name for path in Path("run/model").iterdir() if b"hunter" in path.read_bytes()]
    assert "login: (not shown)" in found.text
    assert not any(tag in page for tag in ("<img", "<a ", "<em>", "<b>", "<hr")) and page.count("<h1>") == 1
    assert page.count("`&lt;img src=x&gt;[a](b)|*c*") == 3 and "&lt;b&gt;Hello" in page


def test_the_owners_additions_outlast_the_next_export(recipe):
    assert recipe(f"{TINY} --data.train prose.txt --max_steps 1 --output_dir run") == 0
    edited, before = card(), scores()
    edited.data.license, edited.data.tags = "mit", ["mine"]
    Path("run/model/README.md").write_text(f"{edited}\n## Uses\n\nPoems.\n")
    assert recipe("--max_steps 2 --output_dir run") == 0
    found = card()
    assert found.data.license == "mit" and found.data.tags == ["mine", "accelerate-toolkit"]
    assert found.text.endswith("## Uses\n\nPoems.\n") and found.text.count("## Scores") == 1
    assert scores() != before == scores("run/exports/step-00000001")

    Path("run/model/README.md").write_text("# Mine")
    assert recipe("--max_steps 3 --output_dir run") == 0
    assert Path("run/model/README.md").read_text() == "# Mine"
    assert "of step 3" in Path("run/model/MODEL_CARD.md").read_text()
