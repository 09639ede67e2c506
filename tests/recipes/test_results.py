"""A run's result is the right weights, is scored as such, and is never lost. Nor is anything of the user's."""

import json
import math
import shutil
from pathlib import Path

import pytest
import schedulefree
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.core.test_guard import poisoned, run
from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import (
    TINY,
    Tagging,
    contents,
    final_weights,
    flat,
    network,
    prose,
    records,
    rows,
    saved_steps,
    trainer,
)
from toolkit import TrainingError, UsageError
from toolkit.checkpoint.store import Manifest
from toolkit.cli import main as toolkit
from toolkit.metrics import Metric

TEXT = f"{TINY} --data.train prose.txt --sample.tokens 0"
BEST = f"{TEXT} --data.validation odd.txt --eval.every 1 --checkpoint.best loss --checkpoint.keep 1 --output_dir run"
LORA = f"--model.name base --data.train pairs.jsonl --lora.rank 2 --optim.lr 0.05 --max_steps 3 {QUICK}"


@pytest.fixture
def files(recipe):
    # A new model with a tied head expects each token again. Training unlearns that, so the first step is the best.
    Path("odd.txt").write_text("Z" * 200)
    write_lines("pairs.jsonl", [{"prompt": "a" * n, "completion": "b"} for n in range(1, 21)])


def score(recipe, model, data="odd.txt"):
    assert recipe(f"--model.name {model} --data.test {data} --data.seq_len 32 --eval.only --output_dir score") == 0
    return records("score")[0]["eval/test/loss"]


@pytest.mark.parametrize("change", ["", "--eval.max_rows 1", "--data.test odd.txt"])
def test_a_finished_run_keeps_its_export_and_scores_it_again(recipe, files, capsys, change):
    assert recipe(f"{BEST} --max_steps 6") == 0
    exported, logged = contents("run/model"), records("run")
    Path("odd.txt").write_text("Z" * 204)
    capsys.readouterr()
    assert recipe(f"{BEST} --max_steps 6 {change}") == 0
    output = capsys.readouterr().out
    assert contents("run/model") == exported and saved_steps("run") == [1, 6]
    assert all(old.items() <= new.items() for old, new in zip(logged, records("run"), strict=True))
    assert "validation at step 1: " in output and "at step 6: " not in output
    assert "max_rows" in change or f"at step 1: loss {score(recipe, 'run/model'):.4f}" in output


def test_an_earlier_best_is_scored_again_before_it_can_lose(recipe, files):
    assert recipe(f"{BEST} --max_steps 8 --stop_after 4") == 0
    shutil.copytree("run", "stopped")
    for text, best in (("Q" * 280, 1), (prose(200, 5), 8)):
        Path("odd.txt").write_text(text)
        shutil.rmtree("run"), shutil.copytree("stopped", "run")
        assert recipe(f"{BEST} --max_steps 8") == 0 and saved_steps("run") == sorted({best, 8})


def test_other_metrics_leave_a_summarisers_export(recipe, files):
    save_model("base", "t5", "Seq2SeqLM")
    flags = f"--model.name base --data.train pairs.jsonl --data.target_len 4 --max_steps 2 --eval.every 1 {QUICK}"
    assert recipe(flags, "seq2seq") == 0
    (folder,) = Path("runs").iterdir()
    before = contents(folder / "model")
    assert recipe(f"{flags} --eval.metrics exact_match --generate.beams 2", "seq2seq") == 0
    assert list(Path("runs").iterdir()) == [folder] and contents(folder / "model") == before


def test_a_tie_goes_by_the_loss(tmp_path):
    class Flat(Metric):
        def measure(self, outputs):
            return {"count": 1}

        def compute(self, totals):
            return {"rouge": 0.0}

    settings = {"max_steps": 9, "eval.every": 1, "checkpoint.best": "rouge", "optim.lr": 0.1, "output_dir": tmp_path}
    (ours := trainer(settings, evals=rows(9), metrics=[Flat()])).fit()
    assert ours.export_step == min(records(tmp_path), key=lambda each: each["eval/validation/loss"])["step"] > 1


@pytest.mark.parametrize("gone", [False, True])
def test_scoring_a_finished_run_scores_its_export(recipe, files, capsys, gone):
    assert recipe(f"{BEST} --max_steps 6 --model.tokenizer bpe --model.overrides.vocab_size 280") == 0
    if gone:
        shutil.rmtree("run/checkpoints")
    before, _ = contents("run"), capsys.readouterr()
    assert recipe("--eval.only --output_dir run") == 0 and contents("run") == before
    assert f"validation at step 1: loss {records('run')[0]['eval/validation/loss']:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize("form", ["merged", "adapter"])
def test_an_adapters_export_is_scored_without_checkpoints(recipe, files, capsys, form):
    save_model("base")
    assert recipe(f"{LORA} --lora.export {form} --output_dir run", "finetune") == 0
    shutil.rmtree("run/checkpoints"), capsys.readouterr()
    assert recipe("--eval.only --output_dir run", "finetune") == 0
    assert f"at step 3: loss {records('run')[-1]['eval/validation/loss']:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize("first", [121, 127, 129])
def test_a_run_whose_last_steps_all_fail_has_failed(tmp_path, first):
    patience = {"guard.patience": 10}
    with pytest.raises(TrainingError, match=f"--skip_batches {first}-130"):
        run(tmp_path, poisoned(first, 130, math.nan), **patience)
    assert saved_steps(tmp_path)[-1] == 120
    assert run(tmp_path, poisoned(first, 130, math.nan), skip_batches=f"{first}-130", **patience).finished
    assert run(None, poisoned(130, 130, math.nan)).metrics["train/skipped"] == 1


@pytest.mark.parametrize("length", [{"epochs": 2}, {"max_steps": 9}])
def test_data_that_runs_out_early_fails_the_run(length):
    with pytest.raises(TrainingError, match="ran out at step 6"):
        trainer(length, data=iter(rows())).fit()
    assert trainer({**length, "epochs": 1}, data=iter(rows())).fit()["step"] == 6


def test_a_step_that_is_trained_again_is_exported_again(recipe):
    assert recipe(f"{TEXT} --max_steps 2 --checkpoint.every 1 --output_dir run") == 0
    first = Path("run/model/model.safetensors").read_bytes()
    shutil.rmtree("run/checkpoints/step-00000002")
    assert recipe("--optim.lr 0.1 --output_dir run") == 0
    assert first == Path("run/exports/step-00000002/model.safetensors").read_bytes()
    assert first != Path("run/model/model.safetensors").read_bytes()


def test_an_export_keeps_the_users_files_and_the_earlier_model(recipe):
    assert recipe(f"{TEXT} --max_steps 1 --checkpoint.keep 1 --output_dir run") == 0
    first = Path("run/model/model.safetensors").read_bytes()
    Path("run/model/.git").mkdir(), Path("run/model").chmod(0o750)
    for name in (mine := ("README.md", "model.gguf", ".git/HEAD")):
        Path("run/model", name).write_text(name)
    assert recipe("--max_steps 2 --output_dir run") == 0
    assert [Path("run/model", name).read_text() for name in mine] == list(mine)
    assert Path("run/model").stat().st_mode & 0o777 == 0o750
    assert Path("run/exports/step-00000001/model.safetensors").read_bytes() == first
    assert Path("run/model/model.safetensors").read_bytes() != first
    transformers.AutoTokenizer.from_pretrained("run/exports/step-00000001")


@pytest.mark.parametrize("part", ["lm_head.weight", "model.norm.weight", "config"])
def test_a_changed_base_is_refused_everywhere(recipe, files, capsys, part):
    save_model("base", tie_word_embeddings=False)
    assert recipe(f"{LORA} --lora.export adapter --output_dir run", "finetune") == 0
    assert recipe(f"{LORA} --output_dir merged --stop_after 1", "finetune") == 0
    toolkit(["generate", "run", "--tokens", "2"])
    if part == "config":
        Path("base/config.json").write_text(Path("base/config.json").read_text().replace("10000.0", "10.0"))
    else:
        weights = load_file("base/model.safetensors")
        weights[part].view(-1)[7] += 1
        save_file(weights, "base/model.safetensors", {"format": "pt"})
        with pytest.raises(SystemExit, match="2"):
            toolkit(["export", "merged/checkpoints/step-00000001", "exported"])
    assert recipe("--output_dir merged", "finetune") == recipe("--output_dir run --eval.only", "finetune") == 2
    with pytest.raises(SystemExit, match="2"):
        toolkit(["generate", "run", "--tokens", "2"])
    assert "no longer the model" in capsys.readouterr().err


def test_a_config_of_the_users_is_never_overwritten(recipe, tmp_path, capsys):
    Path("far").mkdir(), Path("far/config.yaml").write_text("mine: 1")
    assert recipe(f"{TEXT} --max_steps 1 --checkpoint.upload {tmp_path}/far") == 2 and not Path("runs").exists()
    assert recipe(f"{TEXT} --max_steps 1 --output_dir .") == 0
    Path("config.yaml").write_text("max_steps: 2")
    assert recipe("--config config.yaml --output_dir .") == 2 and "already holds config.yaml" in capsys.readouterr().err
    assert (Path("far/config.yaml").read_text(), Path("config.yaml").read_text()) == ("mine: 1", "max_steps: 2")


@pytest.mark.parametrize("more", ["--checkpoint.upload backup", "--output_dir . --data.cache_dir cache"])
def test_a_run_does_not_read_its_own_files_as_data(recipe, more):
    save_model("base")
    for _ in range(3):
        assert recipe(f"{TEXT} --data.train . --max_steps 2 --stop_after 1 {more}") == 0
    assert saved_steps("." if "output_dir" in more else next(Path("runs").iterdir()))[-1] == 2


def test_a_models_folder_is_no_place_for_its_run(recipe, capsys):
    save_model("base")
    before = contents("base")
    assert recipe("--model.name base --data.train prose.txt --output_dir base") == 2 and contents("base") == before
    assert "a model's config.json" in capsys.readouterr().err


@pytest.mark.parametrize("where", ["run", "far"])
@pytest.mark.parametrize("absolute", [False, True])
def test_a_manifest_names_nothing_outside_its_checkpoint(tmp_path, where, absolute):
    settings = {"max_steps": 9, "checkpoint": {"every": 1, "keep": 2, "upload": tmp_path / "far"}}
    trainer({**settings, "stop_after": 3, "output_dir": tmp_path / "run"}).fit()
    (mine := tmp_path / "mine").write_text("mine")
    path = tmp_path / where / "checkpoints/step-00000002/manifest.json"
    known = json.loads(path.read_text())["files"]
    path.write_text(Manifest(2, files={**known, str(mine) if absolute else "../../../mine": {"size": 4}}).to_json())
    assert trainer({"output_dir": tmp_path / "run"}).fit()["step"] == 9 and mine.read_text() == "mine"


@pytest.mark.parametrize("other", [{"optim.lr": 0.5}, {}])
def test_a_refused_upload_leaves_nothing_to_resume(tmp_path, other):
    def launch(name, upload, settings, data):
        given = {"max_steps": 4, "output_dir": tmp_path / name, "checkpoint.upload": tmp_path / upload, **settings}
        return trainer(given, data=data).fit()

    launch("one", "far", {"stop_after": 2}, rows())
    with pytest.raises(UsageError, match="another run" if other else "other data"):
        launch("two", "far", other, rows(30))
    assert not (tmp_path / "two").exists()
    launch("two", "own", other, rows(30))
    with pytest.raises(UsageError, match="another run"):
        launch("two", "far", {**other, "max_steps": 6}, rows(30))
    assert records(tmp_path / "two")[0]["step"] == 1 and saved_steps(tmp_path / "far")[-1] == 2


def test_a_copy_of_a_run_leaves_the_originals_upload_alone(tmp_path):
    far = {"checkpoint.upload": tmp_path / "far"}
    trainer({"max_steps": 2, "output_dir": tmp_path / "a", **far}).fit()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    before = contents(tmp_path / "far")
    trainer({"max_steps": 4, "output_dir": tmp_path / "b"}).fit()
    assert contents(tmp_path / "far") == before
    trainer({"max_steps": 6, "output_dir": tmp_path / "b", **far}).fit()
    before = contents(tmp_path / "a")
    with pytest.raises(UsageError, match="a copy of this one"):
        trainer({"output_dir": tmp_path / "a"}).fit()
    assert contents(tmp_path / "a") == before


def test_the_same_relative_folder_elsewhere_is_not_the_same_run(tmp_path, monkeypatch):
    def launch(place, settings):
        (tmp_path / place).mkdir(exist_ok=True), monkeypatch.chdir(tmp_path / place)
        return trainer({"output_dir": "out", "checkpoint.upload": tmp_path / "far", **settings}).fit()

    launch("one", {"max_steps": 4, "stop_after": 2})
    with pytest.raises(UsageError, match="optim.lr was None, is 0.5"):
        launch("two", {"optim.lr": 0.5})
    assert launch("two", {})["step"] == 4


@pytest.mark.parametrize("gone", [False, True])
def test_scoring_a_run_takes_all_of_the_named_rows_and_keeps_their_meaning(recipe, capsys, gone):
    save_model("base", "bert", "")
    rows = [{"text": f"row {n}", "label": "xy"[n % 2]} for n in range(60)]
    write_lines("rows.jsonl", rows[:40]), write_lines("test.jsonl", rows[30:])
    flags = f"--model.name base --data.train rows.jsonl --eval.max_rows 1 --checkpoint.best loss {QUICK}"
    assert recipe(f"{flags} --output_dir run", "classify") == 0
    assert recipe("--output_dir run --checkpoint.best accuracy", "classify") == 2
    if gone:
        shutil.rmtree("run/checkpoints")
    assert recipe("--eval.only --output_dir run --data.holdout 0.5", "classify") == 0
    assert "validation  2 examples" in capsys.readouterr().out
    Path("rows.jsonl").unlink()
    assert recipe(scoring := "--eval.only --output_dir run --data.test test.jsonl", "classify") == 0
    output = capsys.readouterr().out
    assert "30 examples" in output and "of them trained on" in output and "at most" not in output
    assert recipe(f"{scoring} --data.labels y,x", "classify") == 2 and "classes" in capsys.readouterr().err


def test_the_scores_of_a_finished_run_are_not_started_over(tmp_path):
    trainer({"output_dir": tmp_path}).fit()
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UsageError, match="scores of a finished run"):
        trainer({"output_dir": tmp_path}).fit()


def test_an_optimizer_with_modes_is_scored_and_saved_in_evaluation_mode(tmp_path):
    model, data, task = network(), [{**row, "y": row["y"].clamp(min=0)} for row in rows(4)], Tagging()
    batch = torch.utils.data.default_collate(data)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05)
    optimizer.train()
    for _ in range(9):
        optimizer.zero_grad()
        task.loss(model, batch)[0].backward()
        optimizer.step()
    optimizer.eval()

    settings = {"max_steps": 9, "optim": {"name": "schedulefree.AdamWScheduleFree", "lr": 0.05, "max_grad_norm": 0}}
    (whole := trainer({**settings, "output_dir": tmp_path / "whole"}, data=data, evals=data)).fit()
    torch.testing.assert_close(flat(whole.model), flat(model))
    assert whole.metrics["eval/validation/loss"] == pytest.approx(task.loss(model, batch)[0].item(), rel=1e-5)
    saved = torch.cat([value.flatten() for _, value in sorted(whole.model.state_dict().items())])
    assert final_weights(tmp_path / "whole").equal(saved)
    for _ in range(3):
        more = {"stop_after": 3, "eval.every": 2, "checkpoint.every": 4, "output_dir": tmp_path / "parts"}
        trainer({**settings, **more}, data=data, evals=data).fit()
    assert final_weights(tmp_path / "parts").equal(saved)
