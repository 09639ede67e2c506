"""Several ranks score as one process does, and train as they would without tasks."""

import pytest

from tests.harness.support import RUN, WRITES, base, of_tasks, write_task, write_tasks
from tests.recipes.support import write_lines
from tests.support import ROOT, final_weights, finish, records, start_launcher
from tests.versions import TENSOR_PARALLEL

SOAK = pytest.mark.soak


def launch(config, processes, flags, name="pretrain", **options):
    command = ["--num_processes", processes, "--mixed_precision", "no", ROOT / f"recipes/{name}.py", *flags.split()]
    return finish(start_launcher(config, *command, CUDA_VISIBLE_DEVICES=""), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "processes", "layout"),
    [
        pytest.param("cpu_fsdp", 2, "", marks=pytest.mark.matrix),
        pytest.param("cpu_ddp", 2, "", marks=SOAK),
        pytest.param("cpu_fsdp", 3, "", marks=SOAK),
        pytest.param("cpu_ddp", 2, "--parallel.tensor 2", marks=[SOAK, TENSOR_PARALLEL]),
        pytest.param("cpu_fsdp", 4, "--parallel.tensor 2", marks=[SOAK, TENSOR_PARALLEL]),
    ],
)
def test_a_layout_gives_the_same_scores(recipe, config, processes, layout):
    """Three rows to a pass give ranks unequal numbers of batches, and `single` leaves all but one with none."""
    base(tie_word_embeddings=True)
    options = "generation_kwargs: {until: [e], max_gen_toks: 6, do_sample: true, temperature: 1.0}\n"
    single = write_task("single", WRITES + options + "process_docs: !function scores.first_two")
    flags = f"{RUN} --max_steps 2 --optim.name sgd --optim.lr 0.01"
    tasks = f"--eval.tasks {write_tasks()},{single} --eval.every 1 --eval.micro_batch_size 3"
    assert recipe(f"{flags} {tasks} --output_dir one") == 0
    launch(config, processes, f"{flags} {layout} {tasks} --output_dir many")
    for found, expected in zip(records("many"), records("one"), strict=True):
        assert of_tasks(expected) and of_tasks(found) == pytest.approx(of_tasks(expected), rel=1e-3)
    launch(config, processes, f"{flags} {layout} --output_dir without")
    assert final_weights("many").equal(final_weights("without"))


@SOAK
def test_a_sharded_quantised_model_with_adapters_scores_as_on_one_process(recipe):
    base(hidden_size=64)
    write_lines("chats.jsonl", [{"prompt": "a" * length, "completion": "b"} for length in range(1, 9)])
    flags = "--model.name base --data.train chats.jsonl --lora.rank 4 --model.quantize nf4 --max_steps 1 --workers 0"
    flags += f" --eval.tasks {write_tasks('pick', 'write')} --eval.micro_batch_size 3"
    assert recipe(f"{flags} --output_dir one", "finetune") == 0
    launch("cpu_fsdp", 2, f"{flags} --output_dir many", "finetune")
    assert of_tasks(records("many")[-1]) == pytest.approx(of_tasks(records("one")[-1]), rel=1e-3)


@SOAK
def test_every_rank_ends_when_a_task_cannot_load(recipe):
    base()
    output = launch("cpu_fsdp", 2, f"{RUN} --eval.tasks gone.yaml --output_dir run", succeeds=False)
    assert output.count("there is no such file") == 1
