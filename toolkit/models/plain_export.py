"""The export of a model that transformers cannot build: its weights, for the class that its owner has."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from toolkit.checkpoint.contents import weights as saved_weights
from toolkit.console import log
from toolkit.errors import UsageError, some
from toolkit.models import export_check
from toolkit.models.export_dtype import rounded
from toolkit.models.export_weights import write_file
from toolkit.models.lm.plain import name_of

NOTE = "module.json"
WEIGHTS = "model.safetensors"


def describe(model: nn.Module, folder: Path) -> None:
    """Write what an export needs to know beside a checkpoint's weights, which have a tied tensor only once."""
    saved = {id(tensor): name for name, tensor in saved_weights(model).items()}
    state = model.state_dict(keep_vars=True)
    tied = {name: saved[id(value)] for name, value in state.items() if saved.get(id(value), name) != name}
    left_out = [name for name, value in state.items() if id(value) not in saved]
    (folder / NOTE).write_text(json.dumps({"class": name_of(model), "tied": tied, "left out": left_out}, indent=2))


def write_bare(folder: Path, weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
    tensors = rounded(weights, dtype)
    write_file(folder / WEIGHTS, tensors)
    export_check.compare_tensors(load_file(folder / WEIGHTS), tensors)


def write_weights(folder: Path, weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
    """Under every name that `load_state_dict` asks for."""
    note = json.loads((folder / NOTE).read_bytes())
    write_bare(folder, {**weights, **{name: weights[first] for name, first in note["tied"].items()}}, dtype)
    if note["left out"]:
        log.warning(
            "The export lacks %s: a LoRA base's weights, or state that is no tensor. Load it with strict=False.",
            some(note["left out"]),
        )


def refuse_to_load(flag: str, folder: Path) -> None:
    """Where transformers is asked for such an export."""
    if (folder / NOTE).is_file() and not (folder / "config.json").exists():
        name = json.loads((folder / NOTE).read_bytes())["class"]
        raise UsageError(
            f"{flag} {folder} holds the weights of a {name}, which only your own code can build. Build it in Python, "
            f"and call its load_state_dict(safetensors.torch.load_file({str(folder / WEIGHTS)!r}))."
        )
