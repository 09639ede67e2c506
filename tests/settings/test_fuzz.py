"""Whatever is typed, the outcome is settings or our own error. Settings that are taken can be stored and read back."""

import random
from contextlib import suppress

import pytest

from tests.settings.support import PRESETS, command_line, resolved
from toolkit import UsageError
from toolkit.experiment.command import Command
from toolkit.experiment.record import config_text
from toolkit.flags import flags_of
from toolkit.optim.optimizers import resolve_optimizer
from toolkit.optim.schedules import resolve_schedule
from toolkit.settings import flat
from toolkit.yaml_text import BadYaml, dump_yaml, parse_yaml, untyped

RECIPES = ("pretrain", "finetune", "dpo", "seq2seq", "classify", "distill")
SCALARS = ["0", "1", "2", "-1", "0.5", "1e-3", "1e999", "9" * 5000, "0100", "0x1F", "1:30", "2024-13-45", ".nan", "٣"]
SCALARS += ["true", "no", "null", "~", "''", "a", "a,b", "2-5", "sgd", "muon", "wsd", "StepLR", "jsd", "auto", "loss"]
SCALARS += ["math.pi", "math.sqrt", "a.", ".a", ":", "~nobody-at-all", "x" * 300 + ".y", "hex", "s3://a:b@c/d", "é"]
SCALARS += [r'"\0"', r'"\ud800"', r'"\UFFFFFFFF"', "!!binary a", "!!int a", "&a a", "*a", "[]", "{}", "%s", "2" * 400]
KEYS = ["a", "b", "path", "weight", "1", "01", "9", "eps", "lr", "split", "encoding", "vocab_size", "<<", "''", "null"]
MARKS = [*"[]{}:,-?&*!|>'\"#%@\t\n .\\\0", "<<: ", "\n---\n", "\n  ", "%YAML 1.3\n", "%YAML 2.0\n", "\ufeff", "\x85"]


def value(rng, depth=0):
    kind = rng.random()
    if kind < 0.75 or depth > 2:
        return rng.choice(SCALARS)
    items = [value(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    if kind < 0.85:
        return f"[{', '.join(items)}]"
    return "{" + ", ".join(f"{rng.choice(KEYS)}: {item}" for item in items) + "}"


def setting(rng, flags):
    maps = [flag for flag in flags if flag.takes(dict)]
    if rng.random() < 0.35:
        return ".".join([rng.choice(maps).name, *rng.choices(KEYS, k=rng.randint(0, 2))]), value(rng)
    flag = rng.choice(flags)
    return flag.name, value(rng) if rng.random() < 0.6 else str(flag.default)


def damaged(rng, text):
    for _ in range(rng.choice([0, 0, 0, 1, 3])):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(["", *MARKS]) + text[at + rng.randint(0, 2) :]
    return text


def attempt(rng, folder):
    name = rng.choice(RECIPES)
    flags, argv = list(flags_of(resolved("", name))), []
    for number in range(rng.randint(0, 2)):
        lines = [rng.choice(sorted(PRESETS.glob("*.yaml"))).read_text()] if rng.random() < 0.2 else []
        for key, text in (setting(rng, flags) for _ in range(rng.randint(0, 2))):
            section, _, rest = key.partition(".")
            lines.append(f"{section}:\n  {rest}: {text}" if rest and rng.random() < 0.5 else f"{key}: {text}")
        (folder / f"{number}.yaml").write_text(damaged(rng, "\n".join(lines or ["seed: 1"])))
        argv += ["--config", str(folder / f"{number}.yaml")]
    for key, text in (setting(rng, flags) for _ in range(rng.randint(0, 2))):
        argv += [damaged(rng, word).replace("\0", "") for word in (f"--{key}", text)]
    try:
        line = command_line(argv, name)
        Command.of(line.defaults, line.given())
        config = line.config()
        resolve_optimizer(config.optim), resolve_schedule(config.schedule)
    except UsageError:
        return False
    (folder / "stored.yaml").write_text(config_text(config))
    assert repr(flat(resolved(["--config", str(folder / "stored.yaml")], name))) == repr(flat(config)), argv
    return True


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 4000), marks=pytest.mark.soak)], ids=str)
def test_the_outcome_is_settings_or_our_own_error(tmp_path, seeds):
    taken = 0
    for seed in seeds:
        try:
            taken += attempt(random.Random(seed), tmp_path)
        except Exception as error:
            error.add_note(f"With seed {seed}.")
            raise
    assert 0.1 < taken / len(seeds) < 0.9


@pytest.mark.parametrize("rounds", [1000, pytest.param(200_000, marks=pytest.mark.soak)])
def test_any_text_is_read_or_refused(rounds):
    rng, read = random.Random(rounds), 0
    pieces = [*MARKS, *KEYS, *(text for text in SCALARS if len(text) < 20), "a: ", "\n- ", "? ", "&a ", "*a ", "|\n "]
    for _ in range(rounds):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 12)))
        with suppress(BadYaml):
            plain = untyped(parse_yaml(text.encode()))
            assert repr(untyped(parse_yaml(dump_yaml({"a": plain})))) == repr({"a": plain}), text
            read += 1
    assert 0.1 < read / rounds < 0.9
