"""Make a model folder mean the same to transformers 4.57, and to the tools that read its files by the older names."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from toolkit.console import log
from toolkit.data.hub import Repository

# The older names of the rotary base, in the families that have one for each kind of layer.
_GEMMA = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}
_MODERNBERT = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
_THETAS = {
    "gemma3_text": _GEMMA,
    "gemma3n_text": _GEMMA,
    "modernbert": _MODERNBERT,
    "modernbert-decoder": _MODERNBERT,
    "olmo3": {"full_attention": "rope_theta"},
}
_NEOX = ("gpt_neox", "gpt_neox_japanese")
_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}
# What a config may keep from an earlier export, beside the fields that count.
_OLDER_NAMES = {"rope_scaling", "partial_rotary_factor", "rotary_emb_base", "rotary_pct", "type"}
_OLDER_NAMES |= {"rope_local_base_freq", "global_rope_theta", "local_rope_theta", "global_attn_every_n_layers"}


def calls_head_untied(config: Any) -> bool:
    """A T5 that does not scale its outputs. transformers 4 tells it by an untied head, and needs that in the files."""
    return config.model_type == "mt5" or not getattr(config, "scale_decoder_outputs", True)


def make_portable(folder: Path, trusted: bool) -> None:
    if (folder / "config.json").exists():
        _config(folder, trusted)
    if (folder / "tokenizer_config.json").exists():
        _tokenizer(folder)


def _config(folder: Path, trusted: bool) -> None:
    path = folder / "config.json"
    plain, meant = path.read_bytes(), Repository(str(folder), trusted=trusted).config()
    with _editing(path) as config:
        _add_older_names(config)
        if calls_head_untied(meant):
            config["tie_word_embeddings"] = False
    if changed_fields(Repository(str(folder), trusted=trusted).config().to_dict(), meant.to_dict()):
        path.write_bytes(plain)
        log.warning("transformers 4 has no way to state this model's config. Load the export with transformers 5.")


def changed_fields(found: dict[str, Any], meant: dict[str, Any]) -> list[str]:
    """The fields of one config, at any depth, that another does not repeat."""
    changed = []
    for name in meant.keys() - _OLDER_NAMES:
        if isinstance(found.get(name), dict) and isinstance(meant[name], dict):
            changed += changed_fields(found[name], meant[name])
        elif found.get(name) != meant[name]:
            changed.append(name)
    return changed


def _add_older_names(config: dict[str, Any]) -> None:
    for part in config.values():
        if isinstance(part, dict) and "model_type" in part:
            _add_older_names(part)
    if "dtype" in config:
        config["torch_dtype"] = config["dtype"]
    family, layers = config["model_type"], config.get("layer_types")
    if rope := config.get("rope_parameters"):
        config |= _older_rope(family, rope)
    if family == "qwen3_moe" and "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    if family == "granitemoehybrid" and layers:
        config["layer_types"] = [_LAYER_TYPES.get(kind, kind) for kind in layers]
    if family.startswith("modernbert") and layers:
        config["global_attn_every_n_layers"] = [*layers, "full_attention"].index("full_attention", 1)


def _older_rope(family: str, rope: dict[str, Any]) -> dict[str, Any]:
    if family in _THETAS:
        thetas = {name: rope[kind]["rope_theta"] for kind, name in _THETAS[family].items() if rope.get(kind)}
        return thetas | {"rope_scaling": _scaling(family, rope.get("full_attention") or {})}
    if "rope_theta" not in rope or any(isinstance(value, dict) for value in rope.values()):
        return {}  # A family that is newer than these names.
    older: dict[str, Any] = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if family in _NEOX:
        older |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope.get("partial_rotary_factor", 1.0)}
    return older | {"rope_scaling": _scaling(family, rope)}


def _scaling(family: str, rope: dict[str, Any]) -> dict[str, Any] | None:
    scaling = {name: value for name, value in rope.items() if name not in ("rope_theta", "partial_rotary_factor")}
    kind = scaling.get("rope_type", "default")
    if kind == "default" and scaling.keys() <= {"rope_type", "type"}:
        return None
    if family in ("phi3", "phi4_multimodal") and kind == "longrope":  # They refuse any other key.
        return {"type": kind, "short_factor": scaling["short_factor"], "long_factor": scaling["long_factor"]}
    return scaling | {"type": kind}


def _tokenizer(folder: Path) -> None:
    with _editing(folder / "tokenizer_config.json") as config:
        for name in ("is_local", "local_files_only"):  # How the run loaded it.
            config.pop(name, None)
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        usual = transformers.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES
        named = {name: token for name, token in config.items() if name.endswith("_token") and name not in usual}
        named = {name: token for name, token in named.items() if isinstance(token, str)}
        if named and not config.get("additional_special_tokens"):  # transformers 5 would take only one of the two.
            config["extra_special_tokens"] = named
        if (folder / "tokenizer.json").exists():
            _describe_backend(folder / "tokenizer.json", config)


def _describe_backend(path: Path, config: dict[str, Any]) -> None:
    """The older classes overwrite parts of tokenizer.json from their settings, so those must say the same."""
    backend = Tokenizer.from_file(str(path))
    if backend.truncation or backend.padding:  # Left by the last call. Servers would cut and pad by it.
        backend.no_truncation()
        backend.no_padding()
        backend.save(str(path))
    # Given a prefix space, the older Llama class ignores tokenizer.json and asks for SentencePiece.
    is_rebuilt = config["tokenizer_class"] == "LlamaTokenizer" and config.get("add_prefix_space") is not None
    if config["tokenizer_class"] == "TokenizersBackend" or is_rebuilt:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
        if hasattr(backend.pre_tokenizer, "add_prefix_space"):
            config["add_prefix_space"] = backend.pre_tokenizer.add_prefix_space
    encoded = backend.encode("a")
    added = [
        token if special else None for token, special in zip(encoded.tokens, encoded.special_tokens_mask, strict=True)
    ]
    for name, token in (("bos", added[:1]), ("eos", added[-1:])):
        config[f"add_{name}_token"] = config.get(f"{name}_token") is not None and token == [config[f"{name}_token"]]
    tokens = backend.get_added_tokens_decoder()
    config["added_tokens_decoder"] = {index: token.__getstate__() for index, token in tokens.items()}


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    # transformers 5 wraps an infinite limit, such as Mamba 2's, which the older one reads only bare.
    content = json.loads(path.read_bytes(), object_hook=lambda o: float(o["__float__"]) if "__float__" in o else o)
    yield content
    path.write_text(json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
