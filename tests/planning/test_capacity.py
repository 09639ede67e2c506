"""What a launch does about memory: refusing, warning, and saying what to do when it runs out."""

import resource
from pathlib import Path

import pytest
import torch
import transformers

from tests.support import ROOT, TINY, Tagging, finish, network, start_launcher, trainer
from toolkit import ExtraModule, TrainConfig, Trainer, UsageError
from toolkit.core import runner
from toolkit.distributed import device, launcher
from toolkit.distributed.advice import Advice
from toolkit.distributed.layout import ParallelConfig, Sizes, requested_sizes
from toolkit.model_info import ModelInfo
from toolkit.optim import OptimConfig, build_optimizer
from toolkit.runtime import capacity

CPU = torch.device("cpu")
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, vocab_size=128))
    ModelInfo().give_to(model)
    return model


def allow(monkeypatch, size):
    monkeypatch.setattr(capacity, "capacity", lambda device: size)


@pytest.mark.parametrize("name", [*capacity._STATE, "SGD", "Adafactor"])
def test_a_launch_is_refused_only_where_its_tensors_are_more_than_the_memory(name, monkeypatch):
    config, model = TrainConfig(optim=OptimConfig(name=name)), llama()
    optimizer = build_optimizer(model, config.optim)
    model(input_ids=torch.ones(1, 2, dtype=torch.long)).logits.sum().backward()
    optimizer.step()
    state = [each for own in optimizer.state.values() for each in own.values() if torch.is_tensor(each)]
    held = sum(each.nbytes for each in state) + 2 * sum(each.nbytes for each in model.parameters())
    allow(monkeypatch, held)
    capacity.refuse_what_cannot_fit(model, {}, config)
    allow(monkeypatch, held * 0.9)
    with pytest.raises(UsageError, match="This cannot fit"):
        capacity.refuse_what_cannot_fit(model, {}, config)


def test_a_recipe_is_refused_or_warned_and_scoring_needs_only_the_weights(recipe, monkeypatch, capsys, said):
    flags = f"{TINY} --data.train prose.txt --max_steps 1"
    allow(monkeypatch, 400_000)  # The model has 41,152 weights.
    assert recipe(flags) == 2 and not Path("runs").exists()
    assert "needs at least 658 kB (weights 165 kB, gradients 165 kB, optimizer 329 kB)" in capsys.readouterr().err
    assert recipe(f"{flags} --eval.only") == 0 and "tight" not in said()
    allow(monkeypatch, 700_000)
    assert recipe(flags) == 0 and "Memory is tight" in said()


def test_weights_that_may_get_no_gradient_only_give_a_warning(monkeypatch, said):
    model = network()
    allow(monkeypatch, 1.5 * sum(each.nbytes for each in model.parameters()))
    trainer({"max_steps": 1}, model).fit()
    assert "Memory is tight" in said()


@pytest.mark.parametrize(("shard", "step"), [(True, "--teacher.quantize nf4"), (False, "--teacher.shard true")])
def test_a_teacher_counts_as_it_is_placed(shard, step, monkeypatch):
    monkeypatch.setattr(capacity, "requested_sizes", lambda *_: Sizes(shard=4, fsdp=True))
    teacher = {"teacher": ExtraModule(torch.nn.Linear(1000, 1000, False, "meta"), trained=False, shard=shard)}
    allow(monkeypatch, 900_000)
    with pytest.raises(UsageError, match=f"teachers {'1.00' if shard else '4.00'} MB.*{step[2:]}"):
        capacity.refuse_what_cannot_fit(network(), teacher, TrainConfig())


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/slurm/job/task", {"slurm/job/task/memory.max": "max", "slurm/job/memory.max": "8000"}),
        ("0::/", {"memory.max": "8000"}),
        ("5:cpu:/a\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": "8000", "a/memory.max": "1"}),
    ],
)
def test_the_processes_of_a_host_share_their_groups_limit(own, files, tmp_path, monkeypatch):
    for name, text in {**files, "own": own}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(device, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(device, "CGROUPS", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert device.memory_limit(CPU) == 2000
    assert device.capacity(CPU) == (8000 + device.psutil.swap_memory().total) // 4
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1500, 1500))
    assert device.capacity(CPU) == 1500


def run_out(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")


def test_running_out_is_explained_by_where_it_happens(monkeypatch):
    class Greedy(torch.optim.SGD):
        def step(self):
            run_out()

    model = network()
    with pytest.raises(UsageError, match=r"optimizer's state does not fit.*adamw8bit") as caught:
        trainer({}, model, optimizer=Greedy(model.parameters())).fit()
    assert "--micro_batch_size" not in str(caught.value)
    monkeypatch.setattr(Tagging, "loss", run_out)
    with pytest.raises(UsageError, match=r"Lower --micro_batch_size.*--activation_checkpointing true"):
        trainer({}).fit()
    with pytest.raises(UsageError, match="only one row") as caught:
        trainer({"micro_batch_size": 1, "activation_checkpointing": True}).fit()
    assert "--activation_checkpointing" not in str(caught.value)
    monkeypatch.setattr(runner, "place", run_out)
    with pytest.raises(UsageError, match=r"Tried to allocate 2 GiB.*while loading"):
        trainer({})


@pytest.mark.parametrize(
    ("sizes", "step"),
    [
        (Sizes(), "over several GPUs with accelerate_configs/fsdp.yaml"),
        (Sizes(replicate=8), "hard with accelerate_configs/fsdp.yaml"),
        (Sizes(replicate=16, nodes=2), "multi_node_fsdp.yaml"),
        (Sizes(shard=8, fsdp=True), "on more than 8 GPUs"),
        (Sizes(replicate=2, shard=8, fsdp=True, nodes=2), "multi_node_sharded.yaml"),
    ],
)
def test_the_next_step_is_one_that_is_not_taken_yet(sizes, step):
    advice = Advice(sizes, False, "bf16", "adapted", quantized=True, recompute=True)
    for text in (advice.for_weights(), advice.for_pass("--micro_batch_size", 4, trains=True)):
        assert step in text and not (sizes.fsdp and "fsdp.yaml" in text)
        assert not any(flag in text for flag in ("lora", "quantize", "checkpointing", "precision"))


@pytest.mark.parametrize(("config", "edit", "replicas"), [("fsdp", "auto", 8), ("fsdp", "2", 2), ("sharded", "", 1)])
def test_a_number_of_replicas_is_kept_on_any_number_of_nodes(config, edit, replicas, tmp_path, monkeypatch):
    """From slurm.sh's command, through the launcher's environment, to the sizes of the mesh."""
    from accelerate.commands import launch
    from accelerate.utils.launch import prepare_multi_gpu_env

    from tests.support import start

    text = (ROOT / f"accelerate_configs/multi_node_{config}.yaml").read_text()
    (tmp_path / "config.yaml").write_text(text.replace("size: auto", f"size: {edit}"))
    for name, body in {"scontrol": "echo node0", "srun": 'shift 7; printf "%s\\n" "$@" > words'}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NUM_NODES": "8", "SLURM_GPUS_ON_NODE": "4", "SLURM_JOB_NODELIST": "n", "SLURM_JOB_ID": "7"}
    command = (ROOT / "accelerate_configs/slurm.sh", tmp_path / "config.yaml", "run", "recipe.py")
    finish(start("bash", "-c", 'PATH=".:$PATH" exec bash "$@"', "sbatch", *command, cwd=tmp_path, **job))

    words = ["--machine_rank", "1", *(tmp_path / "words").read_text().splitlines()]
    arguments = launch._validate_launch_command(launch.launch_command_parser().parse_args(words))[0]
    for name, value in {**prepare_multi_gpu_env(arguments), "GROUP_WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    sizes = requested_sizes(ParallelConfig(), arguments.num_processes)
    assert (sizes.replicate, sizes.shard) == (replicas, 32 // replicas)
    monkeypatch.setenv("PARALLELISM_CONFIG_DP_REPLICATE_SIZE", "0")
    with pytest.raises(UsageError, match="Give a number of replicas, or auto"):
        launcher.requested_replicas()


@pytest.mark.matrix
def test_ddp_holds_its_gradients_once_and_its_ranks_refuse_together():
    output = finish(start_launcher("cpu_ddp", ROOT / "tests/planning/on_two_ranks.py"))
    assert output.count("all is well") == 2 and "find_unused_parameters" not in output


def test_an_optimizer_that_is_made_later_is_not_counted():
    model = torch.nn.Linear(2, 1)
    before, config = model.weight.detach().clone(), TrainConfig(max_steps=1, batch_size=1)
    options = {"optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.1)}
    Trainer(model, lambda model, batch: model(batch).sum(), [torch.ones(2)], config, **options).fit()
    assert not torch.equal(model.weight, before)
