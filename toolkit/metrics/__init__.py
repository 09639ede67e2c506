"""Metrics, as sums that stay on the device until they are logged."""

from toolkit.metrics.bridge import Scored
from toolkit.metrics.metric import Accuracy, BitsPerByte, Metric, Perplexity, PerSource

__all__ = ["Accuracy", "BitsPerByte", "Metric", "PerSource", "Perplexity", "Scored"]
