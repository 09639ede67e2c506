"""Where the loop's time goes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from toolkit.devices import synchronize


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
        yield
        if self.waits:
            synchronize(self.device)
        self.seconds[phase] += time.perf_counter() - began
