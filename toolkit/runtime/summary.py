"""The lines that a run starts with."""

from toolkit.console import count, log, plural
from toolkit.core.training import Training
from toolkit.model_info import model_info


def say_summary(training: Training) -> None:
    """Data may add lines of its own, as `describe_run(plan, last_step)`."""
    config, layout, model = training.config, training.engine.layout, training.model
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    origin = f" ({model_info(model).origin})" if model_info(model).origin else ""
    lines = {"model": f"{type(model).__name__.removeprefix('FSDP')}{origin}, {count(total)} parameters"}
    if trained < total:
        lines["model"] += f", {count(trained)} of them trained"
    if not config.eval.only:
        lines |= _training(training)
    for name, data in training.evaluator.sets.items():
        size = (
            data.summary() if hasattr(data, "summary") else plural(len(data), "row") if hasattr(data, "__len__") else ""
        )
        capped = f", at most {plural(config.eval.max_rows, 'row')} scored" if config.eval.max_rows else ""
        lines[name if name not in lines else f"{name} set"] = (size or "an iterable") + capped
    extras = {"compiled": training.engine.compiled, "activation checkpointing": training.engine.recomputes}
    lines["device"] = layout.describe()
    lines["precision"] = ", ".join([layout.precision, *(name for name, used in extras.items() if used)])
    lines |= training.task_summary
    if training.folder and not config.dry_run:
        lines["output"] = str(training.folder.path)
    width = max(map(len, lines)) + 2
    for name, text in lines.items():
        log.info("%s", f"{name:<{width}}" + text.replace("\n", "\n" + " " * width))


def _training(training: Training) -> dict[str, str]:
    config, feed, plan = training.config, training.feed, training.plan
    last = training.last_step
    data = plural(feed.length, "row") if feed.length else "an iterable"
    rows = plural(config.batch_size, "row")
    if getattr(feed.data, "seq_len", None):
        rows += f" x {feed.data.seq_len} = {count(config.batch_size * feed.data.seq_len)} tokens"
    share = training.engine.layout.share(config.batch_size)
    passes = -(-share // (config.rows_per_pass or share))
    steps = f"{f'{last:,}' if last else 'until the data ends,'} of {rows}"
    steps += f", in {passes} passes" * (passes > 1) + f", ramping up from {config.ramp.start}" * bool(config.ramp.start)
    schedules = training.schedules
    schedule = type(schedules.scheduler).__name__ if schedules.scheduler else (config.schedule.name or "constant")
    optimizer = f"{type(training.engine.optimizer).__name__} at {schedules.peaks[0]:.3g}, {schedule}"
    lines = {
        "data": feed.data.describe_run(plan, last) if hasattr(feed.data, "describe_run") else data,
        "steps": steps,
        "optimizer": optimizer + f" after {plural(schedules.warmup, 'warm-up step')}" * bool(schedules.warmup),
    }
    if config.beta2.c:
        lines["beta2"] = schedules.describe_beta2()
    return lines
