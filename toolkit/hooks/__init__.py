"""Ready-made hooks."""

from toolkit.hooks.alerts import AlertConfig
from toolkit.hooks.monitor import MonitorConfig, monitors
from toolkit.hooks.predictions import Predictions
from toolkit.hooks.samples import SampleConfig, Samples

__all__ = ["AlertConfig", "MonitorConfig", "Predictions", "SampleConfig", "Samples", "monitors"]
