"""A model's transformers config: the stored one or the small Llama's, with the overrides applied."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers

from toolkit.data.hub import Repository
from toolkit.migration.models import same_overrides
from toolkit.models import pretrained
from toolkit.models.config import ModelConfig
from toolkit.models.overrides import as_trained, overridden, split_overrides


class Architecture(NamedTuple):
    config: Any
    name: str
    """It does not depend on the model's folder, or on the version of transformers."""
    overrides: dict[str, Any]
    """Those that are not only about generating."""
    generation: dict[str, Any]


def build_architecture(
    config: ModelConfig,
    repository: Repository,
    tokenizer: Any,
    seq_len: int | None,
    options: Mapping[str, Any],
    trained: Mapping[str, Any],
) -> Architecture:
    """`trained` has the config and the overrides of a stored run that keeps its own."""
    fields: dict[str, Any] = {}
    stored: dict[str, Any]
    if config.name is None or (config.from_scratch and config.tokenizer):
        fields = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos")}
        fields |= {"vocab_size": len(tokenizer), "pad_token_id": None}
    if config.name is None:
        hidden = config.overrides.get("hidden_size", 128)
        intermediate = 64 * math.ceil(hidden * 8 / 3 / 64)  # Llama's ratio, rounded up.
        fields |= {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": 3}
        fields |= {"num_attention_heads": 4, "tie_word_embeddings": True}
        fields["max_position_embeddings"] = max(2048, seq_len or 0)
        known, stored, source = transformers.LlamaConfig(), {}, "small Llama"
    else:
        known, stored = pretrained.read_config(repository)
        source = pretrained.architecture_name(repository)
    stored |= {known.attribute_map.get(name, name): value for name, value in (fields | dict(options)).items()}
    changes, generation = split_overrides(known, config.overrides)
    shaping = {name: value for name, value in config.overrides.items() if name in changes or name not in generation}
    if changes and same_overrides(trained.get("overrides"), changes):
        shaping = trained["overrides"]
        built = as_trained(known, stored, shaping, trained["config"])
    else:
        built = overridden(known, stored, changes)
    if "pad_token_id" in options:  # A classifier looks for it in the text part of a config that has several.
        built.get_text_config().pad_token_id = options["pad_token_id"]
    built.name_or_path = config.name or ""
    return Architecture(built, source, shaping, generation)
