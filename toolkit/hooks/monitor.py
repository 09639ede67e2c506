"""The diagnostics that flags turn on, in every recipe. None of them changes the result."""

from dataclasses import dataclass

from toolkit.core.guard import parse_ranges
from toolkit.core.hook import Hook
from toolkit.hooks.alerts import AlertConfig, Alerts
from toolkit.hooks.dumps import Dumps
from toolkit.hooks.health import Health
from toolkit.hooks.profiling import Memory, Profile
from toolkit.hooks.speed import CollectGarbage, Speed
from toolkit.settings import Settings, setting


@dataclass
class MonitorConfig(Settings):
    """Diagnostics of speed, gradients and memory. All are off by default."""

    speed: bool = False
    """Log TFLOP/s, MFU, the time in each phase and peak memory, and name a rank that is persistently slow."""
    health: bool = False
    """Log the parameter norm, gradient norms after clipping and by layer, each group's rate and the loss scale."""
    memory: bool = False
    """Print what takes the memory, after the first step."""
    profile: str = ""
    """Steps to trace with the torch profiler, as 5-7,100."""
    dump_batches: int = setting(0, minimum=0)
    """Write the batches of this many first steps to dumps/."""
    dump_activations: list[str] = setting(list)
    """Write these modules' outputs with them, as in model.norm,model.layers.*.mlp."""
    gc_every: int = setting(0, minimum=0)
    """Collect garbage and empty the device's cache only every this many steps, on all ranks together."""

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_ranges(self.profile, "profile")


def monitors(config: MonitorConfig, alerts: AlertConfig | None = None) -> list[Hook]:
    """The hooks that the settings ask for."""
    hooks: list[Hook] = []
    if config.speed:
        hooks.append(Speed())
    if config.health:
        hooks.append(Health())
    if config.profile:
        hooks.append(Profile(parse_ranges(config.profile, "profile")))
    if config.memory:
        hooks.append(Memory())
    if config.dump_batches or config.dump_activations:
        hooks.append(Dumps(max(1, config.dump_batches), config.dump_activations))
    if config.gc_every:
        hooks.append(CollectGarbage(config.gc_every))
    if alerts and (alerts.targets or alerts.stall_minutes):
        hooks.append(Alerts(alerts))
    return hooks
