"""An export that is not the trained model never gets its name, and a right one is never refused."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.exports.support import CHATS, LORA, prepare
from tests.support import ROOT, TINY, contents, records, saved_steps
from toolkit import Hook, TrainConfig, Trainer
from toolkit.cli import main as toolkit
from toolkit.errors import TrainingError
from toolkit.models import Export, adapters, export_folder

FULL = f"{CHATS} --max_steps 1"


def damage_exports(monkeypatch, harm):
    written = export_folder.make_portable
    monkeypatch.setattr(export_folder, "make_portable", lambda folder, *rest: (written(folder, *rest), harm(folder)))


def change_one_value(folder):
    tensors = load_file(path := next(folder.glob("*.safetensors")))
    tensors[max(tensors)].view(-1)[0] += 1e-3
    save_file(tensors, path, {"format": "pt"})


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def cut_the_file(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


def editing(name, **fields):
    return lambda folder: (folder / name).write_text(json.dumps(json.loads((folder / name).read_bytes()) | fields))


@pytest.mark.parametrize(
    ("flags", "harm", "message"),
    [
        (FULL, change_one_value, "has other values"),
        (FULL, drop_a_tensor, "lacks model.norm.weight"),
        pytest.param(FULL, cut_the_file, "using it raises", marks=pytest.mark.soak),
        (FULL, editing("tokenizer.json", normalizer={"type": "Lowercase"}), "tokenizer gives other ids"),
        (f"{FULL} --precision bf16", editing("config.json", rms_norm_eps=1e-4), "outputs are off"),
        (f"{LORA} --lora.export adapter", change_one_value, "has other values"),
        (f"{LORA} --lora.export adapter", editing("adapter_config.json", lora_alpha=7), "outputs are off"),
    ],
)
def test_a_wrong_export_never_appears_and_the_checkpoint_stays(recipe, monkeypatch, capsys, flags, harm, message):
    prepare()
    with monkeypatch.context() as patch:
        damage_exports(patch, harm)
        assert recipe(f"{flags} --output_dir run", "finetune") == 1 and message in capsys.readouterr().err
        with pytest.raises(SystemExit, match="1"):
            toolkit(["export", f"run/checkpoints/step-{saved_steps('run')[-1]:08d}", "out"])
    assert not [*Path("run").glob("*model*"), *Path().glob("*out*")]
    assert recipe("--output_dir run", "finetune") == 0 and Path("run/model").exists()


def test_a_wrong_merge_is_caught_and_leaves_the_earlier_export(recipe, monkeypatch, capsys):
    prepare(tie_word_embeddings=True)
    assert recipe(f"{LORA} --lora.targets lm_head --precision bf16 --output_dir run", "finetune") == 0
    before = contents("run/model")
    monkeypatch.setattr(adapters, "adapts_tied_layer", lambda model: False)
    assert recipe("--max_steps 4 --output_dir run", "finetune") == 1 and "outputs are off" in capsys.readouterr().err
    assert contents("run/model") == before
    with pytest.raises(SystemExit, match="1"):
        toolkit(["export", "run/checkpoints/step-00000004", "out"])


@pytest.mark.parametrize(
    ("flags", "change", "message"),
    [
        (f"{LORA} --precision bf16", "model.model.norm.weight.data[0] += 0.02", "frozen model.norm.weight"),
        (f"{LORA} --precision bf16", "model.model.layers[0].self_attn.scaling *= 20", "outputs are off"),
        (f"{FULL} --precision bf16", "model.model.norm.variance_epsilon = 1e-4", "outputs are off"),
    ],
)
def test_a_recipe_that_changes_what_an_export_cannot_hold_is_caught(recipe, capsys, flags, change, message):
    prepare()
    code = (ROOT / "tests/released/0.1.0/recipes/finetune.py").read_text()  # Its weights are there to be changed.
    Path("mine.py").write_text(code.replace("    Trainer(", f"    {change}\n    Trainer("))
    assert recipe(f"{flags} --output_dir run", "mine", ".") == 1
    assert message in capsys.readouterr().err and not Path("run/model").exists()


def test_an_earlier_best_step_passes(recipe):
    Path("odd.txt").write_text("ZQXJ" * 50)
    flags = f"{TINY} --data.train prose.txt --data.validation odd.txt --eval.every 1 --checkpoint.best loss"
    assert recipe(f"{flags} --max_steps 4 --optim.lr 0.03 --sample.tokens 0 --output_dir run") == 0
    assert min(records("run"), key=lambda each: each["eval/validation/loss"])["step"] < 4


def fit(model, data, *hooks):
    config = TrainConfig.from_dict({"max_steps": 1, "batch_size": 2, "output_dir": "run", "log.tensorboard": False})
    Trainer(
        model, lambda model, batch: model(batch).logits.square().mean(), data, config, hooks=[*hooks, Export()]
    ).fit()


def test_weights_that_a_hook_swaps_in_at_the_end_pass_and_stay(recipe):
    class Zeroes(Hook):
        def on_run_end(self, trainer):
            trainer.model.lm_head.weight.data.zero_()

    fit(model := prepare(), [torch.arange(5)] * 2, Zeroes())
    assert load_file("run/model/model.safetensors")["lm_head.weight"].all() and not model.lm_head.weight.any()


def test_a_weight_that_the_config_does_not_describe_is_not_dropped(recipe):
    model = prepare()
    model.model.layers[0].mlp.up_proj.bias = torch.nn.Parameter(torch.zeros(64))
    with pytest.raises(TrainingError, match="no place for model.layers.0.mlp.up_proj.bias"):
        fit(model, [torch.arange(5)] * 2)


def test_a_model_that_reads_no_tokens_is_checked_by_its_tensors(recipe):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=4, patch_size=2, **sizes))
    fit(model, [torch.ones(3, 4, 4)] * 2)
    torch.testing.assert_close(type(model).from_pretrained("run/model").state_dict(), model.state_dict())


def test_eager_attention_that_differs_from_the_default_passes(recipe):
    prepare("gemma2", attn_logit_softcapping=0.01, query_pre_attn_scalar=1)
    assert recipe(f"{FULL} --model.attention eager --output_dir run", "finetune") == 0
