"""The calls that differ between the supported libraries. tests/versions.txt runs these on the oldest and the newest."""

import pytest
import torch
import transformers
from accelerate.utils import compare_versions

from tests.recipes.support import QUICK, save_model, write_lines
from tests.support import ROOT, TINY, final_weights, finish, records, start_launcher
from tests.tasks.test_seq2seq import SWITCH
from toolkit.distributed.blocks import blocks, checkpoint_activations

ON_OLD_TRANSFORMERS = pytest.mark.skipif(
    compare_versions("transformers", ">=", "5.27"), reason="nothing is refused; `make test-oldest` runs it"
)
UPGRADE = (
    f"needs transformers 5.27 or newer, and {transformers.__version__} is installed. "
    "Run: pip install 'transformers>=5.27'"
)
PAIRS = [{"prompt": f"{number}?", "completion": str(number)} for number in range(12)]
RECIPES = {
    "pretrain": f"{TINY} --data.train prose.txt",
    "finetune": f"--model.name base --data.train pairs.jsonl --lora.rank 2 --batch_size 4 {QUICK}",
    "distill": f"--teacher.name base --student.layers 1 --data.train pairs.jsonl --batch_size 4 {QUICK}",
}
SILENT_RANK = """
import torch
from toolkit.distributed import world as worlds
from toolkit.distributed.mesh import Mesh, sum_over

world = worlds.join()
worlds.LOADING_MINUTES = 0
shards = Mesh(world, {"shard": 2}, timeout_minutes=0.02).along("shard")
if world.is_main:
    try:
        sum_over(shards, torch.ones(1))
    except RuntimeError as error:
        print(error)
world.gather(None)
"""


@pytest.mark.matrix
@pytest.mark.parametrize("name", RECIPES)
def test_a_sharded_recipe_equals_one_process_and_prints_no_warning(recipe, tmp_path, name):
    save_model("base", noise=0.1)
    write_lines("pairs.jsonl", PAIRS)
    flags = f"{RECIPES[name]} --max_steps 3 --optim.name sgd --optim.lr 0.3"
    sharded = f"{flags} --activation_checkpointing --output_dir two".split()
    output = finish(start_launcher("cpu_fsdp", ROOT / f"recipes/{name}.py", *sharded, cwd=tmp_path))
    assert "FSDP2 x 2" in output and "Warning" not in output and "deprecated" not in output, output
    assert recipe(f"{flags} --output_dir one", name) == 0
    torch.testing.assert_close(final_weights("two"), final_weights("one"))
    assert records("two")[-1]["train/loss"] == pytest.approx(records("one")[-1]["train/loss"], rel=1e-5)


@pytest.mark.filterwarnings("error")
def test_activation_checkpointing_runs_each_block_twice_and_does_not_warn(tmp_path):
    model, calls = save_model(tmp_path), []
    checkpoint_activations(model)
    for block in blocks(model):
        block.self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    model(torch.tensor([[1, 2, 3]]), use_cache=False).logits.sum().backward()
    assert len(calls) == 2 * model.config.num_hidden_layers


@pytest.mark.matrix
def test_the_groups_of_a_mesh_have_its_timeout(tmp_path):
    (tmp_path / "silent.py").write_text(SILENT_RANK)
    assert "Timed out waiting 1200ms" in finish(start_launcher("cpu_ddp", tmp_path / "silent.py"), timeout=120)


@ON_OLD_TRANSFORMERS
def test_tensor_parallel_is_refused_with_the_version_to_install(recipe, tmp_path):
    flags = f"{RECIPES['pretrain']} --parallel.tensor 2".split()
    output = finish(start_launcher("cpu_ddp", ROOT / "recipes/pretrain.py", *flags, cwd=tmp_path), succeeds=False)
    assert f"error: --parallel.tensor {UPGRADE}\nUse FSDP2" in output and "toolkit/models" not in output


@ON_OLD_TRANSFORMERS
def test_switch_transformers_is_refused_with_the_version_to_install(recipe, capsys):
    save_model("base", "switch_transformers", "Seq2SeqLM", decoder_start_token_id=257, **SWITCH)
    write_lines("pairs.jsonl", PAIRS)
    assert recipe(f"--model.name base --data.train pairs.jsonl {QUICK}", "seq2seq") == 2
    assert f"Switch Transformers {UPGRADE}" in capsys.readouterr().err
