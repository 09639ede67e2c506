"""How much memory a device has and has used, and how fast it multiplies."""

import math
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from toolkit.devices import synchronize
from toolkit.distributed import launcher

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# Dense bf16 TFLOP/s, without sparsity. These are the makers' data-sheet figures, as listed with links to each sheet in
# torchtitan's torchtitan/tools/utils.py. The first name that a device's contains decides.
PEAKS = {
    "GB200": 2500,
    "GB300": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100-": 312,
    "A100 ": 312,
    "L40S": 362,
    "RTX A6000": 154.85,
    "MI300X": 1300,
    "MI325X": 1300,
    "MI355X": 2500,
}


def peak_memory(device: torch.device) -> int:
    """Bytes: the allocator's peak on a GPU, and the whole process's on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def forget_peak(device: torch.device) -> None:
    """Start a GPU's peak anew from what is in use. A process's own peak cannot be reset."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def memory_limit(device: torch.device) -> int:
    """What `peak_memory` could grow to."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    neighbours, own = launcher.neighbours(), psutil.Process().memory_info().rss
    return int(min(_cgroup_limit() / neighbours, own + psutil.virtual_memory().available / neighbours))


def capacity(device: torch.device) -> int:
    """What this process can never exceed, whatever else ends. On a CPU, the processes of a host have equal shares."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    host = min(psutil.virtual_memory().total, _cgroup_limit()) + psutil.swap_memory().total
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return int(min([host / launcher.neighbours(), *(limit for limit in limits if limit != resource.RLIM_INFINITY)]))


def _cgroup_limit() -> float:
    """The lowest of this process's group and those above it. SLURM sets its limit on one of the latter."""
    limits = [math.inf]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, file = (CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (CGROUPS, "memory.max")
        own = Path(name.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # Not shown in this container, or "max".
                limits.append(int((top / folder / file).read_text()))
    return min(limits)


@contextmanager
def failing_allocations(device: torch.device) -> Iterator[None]:
    """Make an allocation beyond the CPU's memory an error. Linux would grant it, and then kill the process."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if device.type == "cpu" and sys.platform == "linux" and before[0] == resource.RLIM_INFINITY:
        used = psutil.Process().memory_info()
        resource.setrlimit(resource.RLIMIT_DATA, (used.data + max(0, memory_limit(device) - used.rss), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def best_seconds(action: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The best time of a few, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        action()
        synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times[1:])


def matrix_speed(device: torch.device, dtype: torch.dtype, repeats: int = 10) -> float:
    """FLOP/s in a large matrix product. The values are random, as real ones are: a GPU runs faster on zeros."""
    side = 1024 if device.type == "cpu" else 4096
    matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    return 2 * side**3 / best_seconds(lambda: matrix @ matrix, device, repeats)


def peak_speed(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """The FLOP/s that utilisation is measured against, and where that figure is from."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and dtype != torch.float32 else ""
    listed = next((peak * 1e12 for known, peak in PEAKS.items() if known in name), None)
    return (listed, "its data sheet") if listed else (matrix_speed(device, dtype), "a measured matrix product")
