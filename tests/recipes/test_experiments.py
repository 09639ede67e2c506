"""A run is one experiment."""

import random
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import ROOT, TINY, contents, final_weights, flat, records, rows, saved_steps, trainer
from toolkit import RecipeConfig, UsageError
from toolkit.tasks import TeacherCache

TEXT = f"{TINY} --data.train prose.txt --sample.tokens 0"
OWN = """
import torch
from tests.support import Tagging, rows
from toolkit import RecipeConfig, Trainer, launch

def main(config):
    from helper_of_own import SCALE
    config.optim.lr *= SCALE
    Trainer(torch.nn.Linear(6, 4), Tagging(), rows(), config).fit()

launch(main, RecipeConfig, {"max_steps": 4, "optim": {"lr": 0.01}, "log": {"every": 1, "tensorboard": False}})
"""


def runs():
    return set(Path("runs").iterdir())


@pytest.fixture
def own(recipe, monkeypatch, tmp_path):
    """A recipe of the user's, with a model and a module of its own."""
    Path("own.py").write_text(OWN), Path("helper_of_own.py").write_text("SCALE = 2")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "helper_of_own", raising=False)
    return lambda flags="": recipe(flags, "own", tmp_path)


def test_each_length_is_a_run_of_its_own(own):
    for flags in ("--epochs 3 --max_steps 99", "", "--max_steps 2", "--max_steps 4 --log.every 2", "--max_steps 2"):
        assert own(flags) == 0
    assert sorted(records(run)[-1]["step"] for run in runs()) == [2, 4, 9]


def test_edited_code_is_another_experiment_and_a_comment_is_not(own, said):
    assert own("--stop_after 1") == 0
    (first,) = runs()
    Path("own.py").write_text('"""Mine."""\n# A note.\n' + OWN.replace("rows(), config", "rows(),  config"))
    assert own("--stop_after 1") == 0 and runs() == {first} and saved_steps(first)[-1] == 2
    Path("helper_of_own.py").write_text("SCALE = 1 + 1")
    assert own() == 0 and len(runs()) == 2
    assert f"helper_of_own.py was edited. To carry that on instead, add --output_dir {first}." in said()
    Path("own.py").write_text(OWN.replace("Linear(6, 4)", "Linear(6, 4, True)"))
    assert own() == 0 and len(runs()) == 3
    assert own(f"--output_dir {first}") == 0 and "was edited. It applies from step 3" in said()
    assert [path.read_text().count("True") for path in sorted(first.glob("launches/*/own.py"))] == [0, 0, 1]


def test_no_text_of_a_module_is_stored(own):
    Path("helper_of_own.py").write_text("SCALE, TOKEN = 2, 'hf_secret'")
    assert own("--output_dir run") == 0
    assert not [path for path, (content, _) in contents("run").items() if b"hf_secret" in content]


def test_the_seed_reaches_a_model_of_ones_own(own):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        assert own(f"--seed {seed} --optim.lr 0 --output_dir {name}") == 0
    assert final_weights("a").equal(final_weights("b")) and not final_weights("a").equal(final_weights("c"))


def test_what_a_recipe_scales_is_scaled_once_at_a_resume(own):
    assert own("--optim.lr 0.1 --stop_after 2 --output_dir run") == own("--output_dir run") == 0
    assert [each["train/lr"] for each in records("run")] == [0.2] * 4


def test_the_folder_alone_carries_a_run_on(recipe):
    flags = f"{TEXT} --max_steps 9 --optim.args.eps 0.01 --optim.args.betas [0.5,0.6] --checkpoint.every 1"
    assert recipe(f"{flags} --output_dir whole") == 0
    assert recipe(f"{flags} --checkpoint.keep 0 --stop_after 6 --output_dir run") == 0
    assert recipe("--output_dir run --optim.args.eps 0.01") == 0
    assert final_weights("run").equal(final_weights("whole")) and saved_steps("run")[-9:] == list(range(1, 10))
    assert recipe("--checkpoint.resume run/checkpoints/step-00000004") == 0
    assert final_weights(*runs()).equal(final_weights("whole"))


def test_a_default_that_has_changed_restarts_nothing_and_changes_no_run(own, monkeypatch):
    assert own("--stop_after 2") == 0
    monkeypatch.setattr("toolkit.RecipeConfig.__init__.__defaults__", changed_default("batch_size", 3))
    assert own() == 0
    assert [each["train/tokens"] for each in records(*runs())] == [8, 16, 22, 30]


def changed_default(name, value):
    names = list(RecipeConfig.__dataclass_fields__)
    return tuple(
        value if each == name else old for each, old in zip(names, RecipeConfig.__init__.__defaults__, strict=True)
    )


def test_python_inherits_what_it_does_not_give(tmp_path):
    given = {"max_steps": 6, "optim.lr": 0.5, "checkpoint.keep": 0, "checkpoint.every": 1, "shuffle": False}
    trainer({**given, "output_dir": tmp_path, "stop_after": 4}).fit()
    last = trainer({"output_dir": tmp_path, "epochs": 2}).fit()
    assert (last["step"], last["train/lr"]) == (12, 0.5) and saved_steps(tmp_path)[-12:] == list(range(1, 13))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max_steps 3", "past --max_steps 3"),
        ("--epochs 1", "past --epochs 1"),
        ("--optim.lr 0.5", "no step is left"),
        ("--max_steps 9 --schedule.warmup_steps 7", "was fixed at 0 updates"),
    ],
)
def test_what_can_no_longer_apply_is_refused(own, capsys, flags, message):
    assert own("--output_dir run") == 0
    before = contents("run")
    assert own(f"--output_dir run {flags}") == 2 and message in capsys.readouterr().err and contents("run") == before


def test_an_extended_run_is_repeated_from_its_launches(recipe, said):
    assert recipe(f"{TEXT} --max_steps 3") == 0
    (run,) = runs()
    assert recipe(f"--max_steps 6 --output_dir {run}") == 0
    assert "changed on its way (after step 3)" in (run / "config.yaml").read_text()
    assert recipe(f"--config {run}/config.yaml --output_dir last") == 0 and "only the last launch" in said()
    for launch in sorted(run.glob("launches/*")):
        assert (launch / "pretrain.py").read_text() == (ROOT / "recipes/pretrain.py").read_text()
        assert yaml.safe_load((launch / "versions.yaml").read_text())["torch"] == version("torch")
        assert recipe(f"--config {launch}/config.yaml --output_dir again") == 0
    assert final_weights("again").equal(final_weights(run)) and not final_weights("last").equal(final_weights(run))
    assert recipe(f"{TEXT} --max_steps 3") == recipe(f"{TEXT} --max_steps 6") == 0 and len(runs()) == 3


def test_an_upload_alone_carries_a_run_on(recipe, tmp_path):
    flags = f"{TEXT} --model.tokenizer bpe --model.overrides.vocab_size 280 --max_steps 4"
    assert recipe(f"{flags} --output_dir whole") == 0
    assert recipe(f"{flags} --stop_after 2 --checkpoint.upload {tmp_path}/far --output_dir run") == 0
    shutil.rmtree("run")
    assert recipe(f"--checkpoint.upload {tmp_path}/far --output_dir run") == 0
    assert final_weights("run").equal(final_weights("whole"))


def test_an_iterable_in_another_order_is_refused(tmp_path):
    class Shuffled:
        def __init__(self, seed):
            self.seed = seed

        def __iter__(self):
            return iter(random.Random(self.seed).sample(rows(32), 32))

    trainer({"output_dir": tmp_path, "stop_after": 4}, data=Shuffled(0)).fit()
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="does not begin with the 16 rows"):
        trainer({"output_dir": tmp_path}, data=Shuffled(1)).fit()
    assert contents(tmp_path) == before and trainer({"output_dir": tmp_path}, data=Shuffled(0)).fit()["step"] == 8


def test_a_shuffle_buffer_loses_no_row_at_a_resume(tmp_path):
    import datasets

    def data(seed=0):
        table = datasets.Dataset.from_list([{key: row[key].tolist() for key in "xy"} for row in rows(40)])
        return table.to_iterable_dataset(4).shuffle(seed=seed, buffer_size=8).with_format("torch")

    (whole := trainer({"epochs": 2}, data=data())).fit()
    for stop in (3, 9, None):
        if stop == 9:
            with pytest.raises(UsageError, match="does not begin"):
                trainer({"output_dir": tmp_path}, data=data(seed=1)).fit()
        (part := trainer({"epochs": 2, "stop_after": stop, "output_dir": tmp_path}, data=data())).fit()
    assert part.step == 20 and flat(part.model).equal(flat(whole.model))


def test_a_change_in_the_middle_of_ones_own_rows_is_refused(tmp_path):
    trainer({"output_dir": tmp_path, "stop_after": 1}, data=rows(500)).fit()
    changed = rows(500)
    changed[251]["y"][0] = 3 - changed[251]["y"][0].clamp(min=0)
    with pytest.raises(UsageError, match="other data"):
        trainer({"output_dir": tmp_path}, data=changed).fit()


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_a_tokenizer_that_cuts_on_the_other_side_gives_other_rows(recipe, capsys):
    save_model("base", "bert", "")
    write_lines("rows.jsonl", [{"text": f"left {n} right", "label": n % 2} for n in range(20)])
    flags = f"--model.name base --data.train rows.jsonl --data.seq_len 4 --preview 1 {QUICK}"
    assert recipe(flags, "classify") == 0 and "\nleft\n" in capsys.readouterr().out
    edit("base/tokenizer_config.json", '"backend"', '"truncation_side": "left", "backend"')
    assert recipe(flags, "classify") == 0 and "\night\n" in capsys.readouterr().out


def test_a_teacher_cache_knows_its_teachers_config(recipe, capsys):
    save_model("teacher")
    flags = "--teacher.name teacher --student.layers 1 --data.train prose.txt --teacher.top_k 2 --teacher.cache cache"
    assert recipe(f"{flags} --max_steps 1 {QUICK}", "distill") == 0
    edit("teacher/config.json", "10000.0", "10.0")
    assert recipe(f"{flags} --max_steps 2 {QUICK}", "distill") == 2 and "another teacher" in capsys.readouterr().err


def test_two_runs_cannot_mix_one_teacher_cache(recipe, monkeypatch, capsys):
    """The second run comes and goes after the first has found the folder empty."""
    save_model("teacher")
    flags = (
        f"--teacher.name teacher --student.layers 1 --data.train prose.txt --teacher.cache cache --max_steps 1 {QUICK}"
    )
    attach, made = TeacherCache.attach, {}

    def overtaken(*given):
        monkeypatch.setattr(TeacherCache, "attach", attach)
        assert recipe(f"{flags} --teacher.top_k 2 --kd.temperature 4", "distill") == 0
        made.update(contents("cache"))
        return attach(*given)

    monkeypatch.setattr(TeacherCache, "attach", overtaken)
    assert recipe(f"{flags} --teacher.top_k 2", "distill") == 2 and "another temperature" in capsys.readouterr().err
    assert contents("cache") == made
