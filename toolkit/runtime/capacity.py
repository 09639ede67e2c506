"""Refuse a launch that cannot fit, before any weight is loaded. Only what is certain counts towards a refusal."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.console import gigabytes, log
from toolkit.core.config import TrainConfig
from toolkit.core.engine import ExtraModule, trained_modules
from toolkit.distributed import launcher
from toolkit.distributed.advice import PLAN, Advice
from toolkit.distributed.device import capacity, memory_limit
from toolkit.distributed.layout import Sizes, requested_sizes
from toolkit.distributed.precision import resolve_precision
from toolkit.distributed.world import join
from toolkit.errors import UsageError
from toolkit.model_info import own_info
from toolkit.optim.optimizers import resolve_optimizer

TIGHT = 0.8  # Of a device's memory. Activations and gathered weights come on top.

# The least bytes of state for each trained value, by the name of the class. Any other optimizer counts as none.
_STATE = dict.fromkeys(("Adam", "AdamW", "Adamax", "Adadelta", "NAdam", "RAdam", "Rprop"), 8)
_STATE |= dict.fromkeys(("Adagrad", "ASGD", "Muon", "RMSprop"), 4) | {"AdamW8Bit": 2}


class Need(NamedTuple):
    """Bytes on each device."""

    weights: float
    gradients: float
    optimizer: float
    teachers: float

    def __str__(self) -> str:
        return ", ".join(f"{kind} {gigabytes(size)}" for kind, size in self._asdict().items() if size)


def refuse_what_cannot_fit(
    model: nn.Module,
    extra: Mapping[str, ExtraModule],
    config: TrainConfig,
    optimizer: Optimizer | None = None,
    accelerator: Accelerator | None = None,
) -> None:
    """Warns of a launch that is tight. Every rank must call it, and all decide alike."""
    if not all(isinstance(each, ExtraModule) for each in extra.values()):
        return  # The Engine says what is wrong.
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        return  # A function makes it later, so nothing is certain.
    world = join(config.parallel.timeout)
    sizes, on_cpu = requested_sizes(config.parallel, world.size), world.device.type == "cpu"
    kind, arguments = (type(optimizer), optimizer.defaults) if optimizer else resolve_optimizer(config.optim)
    state = 4 if kind is torch.optim.SGD and arguments.get("momentum") else _STATE.get(kind.__name__, 0)

    modules = nn.ModuleList([model, *trained_modules(extra).values()])
    trained = [] if config.eval.only else [each for each in modules.parameters() if each.requires_grad]
    stepped = {each for group in optimizer.param_groups for each in group["params"]} if optimizer else set(trained)
    used = _surely_used(model) & stepped
    certain = _need(modules, [each for each in trained if each in used], state, extra, sizes, on_cpu)
    likely = _need(modules, trained, state, extra, sizes, on_cpu)

    advice = Advice(sizes, on_cpu, resolve_precision(config.precision, world, accelerator), optimizer=kind.__name__)
    frozen = [each for each in extra.values() if not each.trained]
    if certain.teachers > sum(certain) / 2:
        advice.consider(frozen[0].module, trained=False, shard=frozen[0].shard)
    else:
        advice.consider(model, trained=True)
    holder = "process" if on_cpu else "device"
    shared = f", since {launcher.neighbours()} share this host" if on_cpu and launcher.neighbours() > 1 else ""

    refusal = warning = None
    most = capacity(world.device)
    if sum(certain) > most:
        refusal = (
            f"This cannot fit: each {holder} needs at least {gigabytes(sum(certain))} ({certain}), and has "
            f"{gigabytes(most)}{shared}. {advice.for_weights()} {PLAN}"
        )
    elif sum(likely) > TIGHT * (free := min(most, memory_limit(world.device))):
        warning = (
            f"Memory is tight: before any activations, each {holder} needs {gigabytes(sum(likely))} ({likely}) of its "
            f"{gigabytes(free)}{shared}. {advice.for_weights()} {PLAN}"
        )
    refusals, warnings = zip(*world.gather((refusal, warning)), strict=True)
    if refusal := next(filter(None, refusals), None):
        raise UsageError(refusal)
    if warning := next(filter(None, warnings), None):
        log.warning("%s", warning)


def _need(
    modules: nn.Module,
    trained: list[nn.Parameter],
    state: int,
    extra: Mapping[str, ExtraModule],
    sizes: Sizes,
    on_cpu: bool,
) -> Need:
    """With every weight evenly split. Those that tensor parallel leaves whole only add to it."""
    pieces, values = sizes.shards * sizes.tensor * sizes.pipeline, sum(each.numel() for each in trained)
    counted, teachers = set(modules.parameters()), 0.0
    for each in extra.values():
        own = set(each.module.parameters()) - counted
        teachers += _bytes(own, on_cpu, frozen=True) / (sizes.shards if each.shard else 1)
        counted |= own
    return Need(_bytes(modules.parameters(), on_cpu) / pieces, 4 * values / pieces, state * values / pieces, teachers)


def _bytes(weights: Iterable[Tensor], on_cpu: bool, frozen: bool = False) -> int:
    """On a CPU, a frozen weight that is there already may be a mapped file, which needs no memory of its own."""
    total = 0
    for weight in weights:
        if weight.requires_grad and not frozen:
            total += weight.numel() * max(4, weight.element_size())
        elif weight.is_meta or not on_cpu:
            total += weight.nbytes
    return total


def _surely_used(model: Any) -> set[nn.Parameter]:
    """The weights that any loss reaches. Another tower, an expert of its own or a user's module may never be run."""
    if own_info(model) is None:
        return set()
    text = model.get_decoder() if model.config.get_text_config() is not model.config else model
    optional = ("experts.", "pooler.", "crossattention.", "cross_attn")
    return {
        each for name, each in text.named_parameters() if not any(part in name for part in optional) or each.ndim == 3
    }
