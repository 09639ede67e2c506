"""Settings that hold for the whole process."""

import ctypes
import math
import os
import platform
import resource
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from toolkit.distributed.launcher import launcher
from toolkit.distributed.network import BLOCK

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # From glibc's malloc.h.
OPEN_FILES = 65_536 if sys.platform == "linux" else 10_240  # macOS refuses more, whatever its hard limit says.
_FILES_BESIDE_GLOO = 128  # Python, the data, a loader's workers and the device.


def allow_open_files() -> None:
    """Raise a low soft limit, in the launcher too: the first node's holds two connections for each rank."""
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, _raised(*resource.getrlimit(resource.RLIMIT_NOFILE)))
    if sys.platform == "linux" and (parent := launcher()):
        with suppress(OSError):
            limits = resource.prlimit(parent.pid, resource.RLIMIT_NOFILE)
            resource.prlimit(parent.pid, resource.RLIMIT_NOFILE, _raised(*limits))


def _raised(soft: int, hard: int) -> tuple[int, int]:
    if soft == resource.RLIM_INFINITY:
        return soft, hard
    most = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
    return max(soft, most), hard


def launcher_can_watch(ranks: int) -> bool:
    """Whether the first node's launcher may open a second connection for each rank, which is its watchdog's."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit == resource.RLIM_INFINITY or limit >= 2 * ranks + ranks // 4 + _FILES_BESIDE_GLOO


def lack_of_open_files(ranks: int, backend: str, launcher_has_store: bool = True) -> str | None:
    """By what the main process needs, which is the most. A gloo group takes 3 files, and one for each member."""
    groups = [ranks] if ranks <= BLOCK else [BLOCK, math.ceil(ranks / BLOCK)]
    needed = 2 * sum(members + 3 for members in groups) + _FILES_BESIDE_GLOO  # Saving has groups of its own.
    if backend == "gloo":  # The default group is then one too.
        needed += ranks + 3
    if not launcher_has_store:
        needed += 2 * ranks
    elif not launcher_can_watch(ranks):
        needed += ranks
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if ranks == 1 or limit == resource.RLIM_INFINITY or limit >= needed:
        return None
    return (
        f"A job of {ranks:,} ranks needs at least {needed:,} open files, and {socket.gethostname()} allows {limit:,}. "
        f"Have its hard limit (ulimit -Hn) raised to {OPEN_FILES}: that is `nofile` in /etc/security/limits.conf, "
        "LimitNOFILE in slurmd's service, or --ulimit nofile for a container."
    )


def end_with_parent() -> None:
    """In a worker. With its parent killed, it would wait for ever to hand over what it has made."""
    parent_id = os.getppid()

    def watch() -> None:
        while os.getppid() == parent_id:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, name="parent", daemon=True).start()


def keep_freed_memory() -> None:
    """glibc hands each large tensor's pages back when it is freed, and the next step faults them all in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, -1)  # Never.


def return_freed_memory() -> None:
    """glibc would keep blocks of up to 32 MB in its heap, which gathered weights fragment to several models' size."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**16)


@contextmanager
def deterministic_kernels(wanted: bool) -> Iterator[None]:
    """For the block. Where they are not `wanted`, what the user has set stays."""
    if not wanted:
        yield
        return
    before = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it once, at its first product.
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warned_only)
