"""Where the loop's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from toolkit import liveness
from toolkit.devices import synchronize

_COMPUTING = {"backward": "running a backward pass", "optimizer": "updating the weights"}


class Clock:
    """Seconds so far in each phase: data, waiting, forward, backward, optimizer, evaluation and saving."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, float] = defaultdict(float)
        self.waits = False
        """Whether to wait for the device after each phase. Without that, a GPU's work counts where it is next read."""

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        # Only a CPU waits without spinning, so only there is being busy a sign of life.
        is_computing = self.device.type == "cpu" and phase in _COMPUTING
        with liveness.working(_COMPUTING[phase]) if is_computing else nullcontext():
            yield
        liveness.progress()
        if self.waits:
            synchronize(self.device)
        self.seconds[phase] += time.perf_counter() - began
