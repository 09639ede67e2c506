"""How much memory a device has and has used, and how fast it multiplies."""

import math
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from toolkit.devices import synchronize
from toolkit.errors import UsageError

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
    neighbours, own = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), psutil.Process().memory_info().rss
    group = Path("/sys/fs/cgroup/memory.max")
    allowed = group.read_text().strip() if group.exists() else "max"
    limit = math.inf if allowed == "max" else int(allowed) / neighbours
    return int(min(limit, own + psutil.virtual_memory().available / neighbours))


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


@contextmanager
def explaining_memory(flag: str, cause: str = "") -> Iterator[None]:
    """Turn running out of memory into a message that names the flag to lower."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        known = ("out of memory", "can't allocate memory", "not enough memory")
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in known)):
            raise
        first_line = str(error).partition("\n")[0][:160]
        sentences = [
            f"Out of memory ({first_line}).",
            cause,
            f"Lower {flag}: the result stays the same.",
            "If one row is too much, add --activation_checkpointing, or shard with accelerate_configs/fsdp.yaml.",
        ]
        raise UsageError(" ".join(filter(None, sentences))) from error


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
