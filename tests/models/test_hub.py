"""A run keeps the commit that it began with, and a model's own code runs only where this launch trusts it."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.data.mock_hub import serving
from tests.models import on_a_moving_hub
from tests.models.on_a_moving_hub import COMMON, NEW, OLD
from tests.recipes.support import save_model, write_lines
from tests.support import ROOT, final_weights, finish, start, start_launcher
from toolkit.cli import main as toolkit

CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

version = 1
Path("the code ran").touch()

class HalvedConfig(LlamaConfig):
    model_type = "halved"

class Halved(LlamaForCausalLM):
    config_class = HalvedConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits / (1 + version)
        return output
"""
TRUSTED = "--model.name base --model.trust_remote_code"


def save_with_code(folder, code=CODE, model_type="halved"):
    save_model(folder)
    Path(folder, "halved.py").write_text(code)
    classes = {"AutoConfig": "halved.HalvedConfig", "AutoModelForCausalLM": "halved.Halved"}
    config = json.loads(Path(folder, "config.json").read_bytes()) | {"auto_map": classes, "model_type": model_type}
    Path(folder, "config.json").write_text(json.dumps(config | {"architectures": ["Halved"]}))


@pytest.fixture(autouse=True)
def _rows_and_no_prompts(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write_lines("rows.jsonl", [{"prompt": f"Say {number}.", "completion": f"{number}"} for number in range(8)])
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("It asked on stdin."))


def refusal(recipe, capsys, flags, name="finetune"):
    capsys.readouterr()
    assert recipe(f"{COMMON} {flags}", name) == 2
    return capsys.readouterr().err


def test_without_trust_no_code_runs_and_the_error_names_the_flag(recipe, capsys):
    save_with_code("base")
    save_model("plain")
    cases = [
        ("finetune", "--model.name base", "--model"),
        ("finetune", "--model.name base --model.from_scratch", "--model"),
        ("distill", "--teacher.name base --student.layers 1 --model.trust_remote_code", "--teacher"),
        ("distill", "--teacher.name base --model.name plain --model.trust_remote_code", "--teacher"),
        ("distill", "--teacher.name plain --model.name base --teacher.trust_remote_code", "--model"),
    ]
    for name, flags, section in cases:
        assert f"add {section}.trust_remote_code" in refusal(recipe, capsys, flags, name), flags
    with pytest.raises(SystemExit, match="2"):
        toolkit(["generate", "base"])
    assert "add --trust_remote_code" in capsys.readouterr().err
    assert not Path("the code ran").exists()


@pytest.mark.parametrize("more", ["", pytest.param("--lora.rank 2", marks=pytest.mark.soak)])
def test_a_model_with_code_trains_resumes_and_exports(recipe, capsys, more):
    save_with_code("base")
    flags = f"{COMMON} {TRUSTED} {more}"
    assert recipe(f"{flags} --output_dir whole", "finetune") == 0
    assert recipe(f"{flags} --stop_after 1 --output_dir parts", "finetune") == 0
    for stored in (
        "--output_dir parts",
        "--config parts/config.yaml",
        "--checkpoint.resume parts/checkpoints/step-00000001",
    ):
        assert "add --model.trust_remote_code" in refusal(recipe, capsys, stored), stored
    assert recipe("--model.trust_remote_code --output_dir parts", "finetune") == 0
    assert torch.equal(final_weights("parts"), final_weights("whole"))

    Path("base").rename("gone")
    exported = transformers.AutoModelForCausalLM.from_pretrained("parts/model", trust_remote_code=True)
    assert type(exported).__name__ == "Halved" and Path("parts/model/halved.py").read_text() == CODE
    toolkit(["generate", "parts", "--tokens", "1", "--trust_remote_code"])


@pytest.mark.soak
def test_an_adapter_and_a_teacher_with_code(recipe, capsys):
    save_with_code("base")
    assert recipe(f"{COMMON} {TRUSTED} --lora.rank 2 --lora.export adapter --output_dir lora", "finetune") == 0
    with pytest.raises(SystemExit, match="2"):
        toolkit(["generate", "lora"])
    assert "add --trust_remote_code" in capsys.readouterr().err
    toolkit(["generate", "lora", "--tokens", "1", "--trust_remote_code"])
    flags = "--teacher.name base --teacher.trust_remote_code --student.layers 1 --output_dir cut"
    assert recipe(f"{COMMON} {flags}", "distill") == 0
    cut = transformers.AutoModelForCausalLM.from_pretrained("cut/model", trust_remote_code=True)
    assert type(cut).__name__ == "Halved" and len(cut.model.layers) == 1


def test_a_run_does_not_change_to_transformers_own_class_for_lack_of_the_flag(recipe, capsys):
    save_with_code("base", model_type="llama")
    assert recipe(f"{COMMON} {TRUSTED} --stop_after 1 --output_dir run", "finetune") == 0
    assert "model.trust_remote_code was True, is False" in refusal(recipe, capsys, "--output_dir run")


def test_a_revision_needs_a_name_on_the_hub(recipe, capsys):
    save_model("base")
    for name, flags, words in [
        ("finetune", "--model.name base --model.revision v1", "--model.revision is for a name on the Hub"),
        ("distill", "--teacher.name base --teacher.revision v1 --student.layers 1", "--teacher.revision is for a name"),
        ("pretrain", "--model.revision v1", "--model.revision has no effect without --model.name"),
    ]:
        assert words in refusal(recipe, capsys, flags, name)


def test_no_load_can_prompt():
    """transformers asks on stdin wherever `trust_remote_code` is left out."""
    calls = re.compile(r"(?:Auto\w+|auto\w*)\.from_(?:pretrained|config)\((?!<)(.*?)\)\n", re.DOTALL)
    found = [(path.name, call) for path in (ROOT / "toolkit").rglob("*.py") for call in calls.findall(path.read_text())]
    assert found and not [(name, call) for name, call in found if "trust_remote_code=" not in call]


@pytest.mark.soak
def test_a_model_with_code_under_fsdp2():
    save_with_code("base")
    flags = f"{COMMON} {TRUSTED} --output_dir run".split()
    finish(start_launcher("cpu_fsdp", ROOT / "recipes/finetune.py", *flags, cwd=Path.cwd()))
    exported = transformers.AutoModelForCausalLM.from_pretrained("run/model", trust_remote_code=True)
    assert type(exported).__name__ == "Halved"


@pytest.mark.matrix
def test_runs_and_caches_keep_their_commit_when_main_moves(tmp_path):
    for version, commit in enumerate((OLD, NEW), start=1):
        save_model(f"hub/model/{commit}", seed=version)
        save_with_code(f"hub/coded/{commit}", CODE.replace("version = 1", f"version = {version}"))
    path = Path(f"hub/model/{NEW}/chat_template.jinja")
    path.write_text("New: " + path.read_text())
    for name in ("model", "coded"):
        Path(f"hub/{name}/refs").mkdir()
        for branch in ("main", "v1"):
            Path(f"hub/{name}/refs/{branch}").write_text(OLD)
    save_model("student")
    with serving(tmp_path / "hub") as (address, _):
        caches = {"HF_HOME": "hf", "HF_MODULES_CACHE": "hf/modules", "HF_HUB_CACHE": "hf/hub"}
        variables = {name: str(tmp_path / path) for name, path in caches.items()}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        variables |= {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0"}
        output = finish(start(sys.executable, on_a_moving_hub.__file__, cwd=tmp_path, fresh=True, **variables))
    assert f"another revision of the teacher ({OLD})" in output and f"org/model at {OLD[:12]}" in output
