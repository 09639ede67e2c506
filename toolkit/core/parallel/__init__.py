"""Every branch on devices, processes and backends."""

from toolkit.core.parallel.layout import Layout, ParallelConfig
from toolkit.core.parallel.world import World, join

__all__ = ["Layout", "ParallelConfig", "World", "join"]
