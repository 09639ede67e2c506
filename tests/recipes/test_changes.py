"""What a changed command does to a run that is already there."""

import time
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import TINY, prose, records, rows, trainer
from toolkit import UsageError, record
from toolkit.data import Corpus

TEXT = f"{TINY} --data.train prose.txt"


@pytest.mark.parametrize("how", ["--checkpoint.restart_data", "--checkpoint.weights_only", "--eval.only"])
def test_weights_keep_their_tokenizer_and_refuse_another(recipe, capsys, how):
    Path("other.txt").write_text(prose(3000).upper())
    flags = f"{TEXT} --model.tokenizer bpe --model.overrides.vocab_size 270 --max_steps 2"
    assert recipe(f"{flags} --output_dir run --checkpoint.every 1") == 0
    assert recipe(f"{flags} --data.train other.txt --output_dir other") == 0
    flags += f" --data.train other.txt --checkpoint.resume run/checkpoints/step-00000001 {how} --output_dir branch"
    assert recipe(f"{flags} --model.tokenizer other/model") == 2 and "tokenizer was" in capsys.readouterr().err
    assert recipe(flags) == 0
    if how != "--eval.only":
        vocabularies = [AutoTokenizer.from_pretrained(f"{run}/model").get_vocab() for run in ("run", "branch", "other")]
        assert vocabularies[0] == vocabularies[1] != vocabularies[2]


def test_classes_keep_their_order(recipe, capsys):
    save_model("base", "bert", "")
    write_lines("rows.jsonl", [{"text": "a" * n, "label": "xy"[n % 2]} for n in range(1, 21)])
    flags = f"--model.name base --data.train rows.jsonl --max_steps 1 --output_dir run {QUICK}"
    assert recipe(flags, "classify") == 0
    assert recipe(f"{flags} --data.labels y,x --eval.only", "classify") == 2
    assert "order of classes was" in capsys.readouterr().err


def test_adapters_keep_their_base_and_a_finished_run_exports_the_other_form(recipe, capsys):
    save_model("base"), save_model("other", seed=1)
    write_lines("rows.jsonl", [{"prompt": "a" * n, "completion": "b"} for n in range(1, 21)])
    flags = f"--model.name base --data.train rows.jsonl --max_steps 1 --lora.rank 2 --output_dir run {QUICK}"
    for form, file in (("merged", "model.safetensors"), ("adapter", "adapter_model.safetensors")):
        assert recipe(f"{flags} --lora.export {form}", "finetune") == 0
        assert [path.name for path in Path("run/model").glob("*.safetensors")] == [file]
    assert recipe(f"{flags} --model.name other --eval.only", "finetune") == 2
    assert "LoRA base was" in capsys.readouterr().err
    assert recipe(f"{flags} --lora.rank 0 --lora.alpha 8", "finetune") == 2


def test_the_order_of_flags_does_not_choose_the_folder(recipe):
    first, second = "--optim.args.eps 1e-6", "--optim.args.amsgrad true"
    assert recipe(f"{TEXT} --max_steps 1 {first} {second}") == recipe(f"{TEXT} --max_steps 1 {second} {first}") == 0
    assert len(list(Path("runs").iterdir())) == 1


def test_another_experiment_is_refused_the_same_upload(recipe, capsys, tmp_path):
    flags = f"{TEXT} --max_steps 2 --checkpoint.upload file://{tmp_path}/far"
    assert recipe(f"{flags} --stop_after 1") == 0
    assert recipe(f"{flags} --optim.lr 0.1") == 2 and "another --checkpoint.upload" in capsys.readouterr().err


def test_what_no_longer_holds_is_said(recipe, said):
    flags = f"{TEXT} --output_dir run --checkpoint.best loss"
    assert recipe(f"{flags} --max_steps 1") == recipe(f"{flags} --max_steps 1 --data.test prose.txt") == 0
    assert "test at step 1: loss" in said() and "scored again" not in said()
    assert recipe(f"{flags} --max_steps 1000 --stop_after 1 --eval.max_rows 2") == 0
    assert "The warm-up stays at 0 updates" in said() and "of step 1, were scored again" in said()


def test_the_time_limit_counts_preparation(recipe, monkeypatch):
    prepare = Corpus.prepare
    monkeypatch.setattr(Corpus, "prepare", lambda *given: time.sleep(1.3) or prepare(*given))
    assert recipe(f"{TEXT} --time_limit 0.02 --output_dir run") == 0
    assert records("run")[-1]["step"] == 1


def test_what_would_be_silently_wrong_in_python_is_refused():
    with pytest.raises(UsageError, match="would overwrite"):
        trainer({}, task=lambda model, batch: record("loss", 1.0)).fit()
    with pytest.raises(UsageError, match="needs --output_dir"):
        trainer({"checkpoint.best": "loss"}, evals=rows(3))
