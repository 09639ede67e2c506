"""Ready-made hooks."""

from toolkit.hooks.samples import SampleConfig, Samples

__all__ = ["SampleConfig", "Samples"]
