"""How the keys of logged metrics are formed."""

from typing import Literal

METRIC_GROUPS = ("train", "speed", "eval", "health", "memory")  # Any other recorded name goes under train/.
_LOWER = ("loss", "perplexity", "bits_per_byte", "divergence", "error", "errors", "error_rate", "distance")
_LOWER_WORDS = ("wer", "cer", "ter", "cut", "unmatched")  # As the last word only, since "better" ends like one.
_HIGHER = ("accuracy", "f1", "rouge", "bleu", "agreement", "exact_match", "meteor", "chrf", "precision", "recall")


def is_test(name: str) -> bool:
    """Whether an evaluation set is held back until the end."""
    return name.partition(".")[0] == "test"


def usual_mode(name: str) -> Literal["min", "max"] | None:
    """Which way a metric is better, where its name tells."""
    metric = name.rpartition("/")[2].lower()
    if metric.endswith(_LOWER) or metric.rpartition("_")[2] in _LOWER_WORDS:
        return "min"
    return "max" if metric in ("acc", "acc_norm", "mcc", "margin") or any(word in metric for word in _HIGHER) else None
