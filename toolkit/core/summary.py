"""The lines that a run starts with."""

from typing import TYPE_CHECKING

from toolkit.console import count, log, plural

if TYPE_CHECKING:
    from toolkit.core.trainer import Trainer


def say_summary(trainer: "Trainer") -> None:
    """Data may add lines of its own, as `describe_run(plan, last_step)`."""
    config, layout, model = trainer.config, trainer.engine.layout, trainer.model
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    origin = f" ({model.origin})" if hasattr(model, "origin") else ""
    lines = {"model": f"{type(model).__name__.removeprefix('FSDP')}{origin}, {count(total)} parameters"}
    if trained < total:
        lines["model"] += f", {count(trained)} of them trained"
    if not config.eval.only:
        lines |= _training(trainer)
    for name, data in trainer._evaluator.sets.items():
        size = (
            data.summary() if hasattr(data, "summary") else plural(len(data), "row") if hasattr(data, "__len__") else ""
        )
        capped = f", at most {plural(config.eval.max_rows, 'row')} scored" if config.eval.max_rows else ""
        lines[name if name not in lines else f"{name} set"] = (size or "an iterable") + capped
    extras = {"compiled": trainer.engine.compiled, "activation checkpointing": trainer.engine.recomputes}
    lines["device"] = layout.describe()
    lines["precision"] = ", ".join([layout.precision, *(name for name, used in extras.items() if used)])
    lines |= trainer._task_summary
    if trainer.folder and not config.dry_run:
        lines["output"] = str(trainer.folder.path)
    width = max(map(len, lines)) + 2
    for name, text in lines.items():
        log.info("%s", f"{name:<{width}}" + text.replace("\n", "\n" + " " * width))


def _training(trainer: "Trainer") -> dict[str, str]:
    config, feed, plan = trainer.config, trainer._feed, trainer._plan
    last = trainer.last_step
    data = plural(feed.length, "row") if feed.length else "an iterable"
    rows = plural(config.batch_size, "row")
    if hasattr(feed.data, "seq_len"):
        rows += f" x {feed.data.seq_len} = {count(config.batch_size * feed.data.seq_len)} tokens"
    share = -(-config.batch_size // trainer.engine.layout.data_ranks)
    passes = -(-share // (config.rows_per_pass or share))
    steps = f"{f'{last:,}' if last else 'until the data ends,'} of {rows}"
    steps += f", in {passes} passes" * (passes > 1) + f", ramping up from {config.ramp.start}" * bool(config.ramp.start)
    schedules = trainer._schedules
    schedule = type(schedules.scheduler).__name__ if schedules.scheduler else (config.schedule.name or "constant")
    optimizer = f"{type(trainer.optimizer).__name__} at {schedules.peaks[0]:.3g}, {schedule}"
    return {
        "data": feed.data.describe_run(plan, last) if hasattr(feed.data, "describe_run") else data,
        "steps": steps,
        "optimizer": optimizer + f" after {plural(schedules.warmup, 'warm-up step')}" * bool(schedules.warmup),
    }
