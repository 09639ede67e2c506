"""A model from the Hub, a folder, or nothing."""

import copy
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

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
from toolkit.experiment.stored import COMMITS, StoredRun, current, stored_run, will_be_restored
from toolkit.files import fingerprint
from toolkit.loaded_info import LoadedInfo, tokenizer_info
from toolkit.models import pretrained, quantization, sparse_attention
from toolkit.models.architecture import Architecture, build_architecture
from toolkit.models.class_order import order_head
from toolkit.models.config import ModelConfig, files_of
from toolkit.models.generation import override_generation
from toolkit.models.initial_weights import defer_initialisation, empty_model
from toolkit.models.limits import length_limits
from toolkit.models.merging import open_model
from toolkit.models.model_files import ModelFiles, loading
from toolkit.models.vocabulary import fit_embeddings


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
        architecture = build_architecture(config, files.base, tokenizer, seq_len, fields, kept)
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
    _check_length(model, seq_len, config.section)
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
            order_head(model, trained, only_scored=is_teacher or (run.eval.only and not will_be_restored()))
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
    model: Any, config: ModelConfig, files: ModelFiles, architecture: Architecture, commits: dict[str, str]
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


def _stored_run(config: ModelConfig, run: TrainConfig) -> StoredRun | None:
    """It keeps what its overrides came to, and its commits."""
    may_differ = config.overrides or (config.name and not Path(config.name, "config.json").exists())
    return stored_run(run) if may_differ else current()


def _say_what_is_kept(config: ModelConfig, kept: Any) -> None:
    """Where a stored run's overrides changed more than they name, or less."""
    rope = getattr(kept.get_text_config(), "rope_parameters", None)
    names = {name for name, value in config.overrides.items() if isinstance(value, dict)}
    if names & {"rope_parameters", *kept.sub_configs}:
        log.warning(
            "An earlier version began this run, and applied a map in --model.overrides differently. The run goes on "
            "as it was trained%s.",
            f", with rope_parameters {str(rope)[:200]}" if rope else "",
        )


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
            architecture = build_architecture(config, files.base, tokenizer, None, {}, {}).config
        with suppress(OSError, ValueError):
            ends.append(files.generation_config().eos_token_id)
    ends += [getattr(part, "eos_token_id", None) for part in (architecture, architecture.get_text_config())]
    ends = [config.overrides.get("eos_token_id"), *ends]
    info = tokenizer_info(tokenizer)
    info.position_limits = length_limits(architecture)
    info.model_eos_id = next((end[0] if isinstance(end, list) else end for end in ends if end not in (None, [])), None)


def _check_length(model: Any, seq_len: int | None, section: str) -> None:
    """Of an encoder-decoder, `seq_len` may be that of either side."""
    limit = max(limit or math.inf for limit in length_limits(model.config, model).values())
    if seq_len and limit < seq_len:
        flag = "--data.seq_len or --data.target_len" if model.config.is_encoder_decoder else "--data.seq_len"
        longer = ", or raise --model.overrides.max_position_embeddings where the architecture allows"
        raise UsageError(
            f"{flag} {seq_len} is beyond the {section}'s {limit} positions. "
            f"Lower it{longer if section == 'model' else ''}."
        )
