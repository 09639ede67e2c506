"""The lines that a run starts with."""

import math
from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any

from torch import nn

from toolkit.console import count, log, plural
from toolkit.core.config import TrainConfig
from toolkit.core.engine import Engine
from toolkit.loader.data import data_info
from toolkit.loader.loader import Loader
from toolkit.model_info import model_info, parameter_count, whole_model
from toolkit.optim import Schedules
from toolkit.recovery.position import RunPosition


def say_summary(
    config: TrainConfig,
    engine: Engine,
    loader: Loader,
    position: RunPosition,
    sets: Mapping[str, Any],
    of_task: Mapping[str, str],
    prepared: bool,
) -> None:
    """It reads the whole config, since describing that is its job. `prepared` tells whether the task prepares steps."""
    lines = {"model": _model(engine.model)}
    for name, module in engine.trained.extra.items():
        lines["model"] += f"\nwith {name}: {_model(module)}, not exported"
    if not config.eval.only:
        lines["data"] = _data(loader, position.last_step)
        lines["steps"] = _steps(loader, position.last_step, config.max_tokens, prepared)
        lines["optimizer"] = _optimizer(engine.scheduler)
        if config.beta2.c:
            lines["beta2"] = engine.scheduler.describe_beta2()
    for name, data in sets.items():
        lines[f"{name} set" if name in lines else name] = _evaluation_set(data, config.eval.max_rows)
    lines["device"] = engine.layout.describe()
    if engine.layout.pipeline:
        lines["device"] += f"\n{engine.layout.pipeline.cuts.describe()}"
    lines["precision"] = engine.layout.precision
    if engine.compiled:
        lines["precision"] += ", compiled"
    if engine.recomputes:
        lines["precision"] += ", activation checkpointing"
    if engine.recomputes == "selective":
        lines["precision"] += " (selective)"
    lines |= of_task
    if config.output_dir and not config.dry_run:
        lines["output"] = str(Path(config.output_dir).expanduser())

    width = max(map(len, lines)) + 2
    for name, text in lines.items():
        log.info("%s", f"{name:<{width}}" + text.replace("\n", "\n" + " " * width))


def parameter_counts(model: nn.Module) -> dict[str, int]:
    trained = sum(parameter.numel() for parameter in whole_model(model).parameters() if parameter.requires_grad)
    return {"all": parameter_count(model), "trained": trained}


def _model(model: nn.Module) -> str:
    (total, trained), info = parameter_counts(model).values(), model_info(model)
    text = type(model).__name__.removeprefix("FSDP")
    if info.origin:
        text += f" ({info.origin})"
    text += f", {count(total)} parameters"
    if trained < total:
        text += f", {count(trained)} of them trained"
    return "\n".join([text, *info.remarks])


def _data(loader: Loader, last_step: int | None) -> str:
    own = loader.info.describe_run(loader.plan, last_step) if last_step or not loader.length else None
    return own or (plural(loader.length, "row") if loader.length else "an iterable")


def _steps(loader: Loader, last_step: int | None, max_tokens: int | None, prepared: bool) -> str:
    plan = loader.plan
    text = f"{last_step:,}" if last_step else "until the data ends,"
    if max_tokens:
        text = f"until {count(max_tokens)} tokens," + (f" about {text}" if last_step else "")
    text += f" of {plural(plan.full_batch_size, 'row')}"
    if seq_len := loader.info.seq_len:
        text += f" x {seq_len} = {count(plan.full_batch_size * seq_len)} tokens"
    micro_batches = math.ceil(loader.rows_per_rank / loader.micro_batch_size)
    if prepared:
        text += ", which the task prepares"
    if tokens := loader.budget.tokens:
        text += f", in micro-batches of up to {plural(tokens, 'token')}"
        if loader.info.longest > tokens + 1:
            text += ", or of one longer row"
    elif micro_batches > 1 and not prepared:
        text += f", in {micro_batches} micro-batches"
    if plan.ramp.start:
        text += f", ramping up from {plan.ramp.start}"
    return text


def _optimizer(schedules: Schedules) -> str:
    if began := schedules.annealing:
        rate, first = began["rates"][0], began["step"] + 1
        return f"{type(schedules.optimizer).__name__} at {rate:.3g}, annealed to zero from step {first:,}"
    schedule = type(schedules.scheduler).__name__ if schedules.scheduler else (schedules.config.name or "constant")
    text = f"{type(schedules.optimizer).__name__} at {schedules.peaks[0]:.3g}, {schedule}"
    if schedules.tokens.warmup:
        return f"{text} after a warm-up of {count(schedules.tokens.warmup)} tokens"
    return f"{text} after {plural(schedules.warmup, 'warm-up step')}" if schedules.warmup else text


def _evaluation_set(data: Any, max_rows: int | None) -> str:
    text = data_info(data).summary() or (plural(len(data), "row") if isinstance(data, Sized) else "an iterable")
    return f"{text}, at most {plural(max_rows, 'row')} scored" if max_rows else text
