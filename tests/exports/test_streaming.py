"""An export is made a few rows at a time, and its files are those of the libraries that hold the whole."""

import json
import resource
import runpy
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from tests.exports.support import FAMILIES, LORA, load, prepare
from tests.recipes.support import save_model
from tests.support import ROOT, finish, start, trainer
from toolkit.checkpoint.index import Contents, Held, Index
from toolkit.checkpoint.saved import Saved
from toolkit.checkpoint.tensors import Reader
from toolkit.distributed.pieces import Piece
from toolkit.models import Export, export_weights, streamed
from toolkit.models.export_folder import export_checkpoint

SOAK = pytest.mark.soak
BENCHMARK = ROOT / "benchmarks/export_memory.py"


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(streamed, "BLOCK", 700)


def export(model, **settings):
    settings = {"max_steps": 1, "batch_size": 1, "output_dir": "run", **settings}
    trainer(settings, model, lambda model, _: next(model.parameters()).sum(), [0], hooks=[Export()]).fit()


def weight_files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.safetensors*")}


@pytest.mark.parametrize(
    ("family", "auto"),
    [
        ("mixtral", "CausalLM"),
        ("t5", "Seq2SeqLM"),
        pytest.param("bert", "MaskedLM", marks=SOAK),
        pytest.param("bart", "Seq2SeqLM", marks=SOAK),
        pytest.param("rwkv", "CausalLM", marks=SOAK),
        *(pytest.param(family, "CausalLM", marks=SOAK) for family in FAMILIES if family != "mixtral"),
    ],
)
def test_the_files_are_those_of_save_pretrained(recipe, small_blocks, family, auto):
    export(model := save_model("base", family, auto, noise=0.05, **FAMILIES.get(family, {})))
    model.save_pretrained("theirs")
    assert weight_files("run/model") == weight_files("theirs")
    for parameter in (blank := save_model("base", family, auto, seed=1, **FAMILIES.get(family, {}))).parameters():
        parameter.data.zero_()
    Export().load_export(blank, Path("run/model"))
    torch.testing.assert_close(blank.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_model_in_several_files_has_those_of_save_pretrained(recipe, monkeypatch):
    monkeypatch.setattr(export_weights, "SHARD_SIZE", "20KB")
    export(model := prepare(tie_word_embeddings=True))
    model.save_pretrained("theirs", max_shard_size="20KB")
    assert weight_files("run/model") == weight_files("theirs") and len(weight_files("theirs")) > 4


def test_weights_that_are_stored_as_one_are_converted_together(tmp_path, small_blocks):
    config = transformers.AutoConfig.for_model(
        "nomic_bert", vocab_size=50, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4
    )
    model = transformers.AutoModel.from_config(config)
    model.save_pretrained(tmp_path / "theirs")
    export_weights.write_model(model, model.state_dict(), tmp_path)
    assert weight_files(tmp_path) == weight_files(tmp_path / "theirs")
    assert any("Wqkv" in name for name in load_file(tmp_path / "model.safetensors"))


@SOAK
def test_a_conversion_gets_the_weights_that_it_only_asks_for(tmp_path):
    text = {"vocab_size": 50, "hidden_size": 128, "intermediate_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "moe_num_experts": 2, "moe_k": 1}
    text |= {"moe_intermediate_size": [16, 8]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 4}
    config = transformers.AutoConfig.for_model("ernie4_5_vl_moe", text_config=text, vision_config=vision)
    model = transformers.AutoModel.from_config(config)
    model.save_pretrained(tmp_path / "theirs")
    export_weights.write_model(model, model.state_dict(), tmp_path)
    assert weight_files(tmp_path) == weight_files(tmp_path / "theirs")


def test_a_file_of_any_tensors_is_that_of_save_file(tmp_path, small_blocks):
    tensors = {
        "turned": torch.randn(40, 90).T,
        "long": torch.randn(1501).bfloat16(),
        "scalar": torch.tensor(3),
        "none": torch.ones(0, 4),
        "no columns": torch.ones(4, 0),
        "one of a column": torch.randn(1, 3)[:, 1],
        'mäsk "猫"': torch.rand(7) < 0.5,
        "complex": torch.randn(3, dtype=torch.complex64),
    }
    export_weights.write_file(tmp_path / "ours", tensors)
    packed = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(packed, tmp_path / "theirs", {"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


IDS, STATES, NEW = torch.tensor([[49, 0], [21, 21]]), torch.randn(2, 30), torch.randn(2, 30)


def after(change):
    return lambda weight: (change(weight), weight + 0)[1]


@pytest.mark.parametrize(
    ("use", "reads_all"),
    [
        (lambda weight: F.embedding(IDS, weight, padding_idx=0), False),
        (lambda weight: F.linear(STATES, weight, torch.arange(50.0)), True),
        (lambda weight: weight[-1], False),
        (lambda weight: weight[20:900], False),
        (lambda weight: weight[::2, 3], True),
        (lambda weight: weight.bfloat16().float()[IDS], False),
        (lambda weight: STATES @ weight.T, True),
        (lambda weight: weight.index_copy(0, IDS[0], NEW) - weight, True),
        (after(lambda weight: weight.__setitem__(IDS[0], NEW)), True),
        (after(lambda weight: weight.data.div_(2)), True),
        (after(lambda weight: weight.detach().copy_(torch.ones(50, 30))), False),
        (after(lambda weight: weight.clone().zero_()), True),
    ],
)
def test_a_streamed_weight_acts_as_one_in_memory(small_blocks, use, reads_all):
    values, read = torch.randn(50, 30), set()
    before = values.clone()
    weight = streamed.streamed(values.shape, values.dtype, lambda rows: (read.update(range(50)[rows]), values[rows])[1])
    torch.testing.assert_close(use(weight), use(before.clone()))
    assert torch.equal(values, before) and (len(read) == 50) == reads_all


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", "all-linear,wpe"),
        pytest.param("llama", "all-linear,lm_head,embed_tokens", marks=SOAK),
        pytest.param("mixtral", "all-linear", marks=SOAK),
        pytest.param("gpt_oss", "all-linear", marks=SOAK),
    ],
)
def test_the_merged_weights_are_those_of_peft(recipe, small_blocks, family, targets):
    prepare(family, alike=True)
    for form in ("merged", "adapter"):
        assert recipe(f"{LORA} --lora.targets {targets} --lora.export {form} --output_dir run", "finetune") == 0
    theirs = peft.PeftModel.from_pretrained(load("base"), "run/model").merge_and_unload()
    torch.testing.assert_close(load("run/exports/step-00000003").state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)


def test_a_checkpoint_of_more_ranks_than_open_files_is_exported(recipe, monkeypatch):
    weight, files = torch.randn(1100, 3), []
    export(torch.nn.Linear(3, 1100, bias=False))
    for rank in range(1100):
        save_file({"weight": weight[rank : rank + 1]}, f"weights-{rank}.safetensors")
        held = Held("float32", Piece.rows(weight.shape, rank, rank + 1))
        files.append((rank, Contents.of({"weight": held})))
    monkeypatch.setattr(Saved, "weights", Reader(Path(), Index.of("weights", files)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        export_checkpoint("run/checkpoints/step-00000001", "out")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert torch.equal(load_file("out/model.safetensors")["weight"], weight)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("case", "width", "dtype"),
    [
        ("full", 384, "fp32"),
        *(pytest.param(case, 768, "fp32", marks=SOAK) for case in ("full", "experts", "merged", "adapter", "plain")),
        *(pytest.param(case, 768, "bf16", marks=SOAK) for case in ("experts", "merged")),
    ],
)
def test_an_export_adds_at_most_a_quarter_of_the_model(tmp_path, case, width, dtype):
    size = runpy.run_path(BENCHMARK)["prepare"](tmp_path, case, width, layers=20)
    for step in ("export", "read") if width > 384 else ("export",):
        flags = ["--width", width, "--dtype", dtype, "--step", step, case]
        output = finish(start(sys.executable, BENCHMARK, tmp_path, *flags), timeout=600)
        assert json.loads(output.splitlines()[-1])["added"] < size / 4
