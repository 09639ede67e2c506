"""LoRA through peft. The adapters go into the model itself, so everything else treats it as it would without them."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from toolkit import seeds
from toolkit.checkpoint.contents import weights
from toolkit.console import log, plural
from toolkit.distributed import deferred
from toolkit.distributed.pieces import Piece
from toolkit.distributed.stages import train_in_fp32
from toolkit.distributed.world import join
from toolkit.errors import UsageError, import_extra, some
from toolkit.experiment.stored import decision
from toolkit.loaded_info import loaded_info
from toolkit.models import lora_targets, quantization, trained_rows
from toolkit.models.config import ModelConfig
from toolkit.models.pretrained import refuse_quantized_files
from toolkit.models.trained_rows import lookalikes
from toolkit.settings import Settings, setting

ROWS = "trained rows"
"""The decision that holds, for each layer, the ids of its trained rows."""
# Fields of a model's config that leave its outputs as they are, outside training.
_OF_TRAINING = re.compile(r"drop|jitter|loss|use_cache|output_router_logits|_token_id")
_STARTS_AT_ZERO = re.compile(r"\.(lora_B|lora_embedding_A|row_changes)\.")


@dataclass
class LoraConfig(Settings):
    """Low-rank adapters, which are trained in place of the model's own weights."""

    rank: int = setting(0, minimum=0)
    """Train adapters of this rank and freeze the rest; 0 trains every weight."""
    alpha: float | None = setting(None, minimum=0)
    """An adapter's output is scaled by alpha / rank. Unset: twice the rank."""
    dropout: float = setting(0.0, minimum=0, below=1)
    """Dropout on the adapters' inputs."""
    targets: list[str] = setting(list)
    """The layers or experts' weights to adapt: names, as in q_proj,v_proj, or patterns. Unset, or all-linear: every
    linear layer and expert, but not the head."""
    export: Literal["merged", "adapter"] = setting("merged", neutral=True)
    """Export a whole model with the adapters merged in, or only the adapters, for peft to load."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need(self.rank > 0, "--lora.rank", "alpha", "dropout", "targets", "export")


@dataclass
class _Lora:
    """The `Adapters` in a model's info."""

    export: str
    peft_config: Any
    seed: int

    def adapt_tokens(self, model: Any, inputs: np.ndarray, targets: np.ndarray, new_stops: set[int]) -> None:
        embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight

        def alike() -> list[list[int]]:
            rows = deferred.whole(model, embedding)
            if embedding is head:
                return [lookalikes(rows, np.union1d(inputs, targets).tolist())] * 2
            return [lookalikes(rows, inputs.tolist()), lookalikes(deferred.whole(model, head), targets.tolist())]

        in_embedding, in_head = join().on_main(alike)
        self.train_rows(model, in_embedding, in_head)
        layers = loaded_info(model).decisions[ROWS]
        if ids := sorted({token for blocks in layers.values() for block in blocks for token in block}):
            log.info(
                "LoRA also trains the embeddings of %s that the base has not learnt (ids: %s).",
                plural(len(ids), "token"),
                some([str(token) for token in ids]),
            )
        if self.export == "adapter" and new_stops:
            log.warning(
                "The base model does not stop at the end of a turn, and peft takes its stop tokens from the base. Pass "
                "GenerationConfig.from_pretrained(<the exported folder>) to generate, or use --lora.export merged."
            )

    def train_rows(self, model: Any, in_embedding: Collection[int], in_head: Collection[int]) -> None:
        """Add these rows to those that the run has. It may be called again until the first step."""
        decisions = loaded_info(model).decisions
        blocks = {name: list(own) for name, own in decisions.get(ROWS, decision(ROWS) or {}).items()}
        names = {module: name for name, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        for layer, ids in ((embedding, in_embedding), (head, in_head)):
            if new := set(ids).difference(*blocks.get(names[layer], [])):
                blocks.setdefault(names[layer], []).append(sorted(new))
        before = weights(model).keys()
        # peft would tie the embedding's rows to the head, and cannot where that has an adapter. An adapter on the
        # embedding trains its rows too.
        is_tied_to_adapter = embedding.weight is head.weight and not isinstance(head, nn.Linear)
        if names[embedding] in blocks and is_tied_to_adapter and isinstance(embedding, nn.Embedding):
            with _adding_adapters(model, self.seed):
                lora_targets.adapt_embedding(model, self.peft_config, names[embedding])
        trained_rows.add_rows(model, blocks)
        _make_optional(model, weights(model).keys() - before)
        decisions[ROWS] = blocks


def add_lora(model: Any, config: LoraConfig, base: ModelConfig, seed: int = 0) -> None:
    """Freeze the model that `base` gave, and add fp32 adapters. With rank 0, do nothing."""
    if not config.rank:
        return
    if not (base.pretrained and base.name):
        raise UsageError("LoRA adapts pretrained weights. Drop --model.from_scratch, or set --lora.rank 0.")
    refuse_quantized_files(model, base.name)
    info = loaded_info(model)
    if not info.identity:
        raise UsageError("add_lora needs the model that load_model gave, since checkpoints leave its weights out.")
    if "first weights" not in info.identity:
        raise UsageError(f"{base.name} lacks some weights, which LoRA would leave random. Use a whole model.")
    if config.export == "adapter" and info.has_merged_adapter:
        raise UsageError(
            f"{base.name} is an adapter itself. peft would load one that is trained on top of it without it, and so "
            "get another model. Drop --lora.export adapter: the export then has both merged in."
        )
    lost = [name for name in info.identity["overrides"] if not _OF_TRAINING.search(name)]
    if not re.search("dynamic|longrope|yarn", str(getattr(model.config.get_text_config(), "rope_parameters", ""))):
        lost = [name for name in lost if name != "max_position_embeddings"]  # Only these rotary types depend on it.
    if config.export == "adapter" and lost:
        raise UsageError(
            f"An adapter cannot carry --model.overrides.{lost[0]}, so peft would load another model than was trained. "
            "Use --lora.export merged, or save a copy of the base with that config and name the copy."
        )
    adapters = import_extra("peft", "lora", "LoRA").LoraConfig(
        r=config.rank,
        lora_alpha=2 * config.rank if config.alpha is None else config.alpha,
        lora_dropout=config.dropout,
        task_type="CAUSAL_LM",
    )
    with _adding_adapters(model, seed), quantization.adapting(model):
        lora_targets.inject(model, adapters, config.targets)
    adapters.base_model_name_or_path = str(Path(base.name).resolve()) if Path(base.name).exists() else base.name
    adapters.revision = info.revision
    info.lora = lora = _Lora(config.export, adapters, seed)
    info.reloads_frozen_weights = True
    info.meaning |= {
        # In a key that every stored run has, since one that a run lacks counts as equal.
        "LoRA base": info.identity["first weights"] + (f" in {info.quantization}" if info.quantization else ""),
        "LoRA alpha": adapters.lora_alpha,
        "LoRA base's config": info.identity["architecture"],
        "LoRA base's weights": info.identity.get("all first weights"),
    }
    if lora_targets.means_all(config.targets):  # A stored run whose experts were frozen goes on with them adapted.
        wrapped = [name for name, module in model.named_modules() if type(module).__name__ == "ParamWrapper"]
        adapters_of = [name for name in weights(model) if ".lora_" in name]
        _make_optional(
            model, [name for name in adapters_of if ".experts." in name or name.split(".lora_")[0] in wrapped]
        )
    lora.train_rows(model, info.added_tokens, info.added_tokens)


@contextmanager
def _adding_adapters(model: Any, seed: int) -> Iterator[None]:
    """peft gives adapters the base's device and type. They are made fp32, and start from the seed and their names."""
    before = set(model.parameters())
    with seeds.seeded(seed):  # peft's own draws leave the caller's generators as they were.
        yield
    train_in_fp32(model)
    for name, parameter in model.named_parameters():
        if parameter not in before:
            deferred.set_values(model, parameter, _first_values(name, seeds.derive(seed, "lora", name)))


def _first_values(name: str, seed: int) -> deferred.Source:
    """From the distributions that peft uses."""

    def draw(piece: Piece) -> Tensor:
        values, generator = torch.zeros(*piece.shape), torch.Generator().manual_seed(seed)
        if ".lora_embedding_B." in name:
            nn.init.normal_(values, generator=generator)
        elif not _STARTS_AT_ZERO.search(name):
            nn.init.kaiming_uniform_(values, a=math.sqrt(5), generator=generator)
        return piece.cut(values)

    return draw


def _make_optional(model: Any, names: Collection[str]) -> None:
    loaded_info(model).optional_weights.update({name: bool(_STARTS_AT_ZERO.search(name)) for name in names})
