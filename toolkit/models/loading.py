"""A model from the Hub, a folder, or nothing."""

import hashlib
import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from toolkit.console import log
from toolkit.core import seeds
from toolkit.core.config import TrainConfig
from toolkit.core.parallel.layout import splits_weights
from toolkit.core.parallel.precision import DTYPES, resolve_precision
from toolkit.core.parallel.world import join
from toolkit.errors import UsageError, suggest
from toolkit.files import fingerprint
from toolkit.settings import SettingError, Settings, setting


@dataclass
class ModelConfig(Settings):
    name: str | None = None
    """A Hub name or a folder. Unset in pretraining: a small Llama from scratch."""
    from_scratch: bool = False
    """Take only the architecture and tokenizer from name, with new weights."""
    overrides: dict[str, Any] = setting(dict)
    """Fields of the model's config, one flag each: --model.overrides.hidden_size 512."""
    tokenizer: str | None = None
    """A Hub name, a folder, bytes, or bpe (trained on the corpus, to overrides.vocab_size or 4096 tokens). Unset: the
    model's own, or bpe."""
    attention: str | None = setting(None, neutral=True)
    """transformers' attention implementation, such as sdpa or flash_attention_2. Unset: the fastest that is exact."""

    def __post_init__(self) -> None:
        super().__post_init__()
        size = self.overrides.get("vocab_size", 1)
        if not isinstance(size, int) or size < 1:
            raise SettingError("overrides.vocab_size", f"must be a whole number of at least 1, not {size!r}.")

    @property
    def pretrained(self) -> bool:
        """Whether weights are loaded, as opposed to made anew."""
        return self.name is not None and not self.from_scratch


@contextmanager
def loading(flag: str, name: str) -> Iterator[None]:
    """Report whatever transformers finds wrong with a name as a mistake in its flag."""
    transformers.utils.logging.disable_progress_bar()
    is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name.partition("/")[0]).exists()
    if is_path and not Path(name).is_dir():
        raise UsageError(f"{flag} {name} is not a folder. Give a model's folder, or a name on the Hub.")
    if (Path(name) / "model" / "config.json").exists():
        raise UsageError(f"{flag} {name} is a run's folder. Its model is in {Path(name) / 'model'}.")
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # A wrong name or field surfaces as any of a dozen errors.
        reason = " ".join(str(error).split())[:500]
        raise UsageError(
            f"{flag} {name} cannot be loaded: {reason} Check the name and the flags that go with it."
        ) from None


def load_model(
    config: ModelConfig,
    tokenizer: Any,
    run: TrainConfig | None = None,
    seq_len: int | None = None,
    *,
    kind: str = "CausalLM",
    fields: Mapping[str, Any] | None = None,
    frozen: bool = False,
    everywhere: bool = False,
    flag: str = "--model.name",
) -> Any:
    """An `AutoModelFor<kind>`, with `fields` set in its config.

    Its weights are fp32, or in the run's precision if they will stay `frozen`. Where `run` will shard the model, only
    the main process holds them until then, unless they are wanted `everywhere`.
    """
    run, auto_class = run or TrainConfig(), getattr(transformers, f"AutoModelFor{kind}")
    empty = splits_weights(run.parallel) and not join().is_main and not everywhere
    dtype = DTYPES[resolve_precision(run.precision, join())] if frozen else torch.float32
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"  # Or transformers would leave some ranks without weights.
    with loading(flag, config.name or "(the small Llama)"), seeds.seeded(seeds.derive(run.seed, "model")):
        architecture, source = _architecture(config, tokenizer, seq_len, fields or {})
        build = {"dtype": dtype, "attn_implementation": config.attention}
        if config.pretrained and not empty:
            model = _pretrained(auto_class, config, architecture, build)
        else:
            model = build_model(auto_class, architecture, empty, **build)
    _check_fit(model, tokenizer, seq_len)

    model.origin = config.name if config.pretrained else f"{config.name or 'small Llama'}, from scratch"
    model.identity = {"architecture": source, "overrides": config.overrides, "first weights": "random"}
    model.meaning = {"tokenizer": fingerprint(tokenizer.get_vocab())[:12]}
    if "id2label" in (fields or {}):
        model.meaning["order of classes"] = list(model.config.id2label.values())
    if config.pretrained and not empty:
        model.identity["first weights"] = weights_digest(model)
    if config.pretrained and splits_weights(run.parallel) and not everywhere:  # Every rank must generate alike.
        model.generation_config = join().on_main(lambda: getattr(model, "generation_config", None))
    model.attention_is_chosen = config.attention is not None
    return model


def build_model(auto_class: Any, architecture: Any, empty: bool, **options: Any) -> Any:
    with init_empty_weights(include_buffers=False) if empty else nullcontext():
        model = auto_class.from_config(architecture, **options)
    model.tie_weights()
    return model


def _pretrained(auto_class: Any, config: ModelConfig, architecture: Any, build: dict[str, Any]) -> Any:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its table of keys would come from every rank.
    try:
        model, report = auto_class.from_pretrained(
            config.name,
            config=architecture,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # Or on a GPU it would download kernels, and fail on a node without a network.
            **build,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    resized = sorted(name for name, *_ in report["mismatched_keys"])
    if inner := [name for name in resized if name.startswith(f"{model.base_model_prefix}.")]:
        raise UsageError(
            f"With these --model.overrides, {inner[0]} no longer fits the weights of {config.name}. "
            "Drop them, or add --model.from_scratch."
        )
    for names, fate in (
        (resized + sorted(report["missing_keys"]), "start new"),
        (sorted(report["unexpected_keys"]), "go unused"),
    ):
        if names:
            more = f" and {len(names) - 4} more" * (len(names) > 4)
            log.info("In %s, these weights %s: %s%s.", config.name, fate, ", ".join(names[:4]), more)
    return model


def weights_digest(model: Any, loaded_as: torch.dtype | None = None) -> str:
    """Tells pretrained models apart wherever their folders are, from a sample of each loaded matrix."""
    digest = hashlib.sha256()
    for name, parameter in sorted(getattr(model, "base_model", model).named_parameters()):
        if parameter.ndim > 1 and "pooler" not in name:  # A pooler may be new.
            digest.update(
                parameter.detach()
                .flatten()[:: max(1, parameter.numel() // 64)]
                .to(loaded_as)
                .bfloat16()
                .float()
                .cpu()
                .numpy()
                .tobytes()
            )
    return digest.hexdigest()[:12]


def _architecture(
    config: ModelConfig, tokenizer: Any, seq_len: int | None, options: Mapping[str, Any]
) -> tuple[Any, str]:
    """The model's config, and a name for it that does not depend on its folder or on the version of transformers."""
    fields: dict[str, Any] = {}
    if config.name is None or (config.from_scratch and config.tokenizer):
        fields = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos")}
        fields |= {"vocab_size": len(tokenizer), "pad_token_id": None}
    if config.name is None:
        hidden = config.overrides.get("hidden_size", 128)
        fields |= {"hidden_size": hidden, "intermediate_size": -(-hidden * 8 // 192) * 64, "num_hidden_layers": 3}
        fields |= {"num_attention_heads": 4, "tie_word_embeddings": True}
        fields["max_position_embeddings"] = max(2048, seq_len or 0)
        known, stored, source = transformers.LlamaConfig(), {}, "small Llama"
    else:
        known = transformers.AutoConfig.from_pretrained(config.name)
        stored = type(known).get_config_dict(config.name)[0]
        source = f"{known.model_type} {fingerprint({k: v for k, v in stored.items() if not k.startswith('_')})[:12]}"
    names = {*known.to_dict(), *known.attribute_map, *inspect.signature(type(known)).parameters, "num_labels"}
    for name in config.overrides.keys() - names:
        raise UsageError(f"--model.overrides.{name} is not a field of {type(known).__name__}. {suggest(name, names)}")
    fields |= {**options, **config.overrides}
    # Built anew, so that what follows from a changed field, such as the size of a head, is derived again.
    built = type(known).from_dict({**stored, **{known.attribute_map.get(name, name): fields[name] for name in fields}})
    if "pad_token_id" in options:  # A classifier looks for it in the text part of a config that has several.
        built.get_text_config().pad_token_id = options["pad_token_id"]
    built.name_or_path = config.name or ""
    return built, source


def load_generator(name: str) -> tuple[Any, Any]:
    """A causal or encoder-decoder model on the best device, and its tokenizer."""
    with loading("MODEL", name):
        adapter = (Path(name) / "adapter_config.json").exists()
        known = None if adapter else transformers.AutoConfig.from_pretrained(name)
        if known and any("Classification" in kind for kind in known.architectures or ()):
            raise UsageError(f"{name} is a classifier, which generates no text. Use transformers.pipeline for it.")
        auto = (
            transformers.AutoModelForSeq2SeqLM
            if known and known.is_encoder_decoder
            else transformers.AutoModelForCausalLM
        )
        return auto.from_pretrained(name).to(join().device), transformers.AutoTokenizer.from_pretrained(name)


def head_labels(config: ModelConfig) -> list[str]:
    """The labels of a model that already classifies, in its order."""
    if not (config.pretrained and config.name):
        return []
    with loading("--model.name", config.name):
        known = transformers.AutoConfig.from_pretrained(config.name)
    classifies = any(name.endswith("ForSequenceClassification") for name in known.architectures or ())
    return (
        [str(known.id2label[index]) for index in range(known.num_labels)] if classifies and known.num_labels > 1 else []
    )


def positions(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def _check_fit(model: Any, tokenizer: Any, seq_len: int | None) -> None:
    rows, needed = model.get_input_embeddings().weight.shape[0], max(tokenizer.get_vocab().values()) + 1
    # Some models' own tokenizers end in a special token that has no embedding, and that no text produces.
    in_use = f"{tokenizer.chat_template}{tokenizer.bos_token}{tokenizer.eos_token}{tokenizer.pad_token}"
    added = tokenizer.added_tokens_decoder
    spare = {index for index, token in added.items() if token.special and token.content not in in_use}
    if not all(index in spare for index in range(rows, needed)):
        raise UsageError(
            f"The tokenizer has {needed:,} tokens, and the model's embedding only {rows:,}. Use the model's own "
            f"--model.tokenizer, or train from scratch with --model.overrides.vocab_size {needed}."
        )
    if seq_len and (limit := positions(model)) and 0 < limit < seq_len:
        raise UsageError(
            f"--data.seq_len {seq_len} is beyond the model's {limit} positions. Lower it, or raise "
            "--model.overrides.max_position_embeddings where the architecture allows."
        )
    if rows > 2 * needed + 128:
        log.warning("The tokenizer uses only %s of the model's %s embeddings.", f"{needed:,}", f"{rows:,}")
