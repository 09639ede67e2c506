"""A model from the Hub, a folder, or nothing."""

import copy
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers

from toolkit import seeds
from toolkit.console import log
from toolkit.core.config import TrainConfig
from toolkit.data.any_tokenizer import as_transformers
from toolkit.data.config import DataConfig
from toolkit.data.examples.generation import add_stop
from toolkit.data.hub import Repository
from toolkit.distributed.deferred import fill_whole, sources
from toolkit.distributed.layout import splits_weights
from toolkit.distributed.precision import DTYPES, resolve_precision
from toolkit.distributed.process import return_freed_memory
from toolkit.distributed.world import join
from toolkit.errors import UsageError
from toolkit.experiment.command import Command
from toolkit.experiment.stored import COMMITS, StoredRun, current, read_stored
from toolkit.files import fingerprint
from toolkit.loaded_info import LoadedInfo, tokenizer_info
from toolkit.migration.models import same_overrides
from toolkit.models import pretrained, quantization, sparse_attention
from toolkit.models.generation import override_generation
from toolkit.models.initial_weights import defer_initialisation, empty_model
from toolkit.models.limits import length_limits
from toolkit.models.merging import open_model
from toolkit.models.model_files import ModelFiles, loading
from toolkit.models.overrides import as_trained, overridden, split_overrides
from toolkit.models.vocabulary import fit_embeddings
from toolkit.settings import SettingError, Settings, setting


@dataclass
class ModelConfig(Settings):
    name: str | None = None
    """A Hub name or a folder. An adapter's folder is its base with the adapter merged in. Unset in pretraining: a
    small Llama from scratch."""
    from_scratch: bool = False
    """Take only the architecture and tokenizer from name, with new weights."""
    overrides: dict[str, Any] = setting(dict)
    """Fields of the model's config or generation settings, one flag each: --model.overrides.hidden_size 512. A map
    keeps the keys that are not named."""
    tokenizer: str | None = None
    """A Hub name, a folder, bytes, or bpe (trained on the corpus, to overrides.vocab_size or 4096 tokens). Unset: the
    model's own, or bpe."""
    quantize: Literal["nf4"] | None = None
    """Keep the frozen base's matrices in 4 bits, under --lora.rank. It needs the qlora extra."""
    revision: str | None = None
    """The branch, tag or commit of a name on the Hub. A run keeps the commit that it began with. Unset: main."""
    trust_remote_code: bool = setting(False, per_launch=True)
    """Let the Python code that comes with the model or its tokenizer run. Read it first. No stored run passes this
    on, so give it at every launch."""
    attention: str | None = setting(None, per_launch=True)
    """transformers' attention implementation, such as sdpa or flash_attention_2. Unset: the fastest that is exact."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need(self.name is not None, "--model.name", "revision")
        size = self.overrides.get("vocab_size", 1)
        if not isinstance(size, int) or size < 1:
            raise SettingError("overrides.vocab_size", f"must be a whole number of at least 1, not {size!r}.")

    @property
    def pretrained(self) -> bool:
        """Whether weights are loaded, as opposed to made anew."""
        return self.name is not None and not self.from_scratch

    @property
    def section(self) -> str:
        """Of the flags that name it."""
        return "model"


def files_of(config: ModelConfig, commits: dict[str, str] | None = None) -> ModelFiles:
    """At the commit that the run keeps. The small Llama's have no name."""
    if config.name is None:
        return ModelFiles(Repository(""))
    trust_flag = f"--{config.section}.trust_remote_code"
    files = ModelFiles.find(Repository(config.name, config.revision, config.trust_remote_code, trust_flag))
    files.refuse_lost_base()
    if config.revision and Path(files.base.name).is_dir():
        raise UsageError(
            f"--{config.section}.revision is for a name on the Hub, and {files.base.name} is a folder. Drop the "
            "revision."
        )
    return replace(files, base=files.base.pinned(commits))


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
    deferred: bool = False,
) -> Any:
    """An `AutoModelFor<kind>`, with `fields` set in its config. An adapter's folder gives its base, merged with it.

    Its weights are fp32, or in the run's precision if they will stay `frozen`. Where `run` will shard the model, only
    the main process holds them until then, unless they are wanted `everywhere`. If they are `deferred`, no process
    does: they stay on `meta` until a Trainer or an Engine gives each rank its own pieces.
    """
    run, fields, tokenizer = run or TrainConfig(), fields or {}, as_transformers(tokenizer)
    auto_class = getattr(transformers, f"AutoModelFor{kind}")
    dtype = DTYPES[resolve_precision(run.precision, join())] if frozen else torch.float32
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"  # Or transformers would leave some ranks without weights.
    stored = _stored_run(config, run)
    kept, commits = (stored.decisions.get("model", {}), stored.commits) if stored else ({}, {})
    restored = will_be_restored() and not frozen
    is_sharded = splits_weights(run.parallel) and not everywhere
    if is_sharded and join().device.type == "cpu":
        return_freed_memory()  # Before building leaves holes in the heap, which gathered weights would fill.
    seed, weights = seeds.derive(run.seed, "model"), None
    with loading(flag, config.name or "(the small Llama)"), seeds.seeded(seed):
        files = files_of(config, commits)
        architecture = _architecture(config, files.base, tokenizer, seq_len, fields, kept)
        if architecture.overrides and architecture.overrides == kept.get("overrides"):
            _say_what_is_kept(config, architecture.config)
        if config.quantize:
            quantization.refuse_unfit(flag.replace(".name", ".quantize"), architecture.config, frozen, run.parallel)
        build = {"dtype": dtype, "attn_implementation": config.attention}
        if config.pretrained:
            on_main = is_sharded and not config.quantize  # Each rank quantises its own pieces.
            weights = open_model(auto_class, files, architecture.config, build, restored, seed, on_main)
        model = weights.model if weights else _new_model(auto_class, files.base, architecture.config, build, seed)
        override_generation(model, architecture.generation)
    if tokenizer_info(tokenizer).end_is_chosen and model.can_generate() and "eos_token_id" not in config.overrides:
        add_stop(model.generation_config, tokenizer.eos_token_id)
    _check_length(model, seq_len)
    if not frozen or is_sharded:
        pretrained.refuse_quantized_files(model, config.name)

    info = _give_info(model, config, files, architecture, commits)
    info.meaning = {"tokenizer": fingerprint(tokenizer.get_vocab())[:12]}
    if "id2label" in fields:
        info.meaning["order of classes"] = list(model.config.id2label.values())
    if weights:
        classifies = kind.endswith("Classification")
        trained = files.labels() if classifies else []
        needs_head = classifies and len(trained) != model.config.num_labels
        is_teacher = config.section == "teacher"
        if needs_head and is_teacher:
            raise UsageError(
                f"The teacher {config.name} has {len(trained)} classes, and the data {model.config.num_labels}. "
                "Fine-tune it on these classes first, with recipes/classify.py."
            )
        if not restored:
            pretrained.refuse_new_weights(model, config.name or "", weights.new, needs_head)
        info.identity |= weights.identify()
        if trained and not needs_head and "id2label" in fields:
            pretrained.order_head(model, trained, only_scored=is_teacher or (run.eval.only and not will_be_restored()))
    info.added_tokens = fit_embeddings(
        model,
        tokenizer,
        reads_special_tokens=_reads_special_tokens(run),
        keeps_size="vocab_size" in config.overrides or bool(kept),
    )
    sparse_attention.choose_for_each_input(model)
    if config.quantize:
        quantization.quantize(model)
    if not deferred:
        fill_now(model, run, everywhere)
    return model


def _give_info(
    model: Any, config: ModelConfig, files: ModelFiles, architecture: "_Architecture", commits: dict[str, str]
) -> LoadedInfo:
    """Where the model came from, and all of its identity but that of pretrained weights."""
    base, is_merged = files.base, config.pretrained and bool(files.adapters)
    origin = base.name or "small Llama"
    if base.revision:
        origin += f" at {base.revision[:12]}"
    if is_merged:
        origin += f", merged with {' and '.join(str(adapter.folder) for adapter in files.adapters)}"
    identity: dict[str, Any] = {"architecture": architecture.name, "overrides": architecture.overrides}
    if getattr(architecture.config, "auto_map", None):  # Without trust, transformers may take a class of its own.
        identity[f"{config.section}.trust_remote_code"] = base.trusted
    if not config.pretrained:
        origin += ", from scratch"
        identity["first weights"] = "random"
    info = LoadedInfo(
        origin=origin,
        identity=identity,
        decisions={COMMITS: commits} if commits else {},
        sources=sources(model),
        attention_is_chosen=config.attention is not None,
        given_generation=set(architecture.generation),
        revision=base.revision,
        has_merged_adapter=is_merged,
        trusted=base.trusted,
    )
    info.give_to(model)
    return info


def fill_now(model: Any, run: TrainConfig, everywhere: bool = False) -> None:
    """A model that will be sharded is filled on the main process alone, which then hands its weights out."""
    if everywhere or not splits_weights(run.parallel) or join().is_main:
        fill_whole(model)


def _reads_special_tokens(run: TrainConfig) -> bool:
    data = getattr(run, "data", None)
    if not isinstance(data, DataConfig):
        return False
    return any(own.special_tokens for role in ("train", "validation", "test") for own in data.sources(role).values())


def _new_model(auto_class: Any, repository: Repository, architecture: Any, build: dict[str, Any], seed: int) -> Any:
    unchanged = copy.deepcopy(architecture)
    model = empty_model(auto_class, repository, architecture, **build)
    names = [name for name, _ in model.named_parameters()]
    defer_initialisation(model, names, seed, lambda: repository.from_config(auto_class, unchanged, **build))
    return model


def will_be_restored() -> bool:
    """Whether a stored run's weights will replace those that are loaded now."""
    stored = current()
    return bool(stored and stored.has_weights)


class _Architecture(NamedTuple):
    config: Any
    name: str
    """It does not depend on the model's folder, or on the version of transformers."""
    overrides: dict[str, Any]
    """Those that are not only about generating."""
    generation: dict[str, Any]


def _architecture(
    config: ModelConfig,
    repository: Repository,
    tokenizer: Any,
    seq_len: int | None,
    options: Mapping[str, Any],
    trained: Mapping[str, Any],
) -> _Architecture:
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
    return _Architecture(built, source, shaping, generation)


def _stored_run(config: ModelConfig, run: TrainConfig) -> StoredRun | None:
    """It keeps what its overrides came to, and its commits."""
    may_differ = config.overrides or (config.name and not Path(config.name, "config.json").exists())
    return stored_run(run) if may_differ else current()


def stored_run(run: TrainConfig) -> StoredRun | None:
    """That which `run` goes on from. Outside a recipe, nothing has read it yet."""
    if current() is None and (run.checkpoint.resume or (run.output_dir and Path(run.output_dir).is_dir())):
        return read_stored(Command.of(run), run.output_dir, None)
    return current()


def _say_what_is_kept(config: ModelConfig, kept: Any) -> None:
    """Where a stored run's overrides changed more than they name, or less."""
    rope = getattr(kept.get_text_config(), "rope_parameters", None)
    names = {name for name, value in config.overrides.items() if isinstance(value, dict)}
    if names & {"rope_parameters", *kept.sub_configs}:
        log.warning(
            "This run began when a map in --model.overrides replaced the model's own, or was lost to it. It goes on "
            "as it was trained%s.",
            f", with rope_parameters {str(rope)[:200]}" if rope else "",
        )


def head_labels(config: ModelConfig) -> list[str]:
    """The labels of a model that already classifies, in its order."""
    if not (config.pretrained and config.name):
        return []
    with loading("--model.name", config.name):
        return files_of(config).labels()


def describe_model(config: ModelConfig, files: ModelFiles, tokenizer: Any) -> None:
    """Note in the tokenizer's info what preparing data must know of the model."""
    architecture = transformers.PreTrainedConfig(
        max_position_embeddings=config.overrides.get("max_position_embeddings")
    )
    ends = []
    if config.name:
        # Loading the model will say what is wrong. In distillation, the overrides may be for another model.
        with suppress(UsageError), loading("--model.name", config.name):
            architecture = files.base.config()
            architecture = _architecture(config, files.base, tokenizer, None, {}, {}).config
        with suppress(OSError, ValueError):
            ends.append(files.generation_config().eos_token_id)
    ends += [getattr(part, "eos_token_id", None) for part in (architecture, architecture.get_text_config())]
    ends = [config.overrides.get("eos_token_id"), *ends]
    info = tokenizer_info(tokenizer)
    info.position_limits = length_limits(architecture)
    info.model_eos_id = next((end[0] if isinstance(end, list) else end for end in ends if end not in (None, [])), None)


def _check_length(model: Any, seq_len: int | None) -> None:
    """Of an encoder-decoder, `seq_len` may be that of either side."""
    limit = max(limit or math.inf for limit in length_limits(model.config, model).values())
    if seq_len and limit < seq_len:
        raise UsageError(
            f"--data.seq_len {seq_len} is beyond the model's {limit} positions. Lower it, or raise "
            "--model.overrides.max_position_embeddings where the architecture allows."
        )
