"""How format 1 knew weights and exports."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open

from toolkit.distributed.deferred import Sources, in_parts


def export_note(note: Any, model: Path) -> dict[str, Any]:
    """The note of a run's export. Format 1 did not list its files, so they are told by their names."""
    if isinstance(note, dict):
        return note
    weights = r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    ours = rf"{weights}|\w*config\.json|tokenizer\.json|chat_template\.jinja"
    files = [path.name for path in model.glob("*") if re.fullmatch(ours, path.name)]
    step, last, lora = note or (None, None, None)
    return {"step": step, "last step": last, "lora": lora and json.loads(lora), "files": files}


def sampled_weights(model: Any) -> str:
    """How format 1 knows pretrained weights: by 64 values of each matrix below the head."""
    digest, sources = hashlib.sha256(), Sources(model)
    for name, parameter in sorted(getattr(model, "base_model", model).named_parameters()):
        if parameter.ndim > 1 and "pooler" not in name:
            step, passed = max(1, parameter.numel() // 64), 0
            for part in in_parts(sources[parameter], parameter.shape):
                sample = part.flatten()[-passed % step :: step].to(parameter.dtype)
                digest.update(sample.bfloat16().float().cpu().numpy().tobytes())
                passed += part.numel()
    return digest.hexdigest()[:12]


def unindexed_tensors(folder: Path, files: Iterable[str]) -> Iterator[tuple[int, dict[str, tuple[str, Any]]]]:
    """Format 1 has no index. Each file's rank, with the type and the piece of each tensor, from its own header."""
    types: dict[str, str] = {}
    for name in files:
        with safe_open(folder / name, "pt") as file:
            pieces = json.loads(file.metadata()["pieces"])
            types |= {key: str(file.get_tensor(key).dtype).removeprefix("torch.") for key in pieces.keys() - types}
        yield int(Path(name).stem.rpartition("-")[2]), {key: (types[key], piece) for key, piece in pieces.items()}


def engine_weights(state: Path) -> dict[str, Any] | None:
    """The weights in a folder that `save_state` wrote while it had only the model of an Engine, under its root."""
    path = state / "model.safetensors"
    if not path.is_file():
        return None
    with safe_open(path, "pt") as file:
        return {name.removeprefix("module.").removeprefix("model."): file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
