"""Settings as the real recipes resolve them, without a run."""

import runpy
import shlex
from functools import cache

from tests.support import ROOT
from toolkit.flags import CommandLine

PRESETS = ROOT / "recipes/configs"


@cache
def _recipe(name):
    return runpy.run_path(str(ROOT / "recipes" / f"{name}.py"))


def command_line(flags, name="pretrain"):
    argv = shlex.split(flags) if isinstance(flags, str) else flags
    return CommandLine(_recipe(name)["Config"], argv, _recipe(name)["DEFAULTS"])


def resolved(flags, name="pretrain"):
    return command_line(flags, name).config()


def from_file(tmp_path, text, flags="", name="pretrain"):
    path = tmp_path / "run.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return resolved(f"--config {path} {flags}", name)


def at(config, name):
    for part in name.split("."):
        config = config[part] if isinstance(config, dict) else getattr(config, part)
    return config
