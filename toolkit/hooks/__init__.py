"""Ready-made hooks."""

from toolkit.hooks.predictions import Predictions
from toolkit.hooks.samples import SampleConfig, Samples

__all__ = ["Predictions", "SampleConfig", "Samples"]
