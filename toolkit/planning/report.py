"""The text of `toolkit plan`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from toolkit.console import count, gigabytes, plural
from toolkit.distributed.layout import Sizes
from toolkit.errors import UsageError
from toolkit.model_info import model_info
from toolkit.planning.job import run_to_trainer
from toolkit.planning.plan import Devices, Outcome, Plan
from toolkit.runtime.dry_run import HEADROOM

KINDS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer",
    "gathered": "gathered by FSDP2",
    "cast weights": "cast or unpacked weights",
    "activations": "activations",
    "between stages": "buffers between stages",
    "head": "head and logits",
    "teacher": "teacher",
}
_MOST_GPUS = 4096

Replan = Callable[[list[str]], Plan]
"""The plan with more of the recipe's flags."""


def report(recipe: Path, flags: Sequence[str], devices: Devices) -> Iterator[str]:
    def replan(more: list[str]) -> Plan:
        return Plan(run_to_trainer(recipe, [*flags, *more], devices.on_cpu), devices.on_cpu)

    plan = replan([])
    outcomes = [plan.outcome(devices, sizes) for sizes in plan.layouts(devices)]
    if not outcomes:
        raise UsageError(plan.widest_tensor(devices)[1])
    yield from _table(_summary(plan, devices), right=False)
    yield ""
    yield from _table(_memory(plan, outcomes, devices), right=True)
    yield ""
    if plan.training.failure:
        yield f"Activations are not counted, since the loss needs real values ({plan.training.failure})."
        yield "--dry_run measures them."
    if plan.optimizer.failure:
        yield f"The optimizer is counted as AdamW, since its step needs real values ({plan.optimizer.failure})."
    if plan.caching and plan.caching.failure:
        yield f"The teacher's activations are not counted ({plan.caching.failure})."
    if fitting := [each for each in outcomes if each.verdict == "fits"]:
        yield "Fits but for activations:" if plan.training.failure else "Fits:"
        yield from _table([["", _name(each.sizes, devices), _launch(each.sizes, devices)] for each in fitting], False)
    else:
        yield "No layout fits. These would:"
        yield from (f"  {each}" for each in list(_remedies(plan, devices, replan)) or ["A smaller model."])
    if devices.count > 1 and (reason := plan.widest_tensor(devices)[1]):
        yield reason
    yield ""
    beside = "Python and the libraries" if devices.on_cpu else "CUDA, NCCL and fragmentation"
    yield f"These are tensors alone. A layout fits where they leave {1 - HEADROOM:.0%} free, for {beside}."


def _summary(plan: Plan, devices: Devices) -> list[list[str]]:
    job, config = plan.job, plan.config
    origin = model_info(job.model).origin or type(job.model).__name__
    lines = [["model", f"{origin}: {count(plan.parameters)} parameters, {count(plan.trained)} trained"]]
    if plan.teachers or job.cached_top_k:
        how = f"cached, top {job.cached_top_k}" if job.cached_top_k else "live"
        lines.append(["teacher", f"{count(plan.teachers)} parameters, {how}" if plan.teachers else how])
    tokens = plural(job.task.tokens(plan.batch(1)), "token")
    assumed = " (assumed: --data.seq_len sets it)" if job.length_is_assumed else ""
    lines.append(["step", f"{plural(config.batch_size, 'row')} of {tokens}{assumed}"])
    recompute = str(config.activation_checkpointing).lower()
    lines.append(["training", f"{job.precision}, {plan.optimizer.name}, activation checkpointing {recompute}"])
    if devices.on_cpu:
        lines.append(["devices", f"{devices.count} on a CPU, sharing {gigabytes(devices.memory)}"])
    else:
        size = f"{plural(devices.count, 'GPU')} of {devices.memory / 1e9:g} GB"
        lines.append(["devices", f"{size} on {plural(devices.nodes, 'node')}"])
    lines.append(["checkpoint", f"{gigabytes(plan.checkpoint_size)} each"])
    return [*lines, ["export", f"{gigabytes(plan.export_size)} in {config.export.dtype}"]]


def _memory(plan: Plan, outcomes: Sequence[Outcome], devices: Devices) -> list[list[str]]:
    holder = "process" if devices.on_cpu else "GPU"
    lines = [["GB at the peak", *(_name(each.sizes, devices) for each in outcomes)]]
    lines.append(["micro-batch rows", *(str(each.batch.rows) for each in outcomes)])
    for kind, label in KINDS.items():
        if kind == "gradients":
            label += " or DDP's buckets" if any(each.sizes.is_ddp for each in outcomes) else ""
            lines.append([label, *(_gradients(plan, each) for each in outcomes)])
        elif any(sizes := [each.memory.get(kind, 0) for each in outcomes]):
            lines.append([label, *map(_gb, sizes)])
    lines.append([f"each {holder}", *(_gb(each.total) for each in outcomes)])
    on_host = [each.total * each.sizes.processes * devices.on_cpu + plan.host_memory(each.sizes) for each in outcomes]
    return [*lines, ["each host", *map(_gb, on_host)], ["", *(each.verdict for each in outcomes)]]


def _gradients(plan: Plan, outcome: Outcome) -> str:
    """In a step of one pass, the peak may come before they all exist."""
    now, whole = outcome.memory["gradients"], plan.training.peak(outcome.sizes, None)["gradients"]
    return _gb(now) if now > 0.99 * whole else f"{_gb(now) if now else 0} of {_gb(whole)}"


def _gb(size: float) -> str:
    return f"{size / 1e9:,.{1 if size >= 1e10 else 2 if size >= 1e9 else 3}f}" if size else "-"


def _table(lines: list[list[str]], right: bool) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *others in lines:
        cells = [
            cell.rjust(width) if right else cell.ljust(width) for cell, width in zip(others, widths[1:], strict=True)
        ]
        yield "  ".join([first.ljust(widths[0]), *cells]).rstrip()


def _name(sizes: Sizes, devices: Devices) -> str:
    if sizes.processes == 1:
        return "one process" if devices.on_cpu else "one GPU"
    parts = []
    if sizes.fsdp:
        parts.append(f"HSDP {sizes.replicate} x {sizes.shards}" if sizes.replicate > 1 else f"FSDP2 x {sizes.shards}")
    elif sizes.replicate > 1:
        parts.append(f"DDP x {sizes.replicate}")
    return ", ".join([*parts, *(f"{name} x {size}" for name, size in _within_a_data_rank(sizes).items())])


def _within_a_data_rank(sizes: Sizes) -> dict[str, int]:
    return {name: size for name in ("tensor", "context", "pipeline") if (size := getattr(sizes, name)) > 1}


def _launch(sizes: Sizes, devices: Devices) -> str:
    """The options of `accelerate launch`, and the recipe's flag where it needs one."""
    if sizes.processes == 1:
        return f"--config_file accelerate_configs/{'cpu' if devices.on_cpu else 'single_gpu'}.yaml"
    if sizes.nodes == 1:
        name = f"{'cpu_' if devices.on_cpu else ''}{'fsdp' if sizes.fsdp else 'ddp'}"
    elif sizes.fsdp:
        name = "multi_node_fsdp" if sizes.replicate > 1 else "multi_node_sharded"
    else:
        name = "multi_node"
    machines = f" --num_machines {sizes.nodes}" if sizes.nodes > 1 else ""
    flags = " ".join(f"--parallel.{name} {size}" for name, size in _within_a_data_rank(sizes).items())
    flag = f", and the flag {flags}" if flags else ""
    return f"--config_file accelerate_configs/{name}.yaml{machines} --num_processes {sizes.processes}{flag}"


def _remedies(plan: Plan, devices: Devices, replan: Replan) -> Iterator[str]:
    """First those that leave the run's result as it is."""
    if remedy := _smaller_passes(plan, devices, []):
        yield remedy
        return
    if remedy := _sliced_rows(plan, devices, replan):
        yield remedy
    more = devices
    while not devices.on_cpu and plan.can_shard and more.count < _MOST_GPUS:
        more = replace(more, count=2 * more.count)
        if remedy := _smaller_passes(plan, more, []):
            yield f"{plural(more.count, 'GPU')}: {remedy}"
            break
    for ladder in _other_experiments(plan):
        for flags in ladder:
            try:
                remedy = _smaller_passes(replan(flags), devices, flags)
            except UsageError:  # This recipe or this model does not take them, or an extra is not installed.
                break
            if remedy:
                yield f"Another experiment: {remedy}"
                break


def _sliced_rows(plan: Plan, devices: Devices, replan: Replan) -> str | None:
    """Where the weights fit, and one row does not."""
    if plan.asked.processes > 1 or not any(plan.could_fit(devices, each) for each in plan.layouts(devices)):
        return None
    sizes = [size for size in (2, 4, 8, 16) if size <= devices.per_node and not devices.count % size]
    with suppress(UsageError):  # This recipe or this model does not take it.
        for size in sizes:
            if remedy := _smaller_passes(replan(["--parallel.context", str(size)]), devices, []):
                return remedy
    return None


def _other_experiments(plan: Plan) -> list[list[list[str]]]:
    """Each is a list of ever stronger flags, of which the first that fits is enough."""
    quantize, ladders = ["--model.quantize", "nf4"], []
    if model_info(plan.job.model).reloads_frozen_weights:
        ladders.append([quantize])
    else:
        ladders.append([["--optim.name", "adamw8bit"]])
        ladders.append([["--lora.rank", "16"], ["--lora.rank", "16", *quantize]])
    if plan.teachers:
        ladders.append([["--teacher.shard", "true"], ["--teacher.shard", "true", "--teacher.quantize", "nf4"]])
    return ladders


def _smaller_passes(plan: Plan, devices: Devices, flags: list[str]) -> str | None:
    """A layout on all the devices with the flags that make it fit, if there is one."""
    layouts = [
        each for each in plan.layouts(devices) if each.processes == devices.count and plan.could_fit(devices, each)
    ]
    own = plan.config.activation_checkpointing
    for recompute in dict.fromkeys([own, own or "selective", True]):
        for sizes in layouts:
            outcome, needed = plan.outcome(devices, sizes, recompute=recompute), list(flags)
            if outcome.verdict != "fits":
                outcome = plan.with_most_rows(devices, sizes, recompute)
                needed += plan.flags_for(outcome.batch.rows)
            if recompute != own:
                needed += ["--activation_checkpointing", str(recompute).lower()]
            if outcome.verdict == "fits":
                added = f" with {' '.join(needed)}" if needed else ""
                return f"{_name(sizes, devices)}{added} takes {gigabytes(outcome.total)} ({_launch(sizes, devices)})."
    return None
