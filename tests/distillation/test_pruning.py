"""`--student.size`, against plain transformers."""

import re
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.distillation.support import AUTO, CLASSES, SGD, loaded, words, write_pairs, write_texts
from tests.recipes.support import QUICK, save_model, tokenizer, write_lines
from tests.support import ROOT, final_weights, prose, records
from toolkit import TrainConfig, Trainer, UsageError
from toolkit.cli import main as toolkit
from toolkit.core.runner import Runner
from toolkit.data import Corpus, DataConfig
from toolkit.models import ModelConfig, StudentConfig, TeacherConfig, load_student, students
from toolkit.models.pruning import choosing
from toolkit.models.pruning.importance import Importance
from toolkit.tasks import CausalLM

GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 256}
# The model's fields, its layers, the matrix that takes a layer's neurons, and the recipe.
FAMILIES = {
    **dict.fromkeys(
        ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"],
        (GROUPED, "model.layers", "mlp.down_proj", "distill"),
    ),
    "phi3": ({"intermediate_size": 64, "pad_token_id": 256}, "model.layers", "mlp.down_proj", "distill"),
    "phi": ({"intermediate_size": 32}, "model.layers", "mlp.fc2", "distill"),
    "gpt2": ({}, "transformer.h", "mlp.c_proj", "distill"),
    "bert": ({"pad_token_id": 256, **CLASSES}, "bert.encoder.layer", "output.dense", "classify"),
    "distilbert": ({"hidden_dim": 64, **CLASSES}, "distilbert.transformer.layer", "ffn.lin2", "classify"),
}
UNTRAINED = f"--teacher.name teacher --optim.lr 0 --max_steps 1 --data.holdout 0 --output_dir run {QUICK}"
TEXT = "--data.train prose.txt --data.seq_len 64"


def block_parameters(model, stack):
    return sum(each.numel() for each in model.get_submodule(stack).parameters())


@torch.no_grad()
def importances(teacher, stack, output, inputs):
    """Each text alone: for each layer, one minus the mean cosine, and the root mean square of each neuron."""
    layers = teacher.get_submodule(stack)
    cosines, activations, hooks = [[] for _ in layers], [[] for _ in layers], []
    for layer, own, acts in zip(layers, cosines, activations, strict=True):

        def after(module, args, result, own=own):
            result = result[0] if isinstance(result, tuple) else result
            own.append(torch.cosine_similarity(args[0][0], result[0]))

        hooks.append(layer.register_forward_hook(after))
        hooks.append(
            layer.get_submodule(output).register_forward_pre_hook(lambda _, a, acts=acts: acts.append(a[0][0]))
        )
    for ids in inputs:
        teacher(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    by_layer = torch.stack([1 - torch.cat(own).mean() for own in cosines])
    return by_layer, [torch.cat(acts).square().mean(0).sqrt() for acts in activations]


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_student_is_its_teacher_without_the_least_important_layers_and_neurons(recipe, monkeypatch, kind):
    fields, stack, output, name = FAMILIES[kind]
    auto = "CausalLM" if name == "distill" else "SequenceClassification"
    save_model("teacher", kind, auto, noise=0.1, num_hidden_layers=5, **fields)
    inputs = [list(words(number).encode()) for number in range(12)]
    if name == "distill":  # A row's last token is only a target.
        write_lines("rows.jsonl", [{"input_ids": [*ids, 1]} for ids in inputs])
        monkeypatch.setattr("toolkit.data.holds_conversations", lambda config: True)
    else:
        write_lines("rows.jsonl", [{"input_ids": ids, "label": number % 3} for number, ids in enumerate(inputs)])
    shapes = students.shapes_of_size
    monkeypatch.setattr(students, "shapes_of_size", lambda *given: [next(s for s in shapes(*given) if s.depth == 4)])
    assert recipe(f"{UNTRAINED} --student.size 0.7 --data.train rows.jsonl", name) == 0

    teacher, student = loaded("teacher", name), loaded("run/model", name)
    assert type(student) is type(teacher)
    assert block_parameters(student, stack) / block_parameters(teacher, stack) == pytest.approx(0.7, abs=0.01)
    by_layer, by_neuron = importances(teacher, stack, output, inputs)
    matrix = student.get_submodule(f"{stack}.0.{output}").weight
    width = matrix.shape[0 if kind == "gpt2" else 1]
    assert width < len(by_neuron[0])
    for number, layer in enumerate(teacher.get_submodule(stack)):
        mask = torch.zeros_like(by_neuron[number]).index_fill(0, by_neuron[number].topk(width).indices, 1)
        layer.get_submodule(output).register_forward_pre_hook(lambda _, args, mask=mask: args[0] * mask)
    skipped = teacher.get_submodule(stack)[int(by_layer.argmin())]
    skipped.register_forward_hook(lambda _, args, out: (args[0], *out[1:]) if isinstance(out, tuple) else args[0])
    ids = torch.tensor([list(b"another text")])
    torch.testing.assert_close(student(ids).logits, teacher(ids).logits, atol=1e-5, rtol=1e-4)


@pytest.fixture
def distill(recipe):
    save_model("teacher", noise=0.1, num_hidden_layers=6)
    return lambda flags: recipe(flags, "distill")


def printed_shapes(text):
    rows = re.findall(r"^ +(\d+) +(\d+) +([\d.]+) +([\d.]+) *(.*)$", text, re.MULTILINE)
    return [(int(layers), int(neurons), float(size), float(loss), note) for layers, neurons, size, loss, note in rows]


def test_auto_prints_its_shapes_and_takes_the_lowest_loss(distill, capsys):
    rows = write_pairs(count=9)
    assert distill(f"{UNTRAINED} --student.size 0.5 --data.train pairs.jsonl") == 0
    whole, *shapes = printed_shapes(capsys.readouterr().out)
    assert [shape[0] for shape in shapes] == [6, 5, 4, 3] and all(abs(shape[2] - 0.5) < 0.01 for shape in shapes)
    (chosen,) = [shape for shape in shapes if shape[4] == "chosen"]
    assert chosen[3] == min(shape[3] for shape in shapes)
    config = loaded("run/model").config
    assert (config.num_hidden_layers, config.intermediate_size) == chosen[:2]

    def loss_of(folder):
        total = count = 0
        for row in rows:
            prompt = [257, *b"user\n", *row["prompt"].encode(), 258, 10, 257, *b"assistant\n"]
            answer = [*row["completion"].encode(), 258]
            labels = torch.tensor([[-100] * len(prompt) + answer])
            total += loaded(folder)(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
            count += len(answer)
        return total / count

    assert [whole[3], chosen[3]] == pytest.approx([loss_of("teacher"), loss_of("run/model")], abs=1e-3)


@pytest.mark.parametrize(("prune", "shape"), [("depth", (3, 64)), ("width", (6, 10))])
def test_one_way_to_cut(distill, prune, shape):
    assert distill(f"{UNTRAINED} {TEXT} --student.size 0.5 --student.prune {prune}") == 0
    config = loaded("run/model").config
    assert (config.num_hidden_layers, config.intermediate_size) == shape
    card = Path("run/model/README.md").read_text()
    assert f"Base: `teacher`, pruned by importance to {shape[0]} of 6 layers" in card
    assert "# A student of teacher" in card and "from scratch" not in card


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("gpt_neox", {"intermediate_size": 64}),
        ("mixtral", {**GROUPED, "num_local_experts": 4}),
        ("opt", {"ffn_dim": 64}),
    ],
)
def test_another_family_is_cut_by_depth_with_a_notice(recipe, capsys, kind, fields):
    save_model("teacher", kind, noise=0.1, num_hidden_layers=4, **fields)
    assert recipe(f"{UNTRAINED} {TEXT} --student.size 0.5", "distill") == 0
    assert "can be cut, and not its MLP neurons" in capsys.readouterr().err
    assert loaded("run/model").config.num_hidden_layers == 2


LINEAR = {f"linear_{name}": 8 for name in ("num_value_heads", "num_key_heads", "key_head_dim", "value_head_dim")}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 8}


@pytest.mark.parametrize(
    ("kind", "fields", "ranks", "kept"),
    [
        ("modernbert", {**CLASSES, "intermediate_size": 32, "pad_token_id": 256}, [0, 3, 2, 1], "0, 1"),
        ("gemma4_text", {**GROUPED, **ALTERNATING, "hidden_size_per_layer_input": 0}, [3, 1, 2, 0], "0, 3"),
        ("qwen3_5_text", {**GROUPED, **LINEAR}, [1, 3, 2, 0], "1, 3"),
    ],
)
def test_the_layers_that_an_architecture_needs_stay(recipe, monkeypatch, capsys, kind, fields, ranks, kept):
    """A first layer with no norm, a last one of full attention, and a hybrid's only attention."""
    name, data = ("classify", "--data.train texts.jsonl") if kind == "modernbert" else ("distill", TEXT)
    save_model("teacher", kind, AUTO[name], noise=0.05, num_hidden_layers=4, **fields), write_texts()
    monkeypatch.setattr(choosing, "measure_importance", lambda *_: Importance(np.divide(ranks, 4), np.empty((4, 0))))
    assert recipe(f"{UNTRAINED} {data} --student.size 0.5 --batch_size 1", name) == 0
    assert f"(layers {kept} of teacher)" in capsys.readouterr().out
    student, ids = loaded("run/model", name), torch.tensor([[1, 2, 3]])
    assert name == "classify" or student.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (1, 5)


def test_layers_that_share_their_weights_are_refused_at_once(recipe, capsys):
    (
        save_model("teacher", "albert", AUTO["classify"], intermediate_size=32, num_hidden_layers=4, **CLASSES),
        write_texts(),
    )
    assert recipe(f"{UNTRAINED} --data.train texts.jsonl --student.size 0.5", "classify") == 2
    printed = capsys.readouterr()
    assert "Give a smaller model as --model.name" in printed.err and "Ranking" not in printed.out


def test_a_stream_is_trained_on_from_its_start(distill):
    flags = f"--teacher.name teacher {TEXT} --data.streaming --data.holdout 0 --batch_size 32 --epochs 1 {SGD}"
    flags += " --schedule.name constant --schedule.warmup_steps 0"
    assert distill(f"{flags} --student.size 1 --output_dir measured") == 0
    assert distill(f"{flags} --student.layers 6 --output_dir plain") == 0
    assert len(records("plain")) > 2 and torch.equal(final_weights("measured"), final_weights("plain"))


def test_a_resume_and_a_branch_get_the_same_student_without_measuring(distill, monkeypatch, capsys):
    flags = f"--teacher.name teacher --student.size 0.6 {TEXT} --max_steps 4 {SGD}"
    assert distill(f"{flags} --output_dir whole") == 0 and distill(f"{flags} --stop_after 2 --output_dir run") == 0
    shutil.copytree("run/checkpoints/step-00000002", "saved")
    monkeypatch.delattr(students, "choose_cut")
    assert distill("--output_dir run") == 0 and torch.equal(final_weights("run"), final_weights("whole"))
    Path("other.txt").write_text(prose(3000, seed=5))
    assert (
        distill("--checkpoint.resume saved --data.train other.txt --checkpoint.restart_data --output_dir branch") == 0
    )
    shutil.rmtree("run/checkpoints")
    assert distill("--output_dir run --eval.only --data.test other.txt") == 0
    assert distill("--output_dir whole --student.size 0.5 --max_steps 6") == 2
    assert "was cut with --student.size 0.6 --student.prune auto" in capsys.readouterr().err


def test_from_python_a_resume_keeps_the_student_too(distill, monkeypatch):
    def fit(steps):
        config = TrainConfig(max_steps=steps, output_dir="run", batch_size=2)
        data = Corpus(DataConfig(train="prose.txt", seq_len=32)).prepare(tokenizer())
        how = ModelConfig(), StudentConfig(size=0.6), TeacherConfig("teacher"), tokenizer(), config
        model = load_student(*how, data=data)
        return Trainer(model, CausalLM(), data.train, config, collate=data.collate).fit()["step"]

    assert fit(1) == 1
    monkeypatch.delattr(students, "choose_cut")
    assert fit(2) == 2
    with pytest.raises(UsageError, match="in Python, data="):
        load_student(ModelConfig(), StudentConfig(size=0.6), TeacherConfig("teacher"), tokenizer(), TrainConfig())


@pytest.mark.parametrize(
    "data",
    [
        f"{TEXT} --data.streaming",
        "--data.train.a.path prose.txt --data.train.a.weight 1 --data.train.b.path b.txt --data.train.b.weight 3",
        "--data.train prompts.jsonl --kd.on_policy 1 --kd.max_new_tokens 2",
        f"{TEXT} --teacher.top_k 8 --teacher.cache cache --precision bf16",
    ],
)
def test_any_training_data_can_choose_it(distill, capsys, data):
    Path("b.txt").write_text(prose(2000, seed=3))
    write_pairs("prompts.jsonl", answered=lambda number: False)
    assert distill(f"{UNTRAINED} --student.size 0.6 --batch_size 2 {data}") == 0
    losses = [shape[3] for shape in printed_shapes(capsys.readouterr().out)]
    assert len(set(losses)) == len(losses) > 2


def test_it_is_scored_before_training_beside_a_validation_set(distill):
    flags = f"--teacher.name teacher --student.size 0.6 {TEXT} --data.validation b.txt {QUICK}"
    Path("b.txt").write_text(prose(200, seed=3))
    assert distill(f"{flags} --precision bf16 --eval.only --output_dir half") == 0  # It must leave no trace.
    assert distill(f"{flags} --eval.only --output_dir only") == 0
    assert distill(f"{flags} --eval.at_start --max_steps 1 --output_dir run") == 0
    assert records("only")[0]["eval/validation/loss"] == records("run")[0]["eval/validation/loss"]


def test_rows_without_labels_are_judged_by_the_teachers_class(recipe, capsys):
    save_model("teacher", "bert", "SequenceClassification", noise=0.3, num_hidden_layers=4, pad_token_id=256, **CLASSES)
    rows = write_texts(labelled=lambda number: False)
    assert recipe(f"{UNTRAINED} --student.size 0.5 --data.train texts.jsonl", "classify") == 0
    (chosen,) = [shape for shape in printed_shapes(capsys.readouterr().out) if shape[4] == "chosen"]
    inputs = [torch.tensor([list(row["text"].encode())]) for row in rows]
    teacher, student = loaded("teacher", "classify"), loaded("run/model", "classify")
    losses = [student(ids, labels=teacher(ids).logits.argmax(1)).loss.item() for ids in inputs]
    assert chosen[3] == pytest.approx(sum(losses) / len(losses), abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{TEXT} --student.size 0.2 --student.prune width", "cannot be reached by width"),
        (f"{TEXT} --student.size 80", "--student.size must be at most 1"),
        (f"{TEXT} --student.size 0.5 --student.layers 2", "Drop one"),
        (f"{TEXT} --student.size 0.5 --model.name teacher", "stands in place of --model.name"),
        (f"{TEXT} --student.layers 2 --student.prune depth", "has no effect without --student.size"),
        ("--student.size 0.5 --data.test prose.txt --eval.only", "is chosen on training rows. Give --data.train"),
    ],
)
def test_mistakes(distill, capsys, flags, message):
    assert distill(f"--teacher.name teacher {flags}") == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("size", [0.01, 0.12, 0.19, 1])
def test_the_smallest_and_largest_sizes_come_as_near_as_they_can(distill, capsys, size):
    assert distill(f"{UNTRAINED} {TEXT} --student.size {size}") == 0
    share = block_parameters(loaded("run/model"), "model.layers") / block_parameters(loaded("teacher"), "model.layers")
    assert share == pytest.approx(max(size, 0.074), abs=0.01)
    assert ("The nearest that this teacher comes" in capsys.readouterr().err) == (size == 0.01)


def test_only_one_model_is_held_at_a_time_and_none_afterwards(distill, monkeypatch):
    held, most = weakref.WeakSet(), []

    class Counted(Runner):
        def __init__(self, model, **options):
            held.add(model)
            most.append(len(held))
            super().__init__(model, **options)

    monkeypatch.setattr(choosing, "Runner", Counted)
    data = Corpus(DataConfig(train="prose.txt", seq_len=32)).prepare(tokenizer())
    load_student(
        ModelConfig(), StudentConfig(size=0.5), TeacherConfig("teacher"), tokenizer(), TrainConfig(), data=data
    )
    assert most == [1] * 5 and not held


def test_a_plan_takes_the_deepest_shape(distill, capsys):
    flags = (
        "--teacher.name teacher --student.size 0.5 --data.seq_len 32 --kd.hidden_weight 1 --kd.on_policy 0.5 --cpus 1"
    )
    toolkit(["plan", str(ROOT / "recipes/distill.py"), *flags.split()])
    planned = capsys.readouterr().out
    assert distill(f"{UNTRAINED} {TEXT} --student.size 0.5 --student.prune width") == 0
    assert f"all 6 layers of teacher: {loaded('run/model').num_parameters() / 1000:.1f}k parameters" in planned
