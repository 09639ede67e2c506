"""An export's files say the same to older readers, and nothing of how the run was batched."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.exports.support import CHATS, FAMILIES, prepare
from tests.recipes.support import QUICK, save_model, tokenizer, write_lines
from tests.scripts.read_exports import read_all
from tests.support import ROOT, TINY, finish, start
from toolkit import TrainConfig, Trainer
from toolkit.cli import main as toolkit
from toolkit.models import Export

SCALED = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LONG = {"short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [2.0, 3.0, 4.0, 5.0]}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TWO_BASES = {"full_attention": {**SCALED, "rope_theta": 500.0}, "sliding_attention": {"rope_theta": 30.0}}
T5 = {"d_kv": 8, "d_ff": 32, "tie_word_embeddings": False}
SHORT = {"max_position_embeddings": 128}


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 500.0, **parameters}}


# A family, its head, its fields, and what the older names must say.
CASES = {
    "plain": ("llama", "CausalLM", rope(), {"rope_theta": 500.0, "rope_scaling": None, "torch_dtype": "float32"}),
    "llama3": ("llama", "CausalLM", rope(**LLAMA3), {"rope_scaling": {**LLAMA3, "type": "llama3"}}),
    "yarn": ("qwen2", "CausalLM", rope(**YARN) | SHORT, {"rope_scaling": {**YARN, "type": "yarn"}}),
    "longrope": (
        *("phi3", "CausalLM", rope(rope_type="longrope", **LONG) | SHORT | {"original_max_position_embeddings": 32}),
        {"rope_scaling": {"type": "longrope", **LONG}},
    ),
    "two bases": (
        *("gemma3_text", "CausalLM", {"rope_parameters": TWO_BASES}),
        {"rope_theta": 500.0, "rope_local_base_freq": 30.0, "rope_scaling": {**SCALED, "type": "linear"}},
    ),
    "partial": ("gpt_neox", "CausalLM", rope(partial_rotary_factor=0.5), {"rotary_emb_base": 500.0, "rotary_pct": 0.5}),
    "experts": ("qwen3_moe", "CausalLM", {}, {"num_experts": 4}),
    "infinite": ("mamba2", "CausalLM", {}, {"time_step_limit": [0.0, float("inf")]}),
    "t5": ("t5", "Seq2SeqLM", {}, {"tie_word_embeddings": True}),
    "t5 v1.1": ("t5", "Seq2SeqLM", T5, {"tie_word_embeddings": False}),
    "mt5": ("mt5", "Seq2SeqLM", T5, {"tie_word_embeddings": False}),
    "bert": ("bert", "SequenceClassification", {}, {"torch_dtype": "float32"}),
}


def read(path):
    return json.loads(Path(path).read_bytes())


def exported(name, family, auto, fields, own_tokenizer=None):
    """Train a step, and move the export to models/`name`."""
    save_model("base", family, auto, noise=0.1, **json.loads(json.dumps({**FAMILIES.get(family, {}), **fields})))
    model = getattr(transformers, f"AutoModelFor{auto}").from_pretrained("base")
    config = TrainConfig.from_dict({"max_steps": 1, "batch_size": 1, "output_dir": "run", "log.tensorboard": False})
    hook = Export(own_tokenizer or transformers.AutoTokenizer.from_pretrained("base"))
    Trainer(model, lambda model, _: next(model.parameters()).sum(), [0], config, hooks=[hook]).fit()
    Path("models").mkdir(exist_ok=True)
    Path("run/model").rename(folder := Path("models", name))
    shutil.rmtree("run")
    return SimpleNamespace(folder=folder, model=model)


@pytest.mark.parametrize("case", CASES)
def test_the_config_has_the_older_names_too(recipe, case):
    *description, expected = CASES[case]
    export = exported(case, *description)
    assert read(export.folder / "config.json").items() >= expected.items()
    if expected.get("tie_word_embeddings") is False:
        assert torch.equal(load_file(export.folder / "model.safetensors")["lm_head.weight"], export.model.shared.weight)


def test_the_tokenizer_has_the_older_names_and_no_trace_of_its_last_call(recipe):
    used = tokenizer()
    used(["a", "bcd"], truncation=True, max_length=2, padding=True)
    folder = exported("used", "llama", "CausalLM", {}, used).folder
    config, backend = read(folder / "tokenizer_config.json"), read(folder / "tokenizer.json")
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in config
    assert config["additional_special_tokens"] == ["<|im_start|>", "<|im_end|>"] and config["add_bos_token"] is False
    assert backend["truncation"] is backend["padding"] is None
    assert sorted(transformers.AutoTokenizer.from_pretrained(folder).all_special_ids) == [256, 257, 258]


def test_an_export_is_the_same_however_the_run_was_batched(recipe):
    prepare("mixtral")
    plain = "--loss.packed false --loss.chunked false --model.attention eager"
    for run, more in (("fast", "--activation_checkpointing"), ("plain", plain)):
        assert recipe(f"{CHATS} --max_steps 1 {more} --output_dir {run}", "finetune") == 0
    for path in Path("fast/model").glob("*.json"):
        assert read(path) == read(Path("plain/model", path.name))
    base, config = read("base/config.json"), read("fast/model/config.json")
    assert config.items() >= base.items() and config.keys() - base.keys() == {
        "rope_theta",
        "rope_scaling",
        "torch_dtype",
    }
    assert read("fast/model/tokenizer.json") == read("base/tokenizer.json")


def test_a_released_checkpoint_is_exported_with_the_older_names(tmp_path):
    checkpoint = ROOT / "tests/released/0.1.0/stored/stream/checkpoints/step-00000002"
    toolkit(["export", str(checkpoint), str(tmp_path)])
    assert read(tmp_path / "config.json")["rope_theta"] == 10000.0
    assert read(tmp_path / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.soak
def test_transformers_4_reads_the_same_tokens_and_logits(recipe, tmp_path):
    """It installs that version, and so needs a package index."""
    wanted = ["transformers==4.57.*", "huggingface_hub<1", "tokenizers==0.22.*"]
    install = ["-m", "pip", "install", "--no-deps", "--no-compile", "--target", "older", *wanted]
    finish(start(sys.executable, *install, fresh=True))
    for name, (*description, _) in CASES.items():
        exported(name, *description)
    for family in FAMILIES:
        own = getattr(transformers.AutoConfig.for_model(family), "rope_parameters", None) or {}
        exported(
            f"{family} family", family, "CausalLM", rope(**own | {"rope_theta": 50.0}) if "rope_theta" in own else {}
        )
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdehilostw"]
    vocabulary = {"vocab": {piece: index for index, piece in enumerate(pieces)}, "merges": []}
    for name, own in {
        "llama with BOS": transformers.LlamaTokenizer(**vocabulary, add_bos_token=True),
        "llama without a prefix": transformers.LlamaTokenizer(**vocabulary, add_prefix_space=False),
        "gemma": transformers.GemmaTokenizer(**vocabulary, extra_special_tokens={"image_token": "<image>"}),
    }.items():
        exported(name, "llama", "CausalLM", {}, own)
    bpe = f"{TINY} --model.tokenizer bpe --model.overrides.vocab_size 300 --data.train prose.txt --max_steps 1"
    assert recipe(f"{bpe} --output_dir bpe") == 0
    prepare(tie_word_embeddings=True, **rope())
    assert recipe(f"{CHATS} --max_steps 2 --lora.rank 2 --lora.targets lm_head --output_dir lora", "finetune") == 0
    save_model("base", "bert", "")
    write_lines("labelled.jsonl", [{"text": "a" * n, "label": n % 2} for n in range(1, 9)])
    assert recipe(f"{QUICK} --model.name base --data.train labelled.jsonl --output_dir classifier", "classify") == 0
    for run in ("bpe", "lora", "classifier"):
        Path(run, "model").rename(f"models/{run} recipe")

    # The installed kernels package needs the newer huggingface_hub.
    Path("older/sitecustomize.py").write_text("import sys; sys.modules['kernels'] = None")
    script = ROOT / "tests/scripts/read_exports.py"
    reader = start(sys.executable, script, "models", "older.pt", fresh=True, PYTHONPATH=str(tmp_path / "older"))
    finish(reader, timeout=900)
    older = torch.load("older.pt")
    assert older["version"].startswith("4.57")
    for name, expected in read_all(Path("models")).items():
        found = older["models"][name]
        assert "error" not in found | expected, (name, found, expected)
        torch.testing.assert_close(found.pop("logits"), expected.pop("logits"), atol=1e-3, rtol=1e-3, msg=name)
        assert found == expected, name
