"""YAML changes nothing that was typed, loses no key, and has limits."""

import random

import pytest
import torch
import yaml

from tests.settings.support import at, from_file, resolved
from tests.support import ROOT
from toolkit import UsageError
from toolkit.experiment.record import config_text
from toolkit.optim import build_optimizer
from toolkit.settings import flat
from toolkit.yaml_text import MAX_BYTES, MAX_DEPTH, MAX_VALUES

NAMES = ["2024_01_05", "0100", "1.10", "1:30:00", "2024-01-05", "1e3", "no", "On", "true", "0x1F", "=", ".inf", "+1"]


@pytest.mark.parametrize("text", NAMES)
def test_a_name_stays_as_typed(tmp_path, text):
    config = from_file(
        tmp_path,
        f"output_dir: {text}\ndata:\n  labels: [{text}, b]\n  train: {text}\n  test: [{text}, {text}]\n"
        f"  validation: {{a: {{path: {text}, text_column: x}}}}",
        name="classify",
    )
    assert (config.output_dir, config.data.labels) == (text, [text, "b"])
    assert (config.data.train, config.data.test) == (text, [text] * 2)
    assert config.data.sources("validation")["a"].path == text
    config = resolved(f"--data.labels [{text},b] --data.train.a {text} --data.test [{text}]", "classify")
    assert (config.data.labels, config.data.train, config.data.test) == ([text, "b"], {"a": text}, [text])


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("max_steps: 0100", "max_steps", 100),
        ("max_steps: 10_000", "max_steps", 10_000),
        ("max_steps: 1e4", "max_steps", 10_000),
        ("seed: 9007199254740993", "seed", 2**53 + 1),
        ("optim: {lr: 1e-3}", "optim.lr", 0.001),
        ("shuffle: no", "shuffle", False),
        ("skip_batches: 010", "skip_batches", "010"),
        ("optim: {args: {eps: 1e-6, betas: [.8, 0.90]}}", "optim.args", {"eps": 1e-6, "betas": [0.8, 0.9]}),
        ("model.overrides: {a: 0100, b: 32_768, c: False}", "model.overrides", {"a": 100, "b": 32768, "c": False}),
        ("model.overrides: {a: 2024_01_05, b: 1:30}", "model.overrides", {"a": "2024_01_05", "b": "1:30"}),
        ("model.overrides: {a: 2024-01-05, b: ~}", "model.overrides", {"a": "2024-01-05", "b": None}),
        ("model.overrides: {a: '5', b: !!str 5, c: 'no'}", "model.overrides", {"a": "5", "b": "5", "c": "no"}),
        ("data.train: {1.10: a, 007: b, no: c}", "data.train", {"1.10": "a", "007": "b", "no": "c"}),
        ("data.train.a: {path: x, weight: {1: 0.20, 9: 1e-1}}", "data.train.a.weight", {1: 0.2, 9: 0.1}),
        ("%YAML 1.1\n---\nmax_steps: 0100", "max_steps", 100),
        ("schedule:\nmax_steps: 1", "schedule.name", "cosine"),
        ("optim.lr: 1\noptim: {weight_decay: 2}", "optim.lr", 1.0),
        ("data.test: {a: &a {path: x, split: s}, b: {<<: *a, path: z}}", "data.test.b", {"path": "z", "split": "s"}),
        ("\ufeffmax_steps: 5\r\nseed: 3\r\n---\r\n", "seed", 3),
        ("max_steps: 5".encode("utf-16"), "max_steps", 5),
    ],
)
def test_values(tmp_path, text, name, value):
    assert repr(at(from_file(tmp_path, text), name)) == repr(value)


@pytest.mark.parametrize("text", ["Be brief: one line # or two", "- a", "*a", "&a b", "!x", "| a", '"Hi" I said', ""])
def test_the_text_of_a_flag_is_not_read_as_yaml(text):
    assert resolved([f"--model.overrides.a={text}"]).model.overrides == {"a": text}


def test_a_templates_argument_prints_as_it_was_typed(tmp_path):
    text = "data.template_args: {version: 1.10, agent: 007, day: 2025-01-01, budget: 0, rate: 0.5, think: false}"
    expected = {"version": "1.10", "agent": "007", "day": "2025-01-01", "budget": 0, "rate": 0.5, "think": False}
    assert repr(from_file(tmp_path, text, name="finetune").data.template_args) == repr(expected)
    with pytest.raises(UsageError, match="--data.template_args has no, which could be a switch or text"):
        resolved("--data.template_args.think no", "finetune")


def test_brackets_in_a_prompt_or_a_glob_are_text():
    config = resolved(["--sample.prompts", "[INST] Hi [/INST]", "--data.train", "[ab].txt"])
    assert (config.sample.prompts, config.data.train) == ("[INST] Hi [/INST]", "[ab].txt")
    with pytest.raises(UsageError, match="--optim.args.betas: not valid YAML"):
        resolved("--optim.args.betas [0.9,")


def test_no_is_never_taken_for_true(tmp_path):
    config = from_file(tmp_path, "optim: {args: {amsgrad: no, maximize: on, foreach: off}}")
    defaults = build_optimizer(torch.nn.Linear(1, 1), config.optim).defaults
    assert (defaults["amsgrad"], defaults["maximize"], defaults["foreach"]) == (False, True, False)
    with pytest.raises(UsageError, match="--optim.args.amsgrad must be true or false"):
        build_optimizer(torch.nn.Linear(1, 1), resolved("--optim.args.amsgrad nope").optim)
    with pytest.raises(UsageError, match="run.yaml: model.overrides has no, .* Write false, or 'no'"):
        from_file(tmp_path, "model: {overrides: {tie_word_embeddings: no}}")


def bomb(levels=9):
    rows = [f"  k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, levels)]
    return "\n".join(["optim.args:", "  k0: &k0 [a, a]", *rows])


def tower(levels):
    return "\n".join(["optim.args:", "  k0: &k0 [a]", *(f"  k{n}: &k{n} [*k{n - 1}]" for n in range(1, levels))])


REFUSED = {
    "section": ("optim:\n  lr: 1\nmax_steps: 1\noptim:\n  name: sgd", "optim is given twice, on line 1 and line 4"),
    "key": ("optim:\n  lr: 1\n  'lr': 1", "optim.lr is given twice, on line 2 and line 3"),
    "dotted": ("optim.lr: 1\noptim:\n  name: sgd\n  lr: 2", "optim.lr is given twice, on line 1 and line 4"),
    "inner": (
        "optim:\n  args:\n    eps: 1\n  args.eps: 2",
        "optim.args.eps is given twice, on line 3 and line 4",
    ),
    "path and map": ("data.train: a\ndata.train.b: c", "data.train is given twice, on line 1 and line 2"),
    "map and path": ("data.train.b: c\ndata: {train: a}", "data.train is given twice, on line 1 and line 2"),
    "source": ("data.train:\n  1: a\n  '1': b", "data.train.1 is given twice, on line 2 and line 3"),
    "source, quoted first": ("data.train:\n  '1': a\n  1: b", "data.train.1 is given twice, on line 2 and line 3"),
    "step": ("data.train.a: {path: a, weight: {1: 1, 01: 2}}", "has one key twice"),
    "clock": ("time_limit: 1:30:00", "time_limit must be a number, not '1:30:00'"),
    "documents": ("seed: 1\n---\nseed: 2", "line 3: a second document"),
    "tag": ("seed: !!python/object/apply:os.getpid []", "line 1: a tag"),
    "section as a value": ("optim: sgd", "optim must be a section"),
    "bomb": (bomb(), f"more than {MAX_VALUES:,} values"),
    "long aliases": (f"optim.args: {{a: &a {'x' * 50_000}, b: [{'*a, ' * 99}]}}", "with each alias written out"),
    "itself": ("optim.args: &a {b: *a}", "an alias stands inside what it refers to"),
    "deep": ("optim.args: " + "[" * 600 + "]" * 600, f"nested more than {MAX_DEPTH} deep"),
    "deep by aliases": (tower(MAX_DEPTH), f"nested more than {MAX_DEPTH} deep"),
    "deep by dots": ("? optim.args" + ".a" * 5000 + "\n: 1", f"nested more than {MAX_DEPTH} deep"),
    "large": ("#" * (MAX_BYTES + 1), "more than 4 MB"),
    "latin-1": ("data.train: café".encode("latin-1"), "not UTF-8"),
}


@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_what_is_refused(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        from_file(tmp_path, text)


def test_what_is_within_the_limits_is_read(tmp_path):
    assert len(from_file(tmp_path, bomb(4)).optim.args["k3"]) == 9
    assert len(from_file(tmp_path, tower(MAX_DEPTH - 2)).optim.args) == MAX_DEPTH - 2


def test_a_flags_value_has_the_same_rules():
    with pytest.raises(UsageError, match="--optim.args: eps is given twice"):
        resolved("--optim.args '{eps: 1, eps: 2}'")
    with pytest.raises(UsageError, match="nested more than"):
        resolved(["--optim.args.a", "[" * 600 + "]" * 600])


def test_the_last_of_a_repeated_flag_counts_and_that_is_said(said):
    assert resolved("--seed 1 --seed 1").seed == 1 and not said()
    assert resolved("--data.train a --data.train b").data.train == "b" and "--data.train is given more" in said()
    assert resolved("--optim.args.a 1 --optim.args '{a: 2, b: 2}' --optim.args.a 3").optim.args == {"a": 3, "b": 2}


PIECES = [*NAMES, "08", "0o7", "-.5", "y", "null", "~", "<<", " ", "\n", "\t", "\u2028", "é", "😀", "\x1b"]
PIECES += [*"'\"#:-?[]{},&*!|>%@`\\._", "word " * 30]


def random_value(rng, depth=0):
    kind = rng.randrange(6 if depth < 2 else 4)
    if kind < 2:
        return "".join(rng.choices(PIECES, k=rng.randint(0, 3)))
    if kind < 4:
        return rng.choice([None, True, False, 0, -7, 2**70, 1e-6, 1e22, 0.1, -0.0, float("inf"), rng.random()])
    items = [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    return items if kind == 4 else {rng.choice([*PIECES, 1, 20]): item for item in items}


@pytest.mark.parametrize("writer", ["ours", "format 1"])
def test_a_stored_config_reads_back_to_the_same_values(tmp_path, writer):
    """The first release wrote with PyYAML, and other tools still read with it."""
    rng, config = random.Random(writer), resolved("")
    config.optim.args = {f"k{n}": random_value(rng) for n in range(400)}
    config.model.overrides = {f"k{n}": random_value(rng) for n in range(400)}
    config.sample.prompts = config.data.train = config.data.columns = PIECES
    if writer == "ours":
        config.log.project = "a\x85b"  # Which PyYAML cannot write so that it reads back.
        text = config_text(config)
        assert repr(yaml.safe_load(text)) == repr(config.to_dict())
    else:
        for values in (config.optim.args, config.model.overrides):  # The release, too, read that text as a number.
            values.update({key: 0 for key, value in values.items() if "1e3" in repr(value)})
        text = "# toolkit config format 1\n" + yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True)
    written = flat(config)
    for name, value in flat(from_file(tmp_path, text)).items():
        assert repr(value) == repr(written[name]), name


@pytest.mark.parametrize(("run", "name"), [("stream", "pretrain"), ("lora", "finetune"), ("cached", "distill")])
def test_the_releases_configs_keep_every_value(run, name):
    path = ROOT / "tests/released/0.1.0/stored" / run / "config.yaml"
    config = resolved(f"--config {path}", name).to_dict()
    for key, value in yaml.safe_load(path.read_bytes()).items():
        assert ({each: config[key][each] for each in value} if isinstance(value, dict) else config[key]) == value
