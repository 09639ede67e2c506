"""A model that came with code is exported with it, and that code never runs unasked."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from tests.exports.support import prepare
from tests.exports.test_streaming import export, weight_files
from toolkit.cli import main as toolkit
from toolkit.models import Export

CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class HalvedConfig(LlamaConfig):
    model_type = "halved"

class Halved(LlamaForCausalLM):
    config_class = HalvedConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits / 2
        return output
"""
AUTO_MAP = {"AutoConfig": "halved.HalvedConfig", "AutoModelForCausalLM": "halved.Halved"}


def base_with_code(**fields):
    prepare()
    Path("base/halved.py").write_text(CODE)
    config = json.loads(Path("base/config.json").read_bytes())
    Path("base/config.json").write_text(json.dumps(config | {"auto_map": AUTO_MAP, **fields}))


@pytest.fixture(autouse=True)
def _private_modules(monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("It asked on stdin."))


def test_the_export_has_the_code_and_the_command_runs_it_only_if_trusted(recipe, capsys):
    base_with_code(model_type="halved", architectures=["Halved"])
    export(model := transformers.AutoModelForCausalLM.from_pretrained("base", trust_remote_code=True))
    Path("base").rename("gone")
    loaded, ids = (
        transformers.AutoModelForCausalLM.from_pretrained("run/model", trust_remote_code=True),
        torch.arange(9),
    )
    assert torch.equal(loaded(ids[None]).logits, model.eval()(ids[None]).logits)
    assert Path("run/model/halved.py").read_text() == CODE
    Export().load_export(model, Path("run/model"))

    command = ["export", "run/checkpoints/step-00000001", "out"]
    with pytest.raises(SystemExit, match="2"):
        toolkit(command)
    assert "--trust_remote_code" in capsys.readouterr().err and not Path("out").exists()
    toolkit([*command, "--trust_remote_code"])
    assert weight_files("out") == weight_files("run/model")


def test_code_that_the_run_did_not_use_is_left_out(recipe):
    base_with_code()
    export(transformers.AutoModelForCausalLM.from_pretrained("base", trust_remote_code=False))
    toolkit(["export", "run/checkpoints/step-00000001", "out", "--trust_remote_code"])
    assert weight_files("out") == weight_files("run/model") and not [*Path("out").glob("*.py")]
