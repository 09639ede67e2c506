"""A model that came with code is exported with it, and that code never runs unasked."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from tests.exports.support import prepare
from tests.exports.test_streaming import export, weight_files
from toolkit import TrainConfig, Trainer
from toolkit.cli import main as toolkit
from toolkit.models import Export, LoraConfig, ModelConfig, add_lora, load_model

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


def test_a_tokenizers_code_does_not_make_the_models_trusted(recipe):
    base_with_code()
    Path("base/halved.py").write_text("raise SystemExit('The code of the model ran.')")
    Path("base/mine.py").write_text(
        "import transformers\nclass OwnTokenizerFast(transformers.PreTrainedTokenizerFast): pass"
    )
    settings = json.loads(Path("base/tokenizer_config.json").read_bytes())
    settings |= {"auto_map": {"AutoTokenizer": [None, "mine.OwnTokenizerFast"]}, "tokenizer_class": "OwnTokenizerFast"}
    shutil.copytree("base", "tokenizer", ignore=shutil.ignore_patterns("config.json"))
    Path("tokenizer/tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = transformers.AutoTokenizer.from_pretrained("tokenizer", trust_remote_code=True)
    base, run = ModelConfig("base"), TrainConfig(max_steps=1, batch_size=2, output_dir="run")
    model, rows = load_model(base, tokenizer, run), [torch.arange(8)] * 2
    add_lora(model, LoraConfig(rank=2), base)
    Trainer(model, lambda model, ids: model(ids, labels=ids).loss, rows, run, hooks=[Export(tokenizer)]).fit()
    assert [path.name for path in Path("run/model").glob("*.py")] == ["mine.py"]
