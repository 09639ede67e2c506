"""LoRA through peft. The adapters go into the model itself, so everything else treats it as it would without them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from toolkit import migration
from toolkit.console import log
from toolkit.core import seeds
from toolkit.core.folder import RunFolder
from toolkit.errors import UsageError, import_extra
from toolkit.models.loading import ModelConfig, loading
from toolkit.models.pretrained import architecture_name, weights_digest
from toolkit.settings import Settings, setting

NOTE = "lora.json"


@dataclass
class LoraConfig(Settings):
    rank: int = setting(0, minimum=0)
    """Train adapters of this rank and freeze the rest; 0 trains every weight."""
    alpha: float | None = setting(None, minimum=0)
    """An adapter's output is scaled by alpha / rank. Unset: twice the rank."""
    dropout: float = setting(0.0, minimum=0, below=1)
    """Dropout on the adapters' inputs."""
    targets: list[str] = setting(list)
    """Names of the layers to adapt, as in q_proj,v_proj. Unset: every linear layer but the head."""
    export: Literal["merged", "adapter"] = setting("merged", neutral=True)
    """Export a whole model with the adapters merged in, or only the adapters, for peft to load."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need(self.rank > 0, "--lora.rank", "alpha", "dropout", "targets", "export")


def add_lora(model: Any, config: LoraConfig, base: ModelConfig, seed: int = 0) -> None:
    """Freeze the model that `base` gave, and add fp32 adapters. With rank 0, do nothing."""
    if not config.rank:
        return
    if not (base.pretrained and base.name):
        raise UsageError("LoRA adapts pretrained weights. Drop --model.from_scratch, or set --lora.rank 0.")
    peft = import_extra("peft", "lora", "LoRA")
    adapters = peft.LoraConfig(
        r=config.rank,
        lora_alpha=2 * config.rank if config.alpha is None else config.alpha,
        lora_dropout=config.dropout,
        target_modules=config.targets or "all-linear",
        fan_in_fan_out=any(isinstance(module, transformers.Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    try:
        with seeds.seeded(seeds.derive(seed, "lora")):
            peft.inject_adapter_in_model(adapters, model)
    except ValueError as error:
        names = {name.rpartition(".")[2] for name, module in model.named_modules() if "Linear" in type(module).__name__}
        raise UsageError(
            f"--lora.targets does not fit: {str(error)[:200]} Its linear layers: {sorted(names)}."
        ) from None
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    adapters.base_model_name_or_path = str(Path(base.name).resolve()) if Path(base.name).exists() else base.name
    model.lora, model.reloads_frozen_weights = (config, adapters), True
    model.meaning |= {"LoRA base": model.identity["first weights"], "LoRA alpha": adapters.lora_alpha}
    model.meaning["LoRA base's config"] = model.identity["architecture"]
    model.meaning["LoRA base's weights"] = model.identity.get("all first weights")


def adapt_tokens(model: Any, inputs: np.ndarray, targets: np.ndarray, new_stops: set[int]) -> None:
    """`inputs` and `targets` are the ids that occur in the training rows, and `new_stops` end a turn."""
    if model.lora[0].export == "adapter" and new_stops:
        log.warning(
            "The base model does not stop at the end of a turn, and an adapter cannot change that. Pass "
            "GenerationConfig.from_pretrained(<the exported folder>) to generate, or use --lora.export merged."
        )


def describe(model: Any, folder: Path) -> None:
    """Write what an export needs to know beside the adapters' weights."""
    config, adapters = model.lora
    adapters.save_pretrained(folder)
    known = model.identity
    base = {"base": known["first weights"], "weights": known.get("all first weights"), "config": known["architecture"]}
    dtype = str(model.config.dtype).removeprefix("torch.")
    (folder / NOTE).write_text(json.dumps({"export": config.export, **base, "dtype": dtype}))


def export(folder: Path, weights: dict[str, torch.Tensor]) -> None:
    """Complete a folder that holds what `describe` wrote."""
    note = json.loads((folder / NOTE).read_bytes())
    adapters = {f"base_model.model.{name.replace('.default', '')}": w for name, w in weights.items() if "lora_" in name}
    save_file(adapters, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    if note["export"] == "adapter":
        (folder / "config.json").unlink()  # With it, transformers would look for a whole model here.
        return
    merged = load_merged(folder, transformers.AutoConfig.from_pretrained(folder))
    for path in (folder / NOTE, *folder.glob("adapter_*")):
        path.unlink()
    merged.save_pretrained(folder, max_shard_size="5GB")


def holds_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def load_merged(folder: Path, config: Any = None) -> Any:
    """An adapter's base with the adapter merged in, if that is still the base it was trained on."""
    peft = import_extra("peft", "lora", "Merging LoRA")
    name = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
    with loading("The LoRA base", name):
        own = {"config": config} if config else {}
        trained_in = config.dtype if config else None
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **own)
        note = _note_of(folder)
        trained_in = getattr(torch, note["dtype"]) if "dtype" in note else trained_in
        found = {"base": migration.sampled_weights(base, trained_in), "weights": weights_digest(base, trained_in)}
        found |= {} if config else {"config": architecture_name(name)}
    if any(note.get(key, value) != value for key, value in found.items()):
        earlier = sorted(Path(name).parent.glob("exports/*"))
        raise UsageError(
            f"{name} is no longer the model that these adapters were trained on. Put that back"
            + (f": its run has kept {', '.join(map(str, earlier))}." if earlier else ".")
        )
    merged = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu").merge_and_unload()
    if (folder / "generation_config.json").exists():
        merged.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return merged


def _note_of(folder: Path) -> dict[str, Any]:
    """What `describe` wrote, which the adapter's run has too. Of someone else's adapter, nothing is known."""
    if (folder / NOTE).exists():
        return json.loads((folder / NOTE).read_bytes())
    run = RunFolder(folder.parent)
    return (migration.export_note(run.read("exported"), folder)["lora"] if folder == run.model else None) or {}
