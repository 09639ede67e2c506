"""Memory-map the cache's arrays."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa


def mapped(path: Path, dtype: Any) -> np.ndarray:
    """A file as a read-only array. Unlike `numpy.memmap` it holds no descriptor, of which a process has few."""
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype)
